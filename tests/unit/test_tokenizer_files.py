"""Folders that have no `tokenizer.json`."""

import base64
import io
import json

import pytest
import sentencepiece

from cluster.checkpoint.kimi_tokenizer import PATTERN
from cluster.errors import ModelError
from serving.core.grammar.matcher import Compiler
from serving.core.options import Options
from serving.core.text.tokenizer import Tokenizer

RANKS = [bytes([byte]) for byte in range(256)]
RANKS += [b"lC", b"el", b"12", b"34", b"a\xe6", b"'S", b"\xcc\x81", b"e\xcc\x81", b"whole", b"\n/"]
KIMI = {
    "tokenizer_class": "TikTokenTokenizer",
    "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    "added_tokens_decoder": {
        "266": {"content": "[BOS]", "special": True},
        "267": {"content": "[EOS]", "special": True},
        "270": {"content": "<|im_end|>", "special": True},
        "277": {"content": "<|tool_call_begin|>", "special": False},
        "523": {"content": "[PAD]", "special": True},
    },
    "additional_special_tokens": ["<|im_end|>"],
    **{f"{role}_token": f"[{role.upper()}]" for role in ("bos", "eos", "pad")},
    "chat_template": "{{ tools | tojson }}",
}


def encoded(token):
    return base64.b64encode(token).decode()


def ranks(tokens=RANKS):
    return "".join(f"{encoded(token)} {rank}\n" for rank, token in enumerate(tokens))


def opened(folder, files, model_type="kimi_k2"):
    for name, content in ({"config.json": {"model_type": model_type}} | files).items():
        content = json.dumps(content) if isinstance(content, dict) else content
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Tokenizer(folder)


def test_kimis_folder_gives_its_own_ids_and_none_of_its_code_runs(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\npat_str = '|'.join({PATTERN.split('|')!r})"
    files = {"tiktoken.model": ranks(), "tokenizer_config.json": KIMI, "tokenization_kimi.py": code}
    kimi = opened(tmp_path, files)
    text = (
        "whole elCa漢 1234 I'S e\u0301;\n/<|im_end|><|tool_call_begin|><|reserved_token_268|>[PAD]"
    )
    # From tiktoken, given Kimi's pattern and special tokens.
    right = [264, 32, 257, 67, 97, 230, 188, 162, 32, 258, 51, 52, 32, 73]
    right += [261, 32, 263, 59, 10, 47, 270, 277, 268, 523]
    assert kimi.encode(text) == right and kimi.decode_whole(right) == text
    assert kimi.eos_id == 267 and 270 in kimi.special_ids and 277 not in kimi.special_ids
    assert kimi.render_chat([{}], {"tools": [{"b": 1, "a": 2}]}) == '[{"a": 2, "b": 1}]'
    options = Options.checked(json_schema={"type": "object"})
    assert Compiler(kimi, 524, frozenset([267])).for_answer(options, None, None)[0]
    assert not (tmp_path / "ran").exists()


def test_sentencepieces_file_is_read(tmp_path):
    model, lines = io.BytesIO(), ["the tide is in", "the tide is out at ten"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, model_type="bpe", vocab_size=280,
        byte_fallback=True, normalization_rule_name="identity", num_threads=1, minloglevel=2,
    )  # fmt: skip
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    files = {"tokenizer.model": model.getvalue(), "tokenizer_config.json": config}
    own, text = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()), "the ten é\nin"
    assert opened(tmp_path, files, "llama").encode(text) == own.encode(text, add_bos=True)


def test_mistrals_tekken_file_is_read_with_its_own_pattern(tmp_path):
    specials = ["<unk>", "<s>", "</s>", "[INST]"]
    tekken = {
        "config": {"pattern": r"\p{L}+|\p{N}{1,3}|\s+", "version": "v7"}
        | {"default_vocab_size": 270, "default_num_special_tokens": 4},
        "vocab": [{"rank": n, "token_bytes": encoded(token)} for n, token in enumerate(RANKS)],
        "special_tokens": [{"rank": n, "token_str": text} for n, text in enumerate(specials)],
    }
    tokenizer = opened(tmp_path, {"tekken.json": tekken}, "mistral")
    right = [3, *(4 + RANKS.index(token) for token in (b"whole", b"12", b"3", b"4"))]
    assert tokenizer.encode("[INST]whole1234") == [1, *right] and tokenizer.eos_id == 2


def own_code(name):
    return {"tokenizer_config.json": {"auto_map": {"AutoTokenizer": [name, None]}}}


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"tiktoken.model": ranks()}, "tiktoken.model: it is no SentencePiece model"),
        ({"tokenizer.model": ranks()}, "tokenizer.model: it is no SentencePiece model"),
        ({"tokenizer.model": ""}, "tokenizer.model: it is no SentencePiece model"),
        ({"tekken.json": "{}"}, "tekken.json: "),
        (
            {"qwen.tiktoken": ranks()} | own_code("tokenization_qwen.QWenTokenizer"),
            "qwen.tiktoken: .*QWenTok",
        ),
        ({"tiktoken.model": ranks()} | own_code("other.TikTokenTokenizer"), "class other.TikTok"),
        ({"tokenizer_config.json": {"tokenizer_class": "TideTokenizer"}}, "class TideTokenizer"),
        ({"tokenizer_config.json": KIMI}, "tiktoken.model"),
        (
            {"tokenizer_config.json": KIMI, "tiktoken.model": ranks(RANKS[:-1])},
            "tiktoken.model: .*its 265 tokens",
        ),
        (
            {
                "tokenizer_config.json": KIMI,
                "tiktoken.model": ranks(),
                "tokenization_kimi.py": "pat_str = '.'",
            },
            "pat_str of tokenization_kimi",
        ),
    ],
)
def test_a_tokenizer_that_would_have_to_be_guessed_is_refused_by_name(tmp_path, files, words):
    with pytest.raises(ModelError, match=words):
        opened(tmp_path, files, "mistral")
