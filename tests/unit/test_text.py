"""Tokens to text, a piece at a time."""

import json
import random
from pathlib import Path

import pytest
import tokenizers
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from cluster.checkpoint.source import ModelSource
from cluster.config import load_settings
from cluster.errors import ConfigError, ModelError, RequestError
from cluster.runtime.model_info import inspect_model
from serving.core.chat.template import Chat, ChatTemplate
from serving.core.grammar.matcher import Compiler, Matcher
from serving.core.options import Defaults, Options
from serving.core.text import windows
from serving.core.text.detokenizer import Detokenizer
from serving.core.text.tokenizer import Tokenizer
from tests.support import tiny

HI = Chat([{"role": "user", "content": "hi"}])
ALPHABET = ["a", "b", " ", "the", "\n", "é", "😀", "世界", "\u2028", ".", " ,", "\ufffd"]


@pytest.fixture(scope="module")
def bytewise(tiny_model):
    return Tokenizer(Path(tiny_model))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "a", "b", "t", "h", "e", "▁a", "▁t", "he", "▁the", "bb", "bbbb", "▁b"]
    merges = [("▁", "a"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "b")]
    merges += [("b", "b"), ("bb", "bb")]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    LlamaTokenizer(vocab=vocab, merges=merges).save_pretrained(folder)
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def real():
    return Tokenizer(ModelSource.find(tiny.SMOLLM2).folder())


def streamed(tokenizer, tokens, stops=(), keep_stop=False):
    detokenizer, pieces = Detokenizer(tokenizer, stops, keep_stop, 0, tokenizer.special_ids), []
    for token in tokens:
        pieces.append(detokenizer.add(token))
        if detokenizer.stopped:
            break
    return [*pieces, detokenizer.finish()]


@pytest.mark.parametrize("kind", ["bytewise", "real"])
def test_the_joined_stream_is_what_transformers_decodes(kind, request, tiny_model):
    tokenizer, draw = request.getfixturevalue(kind), random.Random(0)
    oracle = AutoTokenizer.from_pretrained(tiny.SMOLLM2 if kind == "real" else tiny_model)
    for _ in range(300):
        tokens = tokenizer.encode("".join(draw.choices(ALPHABET, k=12)), add_special_tokens=False)
        tokens = tokens[: draw.randint(1, len(tokens))]  # As `max_tokens` may cut a character.
        tokens += draw.choices(range(tiny.VOCAB), k=draw.choice([0, 6]))
        expected = oracle.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        assert "".join(streamed(tokenizer, tokens)) == expected


def test_an_emoji_comes_whole(bytewise, sentencepiece):
    for tokenizer in (bytewise, sentencepiece):
        tokens = tokenizer.encode("😀", add_special_tokens=False)[-4:]
        assert streamed(tokenizer, tokens) == ["", "", "", "😀", ""]
        assert b"".join(map(tokenizer.token_bytes, tokens)) == "😀".encode()
        assert tokenizer.token_text(tokens[0]) == "bytes:\\xf0"


def test_sentencepiece_keeps_the_first_space(sentencepiece):
    tokens = sentencepiece.encode("the a😀 the", add_special_tokens=False)
    assert streamed(sentencepiece, tokens)[0] == " the"
    assert "".join(streamed(sentencepiece, tokens)) == " the a😀 the"


def test_a_near_miss_of_a_stop_string_is_released(bytewise):
    tokens = bytewise.encode("xENxENDy", add_special_tokens=False)
    assert streamed(bytewise, tokens, ["END"]) == ["x", "", "", "ENx", "", "", "", ""]
    assert streamed(bytewise, tokens[:3], ["END"]) == ["x", "", "", "EN"]


def test_no_part_of_a_stop_string_is_streamed(real):
    draw = random.Random(0)
    for _ in range(500):
        text, stop = ("".join(draw.choices(ALPHABET[:7], k=k)) for k in (30, draw.randint(1, 3)))
        assert "".join(streamed(real, real.encode(text), [stop])) == text.partition(stop)[0]
        kept = streamed(real, real.encode(text), [stop], keep_stop=True)
        assert "".join(kept) == "".join(text.partition(stop)[:2])


@pytest.mark.parametrize("kind", ["sentencepiece", "real"])
def test_a_grammar_passes_the_tokenizers_own_spelling_and_ends_at_any_eos(kind, request):
    tokenizer, text = request.getfixturevalue(kind), " the a😀 the"
    compiler = Compiler(tokenizer, 50_000, frozenset({1, 2}))
    grammar, _ = compiler.for_answer(Options(choice=[text]), None, None)
    matcher = Matcher(compiler.compiled(grammar), compiler.eos_ids)
    for token in tokenizer.encode(text, add_special_tokens=False):
        assert int.from_bytes(matcher.mask(True), "little") & (1 << token | 0b110) == 1 << token
        matcher.advance(token)
    assert int.from_bytes(matcher.mask(False), "little") == 0b110


def test_offsets_allow_for_what_a_tokenizer_adds(sentencepiece):
    tokens = [1, *sentencepiece.encode("the a", add_special_tokens=False)]
    assert sentencepiece.offsets("the a", tokens) == [0, 0, 3]


def template_of(tokenizer):
    return ChatTemplate(tokenizer, "auto", images=None)


def test_one_bos_from_a_template_or_from_the_tokenizer(bytewise):
    chat = template_of(bytewise).turn(HI, Options()).token_ids
    for tokens in (chat, bytewise.encode("hi")):
        assert tokens[0] == tiny.BOS and tokens.count(tiny.BOS) == 1


