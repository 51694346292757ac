"""A GGUF file's text begins, is cut and ends as in llama.cpp."""

import json
import os
import random
from pathlib import Path

import pytest

from cluster.checkpoint.gguf.header import Header, Part
from cluster.checkpoint.gguf.names import GGUF_INDEX
from cluster.checkpoint.gguf.tokenizer_files import write_tokenizer
from cluster.checkpoint.gguf.vocabulary import read_vocabulary
from cluster.errors import ModelError
from serving.core.grammar.matcher import Compiler, Matcher
from serving.core.options import Defaults, Options
from serving.core.text import windows
from serving.core.text.detokenizer import Detokenizer
from serving.core.text.tokenizer import Tokenizer
from tests.parity.gguf.edited import edited, folder_of, keys_of, write
from tests.parity.gguf.vocabularies import CASES, CONTROL, TEXT, USER, VECTORS

RIGHT = {name: one for one in json.loads(VECTORS.read_text()) for name in one["names"]}
# llama.cpp's own tests: vocabularies, each with a .inp file of texts and a .out file of ids.
PUBLISHED = os.environ.get("STAGECOACH_TEST_VOCABS")
HI = [{"role": "user", "content": "hi"}]


def opened(path, folder):
    vocabulary = read_vocabulary(Header({path.name: Part(path, None)}))
    write_tokenizer(vocabulary, folder)
    (folder / GGUF_INDEX).touch()
    return Tokenizer(folder), vocabulary


def case(name, folder, **changes):
    keys = CASES[name][0] | {f"tokenizer.{key}": value for key, value in changes.items()}
    return opened(write(folder / "case.gguf", keys), folder)


@pytest.mark.parametrize("name", CASES)
def test_the_ids_and_the_ends_are_llama_cpps(tmp_path, name):
    tokenizer, vocabulary = case(name, tmp_path)
    assert tokenizer.encode(CASES[name][1]) == RIGHT[name]["ids"]
    assert sorted(vocabulary.ends) == RIGHT[name]["ends"]


@pytest.mark.parametrize(
    "texts", sorted(Path(PUBLISHED).glob("*.gguf.inp")) if PUBLISHED else [], ids=lambda p: p.stem
)
def test_published_vocabularies_give_their_vectors(tmp_path, texts):
    tokenizer, _ = opened(texts.with_suffix(""), tmp_path)
    given = texts.read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    right = [list(map(int, line.split())) for line in texts.with_suffix(".out").open()]
    assert [tokenizer.encode(text, add_special_tokens=False) for text in given] == right


@pytest.mark.parametrize("name", ["special tokens", "sentencepiece", "the gemma4 model"])
def test_a_text_comes_back_whole_and_a_token_at_a_time(tmp_path, name):
    (tokenizer, _), draw = case(name, tmp_path), random.Random(0)
    for _ in range(100):
        text = "".join(draw.choices([*TEXT, "<｜User｜>", "<é>", "<0x0A>", " ."], k=20))
        ids = tokenizer.encode(text, add_special_tokens=False)
        stream = Detokenizer(tokenizer, (), False, 0, frozenset())
        space = " " * (name == "sentencepiece")
        assert tokenizer.decode_whole(ids) == text
        assert "".join(map(stream.add, ids)) + stream.finish() == space + text
        assert b"".join(map(tokenizer.token_bytes, ids)) == (space + text).encode()


def test_only_control_tokens_are_hidden_and_an_unused_one_has_no_text(tmp_path):
    tokenizer, vocabulary = case("special tokens", tmp_path)
    ids = [vocabulary.ids[text] for text in ("<｜User｜>", "<é>", "[PAD9]")]
    stream = Detokenizer(tokenizer, (), False, 0, tokenizer.special_ids)
    assert "".join(map(stream.add, ids)) == "<｜User｜>"
    assert tokenizer.decode(ids) == "<｜User｜><é>"


@pytest.mark.parametrize("name", ["llama3", "tiny_aya", "deepseek-llm", "phi-3", "a space first"])
def test_a_long_text_is_encoded_in_windows_to_the_same_ids(tmp_path, monkeypatch, name):
    (tokenizer, _), draw = case(name, tmp_path), random.Random(0)
    parts = CASES[name][1], TEXT, " " * 300, "1" * 100
    text = "".join(draw.choices(parts, (20, 20, 1, 1), k=1200))
    whole, lengths, plain = tokenizer._inner.encode(text), [], tokenizer._plain
    monkeypatch.setattr(tokenizer, "_plain", lambda part: lengths.append(len(part)) or plain(part))
    assert len(text) > 2 * windows.WINDOW and tokenizer.encode(text) == whole
    assert sum(lengths) < 4 * len(text)


