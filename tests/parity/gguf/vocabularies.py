"""Small vocabularies and a text for each. `files/vectors.json` has what llama.cpp made of them."""

import random

from gguf import TokenType
from transformers.convert_slow_tokenizer import bytes_to_unicode

from cluster.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from tests.parity.gguf.samples import FOLDER

VECTORS = FOLDER / "vectors.json"
NORMAL, UNKNOWN, CONTROL, USER, UNUSED, BYTE = map(int, TokenType)
TEXT = (
    "whole I'LL don't camelCase HTTPs 12345 x²3 a/b+=c;\n/d $e`` ~f\r\n\n  g      \t\n"
    "e\u0301É aէ 漢字かな 한글 ก\u0e34 k\u200cl「m」\u3000n\u00a0 7, o.… ''s😀  "
)
_LETTERS = bytes_to_unicode()


def _letters(text):
    return "".join(_LETTERS[byte] for byte in text.encode())


def _keys(model, pre, kinds, **others):
    keys = {"model": model, "pre": pre, "tokens": list(kinds), "token_type": list(kinds.values())}
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | others).items()}


def byte_pairs(pre, specials=None, without="", **others):
    """Short runs of `TEXT` are tokens, so the ids show most cuts. No merge makes `whole`."""
    text = _letters(TEXT[5:])
    runs = dict.fromkeys(text[at : at + n] for n in range(2, 7) for at in range(len(text) - n + 1))
    merges = [f"{run[:at]} {run[at:]}" for run in runs for at in range(1, len(run))]
    plain = [*(letter for letter in _LETTERS.values() if letter not in without), *runs, "whole"]
    kinds = {"<B>": CONTROL, "<E>": CONTROL} | (specials or {}) | dict.fromkeys(plain, NORMAL)
    return _keys(
        "gpt2", pre, kinds, merges=merges, **{"bos_token_id": 0, "eos_token_id": 1} | others
    )


def _character_kinds(plain, specials):
    kinds = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL} | specials
    return kinds | {f"<0x{byte:02X}>": BYTE for byte in range(256)} | dict.fromkeys(plain, NORMAL)


def sentencepiece(specials=None, **others):
    """Many scores tie, and `é` is a part of a token but not one itself."""
    draw = random.Random(0)
    words = ("".join(draw.choices("▁ab", k=draw.randint(2, 4))) for _ in range(70))
    kinds = _character_kinds([*"▁ab\0", "aé", *words], specials or {})
    return _keys("llama", None, kinds, scores=[-float(draw.randrange(3)) for _ in kinds], **others)


def character_pairs(model, pre, **others):
    kinds = _character_kinds([*"▁ab\n", "▁a", "ab", "\n\n", "\n\n\n", "b▁", "b▁a"], {})
    merges = ["▁ a", "a b", "b ▁a", "b ▁", "\n \n"]
    return _keys(model, pre, kinds, merges=merges, bos_token_id=1, eos_token_id=2, **others)


def _named(texts, kind=NORMAL, pre="gpt-2", **others):
    return byte_pairs(pre, dict.fromkeys(texts.split(), kind), **others), texts


_ABS = "".join(random.Random(1).choices("  aab", k=150)) + " aé é\0\n😀<0x0A>"
_PHI = {"<|user|>": USER, "<|end|>": CONTROL, "<|endoftext|>": CONTROL}
_PHI_TEXT = "<s> a<|user|>\n a <|end|> \t<|user|>\u00a0b<|endoftext|> a</s> b<unk> "
_ODD = {"<｜User｜>": USER, "<é>": CONTROL, "<a": USER, "abc>": USER, "  ": USER, "[PAD9]": UNUSED}
_LINES = "ab a\n\n\nb\n\n\n\né<s>a"

# By name, the keys and the text.
CASES = {
    **{name: (byte_pairs(name), TEXT) for name, pre in PRE_TOKENIZERS.items() if pre.is_bytes},
    **{
        name: (character_pairs("gpt2", name), _LINES)
        for name, pre in PRE_TOKENIZERS.items()
        if not pre.is_bytes
    },
    "no name": (byte_pairs(None), TEXT),
    "BOS turned off": (byte_pairs("llama-bpe", add_bos_token=False), "a"),
    "BOS and EOS turned on": (byte_pairs("qwen2", add_bos_token=True, add_eos_token=True), "a"),
    "special tokens": (byte_pairs("qwen2", _ODD), "<｜User｜>é<é><abc> <a     b[PAD9]<B>"),
    "space before a mask": (byte_pairs("jina-v2-code", {"<mask>": CONTROL}), "a \n<mask> a"),
    "bytes without tokens": (byte_pairs("bloom", without="Z^"), "doZn^t camelZCase"),
    "the gemma4 model": (character_pairs("gemma4", None, add_bos_token=False), _LINES),
    "a space first": (
        character_pairs("gpt2", "sarvam-moe", **{"metaspace.prepend_scheme": "first"}), _LINES
    ),
    "sentencepiece": (sentencepiece(), _ABS),
    "no space first": (sentencepiece(_PHI, add_space_prefix=False), _PHI_TEXT + _ABS),
    "spaces after specials": (sentencepiece(_PHI), _PHI_TEXT),
    "phi-3": (sentencepiece(_PHI) | {"general.name": "Phi3"}, _PHI_TEXT),
    "ends of turns": _named(
        "</s> <EOT> _<EOT> <end_of_turn> <end_of_utterance> <eos> <turn|> [EOS] [EOT] [e~[ "
        "<|end|> <|end_of_text|> <|endoftext|> <|eom_id|> <|eot|> <|eot_id|> <|ifm|im_end|> "
        "<|im_end|> <｜end▁of▁sentence｜> <|user|> <|im_start|>"
    ),
    "ends of flint": _named("<|user|> <|observation|> <|assistant|>", pre="flint"),
    "ends by id": _named(
        "<x> <y> <z> <|fim_pad|>", eot_token_id=2, eom_token_id=3, fim_pad_token_id=4
    ),
    "filling": _named("<|fim_prefix|> <|fim_suffix|> <MID> <|fim_pad|> <|repo_name|> <|file_sep|>"),
    "harmony": _named("<|start|> <|channel|> <|message|> <|end|> <|call|> <|return|>"),
    "solar": _named("<|end|> <|calls|> <|flush|>", CONTROL),
    "an end tag of HTML": _named("</s> <|tool_response> <turn|>", CONTROL),
}  # fmt: skip
