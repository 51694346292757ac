"""Images on real actors, through a kill and a move, and in every dialect."""

import httpx
import pytest
from PIL import Image, ImageDraw
from transformers import AutoProcessor

from benchmarks.launch import served
from serving import LLM
from tests.support import multimodal
from tests.support.faults import Traffic, repartition
from tests.support.multimodal import asking, noise

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_a_stream_with_an_image_survives_a_kill_and_a_move(tmp_path):
    """The first split cuts between the layers that add image features. Draft tokens are on."""
    model, prompts = multimodal.save(tmp_path, "qwen3_vl"), [["a", noise(n), "b"] for n in range(3)]
    given = {"max_num_batched_tokens": 16, "prefix_cache_tokens": 0, "draft": "ngram", "spares": 0}
    with LLM(model, layers=[1, 3], **given) as llm:

        def ask(request):
            options = {"max_tokens": request["max_tokens"], "ignore_eos": True, "temperature": 0}
            return llm.chat(asking(*request["parts"]), **options)[0].token_ids

        requests = [{"parts": parts, "max_tokens": 20} for parts in prompts]
        assert list(map(ask, requests)) == [multimodal.oracle(model, p, 20)[1] for p in prompts]
        traffic = Traffic(ask, llm.describe, requests)
        assert "stage 0" in traffic.survives(0)
        assert traffic.survives_move(lambda: repartition(llm, layers=[3, 1])) == [
            (0, 0, 3),
            (1, 3, 4),
        ]


@pytest.mark.slow
def test_smolvlm_on_two_stages_equals_transformers_in_every_dialect():
    picture = Image.new("RGB", (512, 128), "white")
    ImageDraw.Draw(picture).text((120, 20), "STOP 42", "red", font_size=72)
    parts, url = [picture, "What does it say?"], multimodal.url_of(picture)
    prompt, tokens, logprobs = multimodal.oracle(
        SMOLVLM, parts, 5, AutoProcessor.from_pretrained(SMOLVLM)
    )
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": parts[1]}]
    items = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": parts[1]}]
    with served(SMOLVLM, "--stages=2", "--spares=0") as port:

        def post(path, **body):
            body |= {"temperature": 0, "max_tokens": 5, "max_output_tokens": 5, "ignore_eos": True}
            address = f"http://127.0.0.1:{port}/v1/{path}"
            return httpx.post(address, json=body, timeout=200, trust_env=False).json()

        chat = post(
            "chat/completions", messages=asking(*parts), logprobs=True, return_token_ids=True
        )
        message = post("messages", messages=[{"role": "user", "content": blocks}])
        response = post("responses", input=[{"role": "user", "content": items}])
    [choice] = chat["choices"]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (prompt, tokens)
    found = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert found == pytest.approx(logprobs, abs=1e-3) and "42" in choice["message"]["content"]
    texts = message["content"][0]["text"], response["output"][0]["content"][0]["text"]
    assert set(texts) == {choice["message"]["content"]}
    assert message["usage"]["cache_read_input_tokens"] > 300