@pytest.mark.parametrize("name", ["special tokens", "sentencepiece", "the gemma4 model"])
def test_a_grammar_reads_the_same_text_in_each_token(tmp_path, name):
    (tokenizer, vocabulary), draw = case(name, tmp_path), random.Random(0)
    compiler = Compiler(tokenizer, tokenizer.size, frozenset(vocabulary.ends))
    schema = {"enum": ["a aé", "[PAD9] ab"]}
    grammar, _ = compiler.for_answer(Options.checked(json_schema=schema), None, None)
    for _ in range(10):
        matcher, ids = Matcher(compiler.compiled(grammar), compiler.eos_ids), []
        while not compiler.eos_ids.intersection(ids):
            mask = int.from_bytes(matcher.mask(may_end=True), "little")
            ids.append(draw.choice([t for t in range(tokenizer.size) if mask >> t & 1]))
            matcher.advance(ids[-1])
        assert json.loads(tokenizer.decode(ids[:-1])) in ("a aé", "[PAD9] ab")


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
@pytest.mark.parametrize(("name", "adds"), [("llama3", True), ("qwen2", False)])
def test_a_chat_has_one_bos_if_the_file_or_its_template_asks(tmp_path, name, adds, start):
    tokenizer, _ = case(name, tmp_path, chat_template=start + "{{ messages[0].content }}")
    assert tokenizer.render_chat(HI, {}) == "<B>" * bool(adds or start) + "hi"


def test_the_ends_that_ollama_lists_count_too(tmp_path):
    assert case("qwen2", tmp_path, **{"ggml.eos_token_ids": [1, 7]})[1].ends == {1, 7}


def test_a_template_for_tools_is_kept(tmp_path):
    templates = {"chat_template": "plain", "chat_template.tool_use": "tools"}
    tokenizer, _ = case("qwen2", tmp_path, chat_templates=["tool_use"], **templates)
    assert [tokenizer.render_chat(HI, {"tools": t}) for t in (None, [{}])] == ["plain", "tools"]


def test_a_model_with_deepseeks_markers_has_their_ids_and_stops_at_every_end(tmp_path):
    keys = keys_of("qwen2")
    markers = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<|fim_pad|>", "<｜User｜>"
    changes = {
        "tokenizer.ggml.pre": "deepseek-r1-qwen",
        "tokenizer.ggml.tokens": [*keys["tokenizer.ggml.tokens"][:296], *markers],
        "tokenizer.ggml.token_type": [
            *keys["tokenizer.ggml.token_type"][:296],
            *[CONTROL] * 3,
            USER,
        ],
        "tokenizer.ggml.bos_token_id": 296,
        "tokenizer.ggml.eos_token_id": 297,
        "tokenizer.chat_template": "{{ bos_token }}<｜User｜>{{ messages[0].content }}",
    }
    tokenizer = Tokenizer(folder := folder_of(edited("qwen2", tmp_path, changes)))
    assert tokenizer.encode(tokenizer.render_chat(HI, {}), False) == [296, 299, 71, 72]
    assert tokenizer.size == 300
    # The sample has `</s>` and `<|endoftext|>` too.
    assert Defaults.read(folder, tokenizer.eos_id).eos_ids == {257, 263, 297, 298}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"ggml.pre": "tomorrow"}, "pre = 'tomorrow', a pre-tokenizer that Stagecoach does not"),
        ({"ggml.model": "t5"}, "tokenizer.ggml.model = 't5'"),
        ({"ggml.model": None}, "does not state tokenizer.ggml.model"),
        ({"ggml.merges": None}, "does not state tokenizer.ggml.merges"),
        ({"ggml.fold_case": True}, "tokenizer.ggml.fold_case = True"),
        ({"ggml.suppress_tokens": ["a"]}, "suppress_tokens = ['a'], which cannot be right"),
        ({"ggml.metaspace.prepend_scheme": "always"}, "prepend_scheme = 'always'"),
        ({"ggml.add_bos_token": "yes"}, "add_bos_token = 'yes', which cannot be right"),
        ({"ggml.bos_token_id": 99_999}, "needs a valid tokenizer.ggml.bos_token_id"),
        ({"ggml.token_type": [1]}, "fewer than its tokens"),
        ({"ggml.tokens": ["a", "b", "a"]}, "the token 'a' 2 times"),
    ],
)
def test_what_is_not_known_is_refused_by_name(tmp_path, changes, words):
    with pytest.raises(ModelError) as caught:
        case("llama3", tmp_path, **changes)
    assert words in str(caught.value)
