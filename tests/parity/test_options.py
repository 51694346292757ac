"""Prompt logprobs, penalties and limits, from a request body to real stages in this process."""

import asyncio
import json
import random
import shutil

import pytest
import torch

from cluster.kernels.cpu.dense import matmul
from cluster.model.heads import lm
from serving.core.options import Options
from tests.support import tiny
from tests.support.in_process import PROMPTS
from tests.support.inline import inline_pipeline, post

LONG = random.Random(1).choices(range(256), k=150)


@pytest.fixture
def generator(tiny_model):
    pipeline = inline_pipeline(tiny_model)
    pipeline.reset()
    yield pipeline.generator()
    assert pipeline.scheduler.kv.main.free == pipeline.scheduler.kv.main.total


def complete(generator, prompt, **fields):
    usual = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    status, reply = post(generator, prompt=prompt, **usual | fields)
    assert status == 200, reply
    return reply["choices"]


def assert_scored_as_transformers(model, choice):
    ids, got = choice["prompt_token_ids"] + choice["token_ids"], choice["logprobs"]
    right = tiny.oracle_logits(model, ids).log_softmax(-1)[:-1]
    assert {len(column) for column in got.values()} == {len(ids)}
    assert got["token_logprobs"][0] is got["top_logprobs"][0] is None
    rows = zip(ids[1:], right, got["token_logprobs"][1:], got["top_logprobs"][1:], strict=True)
    for token, row, logprob, top in rows:
        assert logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert max(top.values()) == pytest.approx(row.max().item(), abs=1e-3)
        assert (logprob == max(top.values())) == (token == row.argmax())  # As lm-eval asks it.


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_prompts_as_transformers_does(generator, tiny_model, max_tokens):
    choices = complete(generator, [*PROMPTS, LONG], echo=True, logprobs=1, max_tokens=max_tokens)
    for choice in choices:
        assert (len(choice["token_ids"]), choice["finish_reason"]) == (max_tokens, "length")
        assert_scored_as_transformers(tiny_model, choice)


def test_the_head_sees_few_rows_of_a_prompt_that_fills_the_context(generator, monkeypatch):
    head, sizes = generator.engine.chain.stages[-1]._traced_model.model.lm_head, []
    real = matmul.product

    def product(x, matrix, *rest):
        sizes.extend([len(x)] * (matrix is head.product._boxed))
        return real(x, matrix, *rest)

    monkeypatch.setattr(matmul, "product", product)
    generator.engine.reset(budget=512)
    _, reply = post(generator, prompt=[7] * 512, echo=True, logprobs=0, max_tokens=0)
    assert (sum(sizes), max(sizes)) == (512, lm.ROWS_AT_ONCE)
    assert reply["usage"]["completion_tokens"] == 0


def test_a_head_that_cannot_run_apart_scores_in_one_pass(generator, tiny_model, monkeypatch):
    stage = generator.engine.chain.stages[-1]
    monkeypatch.setattr(stage.compiler, "steps", stage.compiler.eager)
    model = stage._traced_model
    monkeypatch.setattr(model, "trace", model.trace._replace(illegal_cuts={4}))
    [choice] = complete(generator, LONG, echo=True, logprobs=1, max_tokens=1)
    assert_scored_as_transformers(tiny_model, choice)


def test_echo_gives_the_prompt_and_where_each_token_begins(generator):
    [plain], [echoed] = (complete(generator, "é</s>x", echo=e, logprobs=0) for e in (False, True))
    assert echoed["text"] == "é</s>x" + plain["text"]
    assert echoed["logprobs"]["text_offset"][:6] == [0, 0, 1, 1, 5, 6]
    assert complete(generator, "hi", echo=True, max_tokens=0)[0]["text"] == "hi"


def test_the_last_entry_exists_when_the_token_is_eos(generator):
    eos = {"logit_bias": {str(tiny.EOS): 100}, "ignore_eos": False}
    [choice] = complete(generator, [1, 2], echo=True, logprobs=1, max_tokens=1, **eos)
    assert (choice["logprobs"]["tokens"][2:], choice["finish_reason"]) == (["</s>"], "stop")


def test_prompt_logprobs_in_the_form_of_vllm(generator, tiny_model):
    [choice] = complete(generator, [5, 6, 7], prompt_logprobs=2, max_tokens=1)
    first, _, last = choice["prompt_logprobs"]
    right = tiny.oracle_logits(tiny_model, [5, 6])[1].log_softmax(-1)
    assert first is None and last[str(right.argmax().item())]["rank"] == 1
    assert last["7"]["logprob"] == pytest.approx(right[7].item(), abs=1e-3)
    hello = [{"role": "user", "content": "hi"}]
    _, chat = post(
        generator, "/v1/chat/completions", messages=hello, prompt_logprobs=0, max_tokens=1
    )
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]


def test_repetition_penalty_is_that_of_transformers_and_its_config(generator, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.8}))
    right, plain = (tiny.oracle_greedy(str(model), LONG, 16) for model in (folder, tiny_model))
    assert complete(generator, LONG, repetition_penalty=1.8)[0]["token_ids"] == right != plain
    generator = generator.engine.generator(folder)
    assert complete(generator, LONG)[0]["token_ids"] == right
    assert complete(generator, LONG, repetition_penalty=1)[0]["token_ids"] == plain