def test_what_cannot_be_tokenized_is_named(sentencepiece, tiny_model, tmp_path):
    with pytest.raises(RequestError, match="no chat template"):
        template_of(sentencepiece).turn(HI, Options())
    with pytest.raises(RequestError, match="surrogate"):
        sentencepiece.encode("\ud83d")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    with pytest.raises(ModelError, match="tokenizer"):
        Tokenizer(tmp_path)


def test_defaults_come_from_the_generation_config(tmp_path):
    assert Defaults.read(tmp_path, 7) == ({7}, False, 1.0, 1.0, 0, 0.0, 1.0, ())
    stored = {
        "eos_token_id": [1, 2],
        "do_sample": True,
        "temperature": 0.6,
        "top_p": 0.9,
        "top_k": 5,
        "min_p": 0.1,
        "repetition_penalty": 1.05,
        "suppress_tokens": [3, 4, 9],
    }
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": 9}))
    (tmp_path / "generation_config.json").write_text(json.dumps(stored))
    defaults = Defaults.read(tmp_path, 7)
    assert defaults == ({1, 2, 7}, True, 0.6, 0.9, 5, 0.1, 1.05, (3, 4))
    assert {3: -100, 4: 1} in defaults.steering(Options.checked(logit_bias={4: 1}))


def test_a_long_text_that_just_fits_is_never_refused_early(real):
    draw = random.Random(0)
    words = ["the", " " * 90, "<|im_start|>", "é😀", "\n" * 40, "=" * 70, " internationalization"]
    text = "".join(draw.choices(words, k=4000))
    tokens = real.encode(text)
    assert len(text) > 100_000 and real.encode(text, context=len(tokens)) == tokens
    with pytest.raises(RequestError, match="maximum context length"):
        real.encode(text, context=len(tokens) // 2)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_template_file_replaces_the_models_own(tiny_model, tmp_path, encoding, newline):
    template = "É{% for m in messages %}{{ m.content }}\n!{% endfor %}"
    (tmp_path / "own.jinja").write_text(template, encoding, newline=newline)
    (tmp_path / "own.yaml").write_text(f"model: {tiny_model}\nchat_template: own.jinja")
    model = inspect_model(load_settings(tmp_path / "own.yaml"))
    tokenizer = Tokenizer(model.source.folder(), model.chat_template)
    tokens = template_of(tokenizer).turn(HI, Options()).token_ids
    assert tokenizer.decode_whole(tokens) == "Éhi\n!"


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "cannot read"), (b"", "reads `messages`"), ("messages".encode("utf-16"), "not UTF-8")],
)
def test_a_bad_template_file_is_named(tmp_path, content, words):
    if content is not None:
        (tmp_path / "own.jinja").write_bytes(content)
    with pytest.raises(ConfigError, match=words):
        inspect_model(load_settings("m", chat_template=str(tmp_path / "own.jinja")))


@pytest.mark.parametrize("kind", ["bytewise", "sentencepiece", "real"])
def test_a_long_text_gets_the_ids_of_the_whole_from_small_windows(kind, request, monkeypatch):
    tokenizer, draw, lengths = request.getfixturevalue(kind), random.Random(0), []
    whole, plain = tokenizer._inner.encode, tokenizer._plain
    monkeypatch.setattr(tokenizer, "_plain", lambda text: lengths.append(len(text)) or plain(text))
    words = [*ALPHABET, "</s>", "<|im_start|>", "1234567", "  ", "\r\n"]
    texts = ["".join(draw.choices(words, k=45_000)) for _ in range(2)]
    texts += ["x" + mark * 70_001 + "y" for mark in ("b", " ", "\n", "7", "😀", "ab", "=")]
    for text in texts:
        assert tokenizer.encode(text) == whole(text), text[:9]
    assert max(lengths) == windows.WINDOW
    ids = tokenizer.encode(texts[0], add_special_tokens=False)
    assert len(ids) > 20_000 and tokenizer.decode_whole(ids) == tokenizer._decode(ids)


def test_windows_grow_where_tokens_depend_on_distant_text():
    def encode(text):
        return list(range(len(text)))

    parts = windows.encode_in_windows("a" * 100_000, encode)
    assert [token for part in parts for token in part] == list(range(100_000))


@pytest.mark.parametrize(
    ("model_type", "expected"), [("mistral", ["'The", "'"]), ("llama", ["'T", "he", "'"])]
)
def test_a_mistral_tokenizer_published_with_the_wrong_regex_is_corrected(
    tmp_path, model_type, expected
):
    words = ["?", "a", "'", "'T", "he", "'The", *map(str, range(100_000))]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "?")
    )
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"(?i:'t)|\p{L}+|'"), "isolated")
    core.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split])
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    config = {"model_type": model_type, "transformers_version": "4.50.0"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert [words[token] for token in Tokenizer(tmp_path).encode("'The'")] == expected


@pytest.mark.parametrize("default_file", ["chat_template.json", "tokenizer_config.json"])
@pytest.mark.parametrize("with_tool_template", [False, True])
def test_a_template_is_found_wherever_it_is_kept(tmp_path, default_file, with_tool_template):
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    stored = json.loads(path.read_text()) if (path := tmp_path / default_file).exists() else {}
    path.write_text(json.dumps(stored | {"chat_template": "plain {{ messages[0].content }}"}))
    if with_tool_template:
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("{{ tools[0].a }}")
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.render_chat(HI.messages, {}) == "plain hi"
    shown = tokenizer.render_chat(HI.messages, {"tools": [{"a": "tools"}]})
    assert shown == ("tools" if with_tool_template else "plain hi")
