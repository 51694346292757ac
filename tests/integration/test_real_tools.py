"""A published model that reasons and calls tools, through OpenAI's client."""

import json

import openai
import pytest

from benchmarks.launch import served

MODEL = "HuggingFaceTB/SmolLM3-3B"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city", "parameters": CITY}


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_smollm3_calls_a_tool_and_answers_from_its_result():
    messages = [{"role": "user", "content": "What is the weather in Lima?"}]
    asked = {"model": MODEL, "temperature": 0, "max_tokens": 48, "reasoning_effort": "none"}
    asked["tools"] = [{"type": "function", "function": WEATHER}]
    with served(MODEL, "--stages=2", "--spares=0", "--max-model-len=2048") as port:
        chat = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="none"
        ).chat.completions
        [first] = chat.create(messages=messages, **asked).choices
        [call] = first.message.tool_calls
        assert (first.finish_reason, json.loads(call.function.arguments)) == (
            "tool_calls",
            {"city": "Lima"},
        )
        result = {"role": "tool", "tool_call_id": call.id, "content": "19 degrees and foggy"}
        [second] = chat.create(messages=[*messages, first.message, result], **asked).choices
        assert "19" in second.message.content and not second.message.tool_calls

        thinking = asked | {"reasoning_effort": "high", "max_tokens": 8}
        [third] = chat.create(messages=messages, **thinking).choices
        assert third.message.reasoning and not third.message.content