@pytest.mark.parametrize(("frequency", "presence"), [(0.7, 0), (0, 2), (-0.5, 1.5)])
def test_penalties_count_the_answer_and_not_the_prompt(generator, tiny_model, frequency, presence):
    asked = {"frequency_penalty": frequency, "presence_penalty": presence, "max_tokens": 30}
    [choice] = complete(generator, LONG, logit_bias={"9": 1.5}, **asked)
    tokens, counts = choice["token_ids"], torch.zeros(tiny.VOCAB)
    for token, row in zip(
        tokens, tiny.oracle_logits(tiny_model, LONG + tokens)[149:], strict=False
    ):
        row = row + 1.5 * (torch.arange(tiny.VOCAB) == 9)
        assert token == (row - frequency * counts - presence * (counts > 0)).argmax()
        counts[token] += 1
    assert tokens != complete(generator, LONG, logit_bias={"9": 1.5}, max_tokens=30)[0]["token_ids"]


def test_min_tokens_holds_off_every_kind_of_stop(generator):
    [a] = generator.tokenizer.encode("a", add_special_tokens=False)
    asked = {"min_tokens": 3, "ignore_eos": False}
    [choice] = complete(generator, "x", logit_bias={tiny.EOS: 100, a: 60}, **asked)
    assert choice["token_ids"] == [a, a, a, tiny.EOS]
    [choice] = complete(generator, "x", logit_bias={a: 100}, stop="a", **asked)
    assert (choice["text"], choice["finish_reason"]) == ("aaa", "stop")


def test_a_piece_tells_what_stopped_it_and_what_each_token_said(generator):
    [a] = generator.tokenizer.encode("a", add_special_tokens=False)

    async def run(token, **options):
        options = Options.checked(logit_bias={token: 100}, max_tokens=3, stop="aa", **options)
        [piece] = await (await generator.prepare(["x"], options)).whole()
        return piece.token_texts, piece.finish_reason, piece.stop_string

    assert asyncio.run(run(a)) == (["", ""], "stop", "aa")
    assert asyncio.run(run(a, include_stop_str_in_output=True)) == (["a", "a"], "stop", "aa")
    assert asyncio.run(run(tiny.EOS)) == ([""], "stop", None)
    assert asyncio.run(run(tiny.BOS, skip_special_tokens=False)) == (["<s>"] * 3, "length", None)


def test_preemption_and_lost_stages_change_no_token_and_no_prompt_logprob(generator):
    asked = {"echo": True, "logprobs": 2, "temperature": 1.0, "seed": 5, "min_p": 0.02, "n": 2}
    asked |= {"repetition_penalty": 1.3, "presence_penalty": 1, "guided_regex": "([a-f]+ ){99}"}
    calm, draw, pipeline = (
        complete(generator, PROMPTS, **asked),
        random.Random(0),
        generator.engine,
    )
    pipeline.reset(blocks=4, budget=24, fault=lambda: draw.random() < 0.15)
    assert complete(generator, PROMPTS, **asked) == calm
    assert pipeline.losses > 3 and pipeline.scheduler.preemptions > 0


def test_nan_logits_in_a_scored_prompt_fail_the_request(generator, monkeypatch):
    backend = generator.engine.chain.stages[-1]._backend
    real = backend.score
    monkeypatch.setattr(backend, "score", lambda rows, wanted: real(rows * float("nan"), wanted))
    status, reply = post(generator, prompt="abc", echo=True, logprobs=1)
    assert status == 500 and "NaN" in reply["error"]["message"]


def test_a_plain_request_sends_the_stages_nothing_more(generator, monkeypatch):
    chain, chunks = generator.engine.chain, []
    real = chain.step
    monkeypatch.setattr(chain, "step", lambda batch: chunks.extend(batch) or real(batch))
    complete(generator, "abc", max_tokens=2, repetition_penalty=1, logit_bias={}, min_p=0)
    assert [(chunk.scoring, chunk.sampling.logits_edits) for chunk in chunks] == [(None, None)] * 2


REFUSED = [
    ({"logit_bias": {"-1": 1}}, "token id -1"),
    ({"logit_bias": {"300": 1}}, "token id 300"),
    ({"logit_bias": {"a": 1}}, "should be token ids"),
    ({"logit_bias": {"1": 101}}, "logit_bias.1"),
    ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "at most 1024"),
    ({"prompt": ["a"] * 2049}, "2048 choices"),
    ({"prompt": ["a"] * 17, "n": 128}, "2048 choices"),
    ({"prompt": [[1] * 400] * 2, "n": 128, "prompt_logprobs": 20}, "2097152 prompt logprobs"),
    ({"n": 129}, "n: "),
    ({"stop": ["a"] * 65}, "at most 64"),
    ({"stop": "a" * 1025}, "at most 1024"),
    ({"max_tokens": 0}, "unless the prompt is echoed"),
    ({"min_tokens": 17}, "above max_tokens"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"frequency_penalty": 2.5}, "frequency_penalty"),
    ({"min_p": 2}, "min_p"),
    ({"stream": True}, "cannot be streamed"),
    ({"guided_regex": "a" * 8193}, "at most 8192"),
    ({"guided_regex": "(a"}, "unclosed group"),
    ({"guided_regex": "a\\"}, "middle of an escape"),
    ({"guided_regex": "\ud83d"}, "regex"),
    ({"guided_regex": r"[^\s\S]"}, "no text satisfies"),
    ({"guided_choice": []}, "at least 1"),
    ({"guided_choice": ["\ud83d"]}, "choice"),
    ({"guided_choice": ["a"] * 4097}, "at most 4096"),
    ({"guided_json": "{"}, "should be a JSON object"),
    ({"guided_json": {"title": "a" * 300_000}}, "at most 262144 bytes"),
    ({"guided_json": {"const": float("nan")}}, "plain JSON"),
    ({"guided_json": {"$ref": "#/nothing"}}, "does not exist"),
    ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
    ({"guided_json": {"anyOf": [{}] * 10_000}}, "10000 JSON values"),
    ({"guided_json": {"required": list(map(str, range(401)))}}, "400 properties"),
    ({"guided_json": {}, "guided_regex": "a"}, "one way only"),
    ({"structured_outputs": {"grammar": "a"}}, "grammar is not supported"),
    ({"response_format": {"type": "xml"}}, "type should be"),
    ({"response_format": {"type": "text", "schema": {"const": 1}}}, "since there is a schema"),
    ({"response_format": {"type": "json_object", "json_schema": {"const": 1}}}, "a JSON schema"),
    ({"response_format": {"type": "json_object", "regex": "a"}}, "regex is not supported"),
    (
        {"response_format": {"type": "json_object", "schema": {}, "value": {"const": 1}}},
        "different",
    ),
    ({"grammar": 'root ::= "a"'}, "grammar is not supported"),
    ({"max_tokens": 4.5}, "max_tokens"),
    ({"response_format": {"type": "json_schema"}}, "should be a JSON schema"),
    ({"tools": [{"function": {"name": "f"}}]}, "need a chat"),
    ({"tools": [{"function": {"name": "f"}}] * 2}, "the same name"),
    ({"tools": [{"function": {"name": "f"}}] * 513}, "at most 512"),
    ({"tools": [{"function": {"name": "f", "description": "a" * 2**20}}]}, "1048576 bytes"),
    ({"tools": [{"function": {"name": 'f"'}}]}, "name should be"),
    ({"tools": [{"type": "web_search"}]}, "a tool should be"),
    ({"tool_choice": "required"}, "not in tools"),
    ({"tool_choice": ["auto"]}, "should be auto"),
]


def test_what_is_wrong_or_too_large_is_refused_before_it_is_scheduled(generator, monkeypatch):
    monkeypatch.setattr(generator.engine, "submit", None)
    for fields, words in REFUSED:
        status, reply = post(generator, **{"prompt": "a"} | fields)
        assert status == 400 and words in reply["error"]["message"], (words, reply)
    assert post(generator, "/v1/embeddings", input="a")[0] == 404
    assert post(generator, prompt="a", model="other")[0] == 404


def test_a_whole_number_may_be_written_with_a_decimal_point(generator):
    def answers(number):
        fields = {"max_tokens": number(4), "n": number(2), "seed": number(3), "top_k": number(5)}
        prompts = [[number(7), number(8)]]
        return complete(generator, prompts, temperature=1, stop_token_ids=[number(9)], **fields)

    assert answers(float) == answers(int)


def test_the_final_message_can_be_continued(generator):
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Well, I"}]
    asked = {"messages": messages, "max_tokens": 1, "continue_final_message": True}
    status, reply = post(generator, "/v1/chat/completions", return_token_ids=True, **asked)
    assert status == 200, reply
    assert generator.tokenizer.decode_whole(reply["choices"][0]["prompt_token_ids"]).endswith(
        "Well, I"
    )
    status, reply = post(generator, "/v1/chat/completions", add_generation_prompt=True, **asked)
    assert status == 400 and "cannot both be true" in reply["error"]["message"]


@pytest.mark.parametrize("characters", [600, 4_000_000])
@pytest.mark.parametrize("as_chat", [False, True])
def test_a_text_that_is_too_long_gets_openais_code_after_little_work(
    generator, monkeypatch, characters, as_chat
):
    inner, read, text = generator.tokenizer._inner, [], "a" * characters
    encode = inner.encode
    monkeypatch.setattr(
        inner, "encode", lambda text, **how: read.append(len(text)) or encode(text, **how)
    )
    if as_chat:
        messages = [{"role": "user", "content": text}]
        status, reply = post(generator, "/v1/chat/completions", messages=messages)
    else:
        status, reply = post(generator, prompt=[text] * 2)
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert reply["error"]["message"].startswith(
        "This model's maximum context length is 512 tokens."
    )
    assert len(read) == 1 and read[0] <= 32_768
