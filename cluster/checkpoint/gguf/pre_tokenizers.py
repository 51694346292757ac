"""How text is cut into words before BPE, by the names in `tokenizer.ggml.pre`.

Each pattern cuts the pieces that the one before it left, and a match is a piece by itself.
Where llama.cpp cuts otherwise than the model's own tokenizer, these follow llama.cpp: it tells
upper case from lower only in ASCII, and a range of characters never holds white space.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    ignores_merges: bool = False  # A word that is a token is taken whole.
    adds_bos: bool = False  # Unless the file says.
    is_bytes: bool = True  # Otherwise tokens are characters, with U+2581 for a space.


_ENDING = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS, _NUMBER, _TRIPLE = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+", "[0-9]{3}"
# Groups of three, counted from the right. Only a number's start looks ahead, which keeps it linear.
_THOUSANDS = r"(?<!\p{N})\p{N}{1,2}(?=(?:\p{N}{3})*+(?!\p{N}))|\p{N}{3}"
_TEXT_AND_THOUSANDS = rf"\P{{N}}++(?:{_THOUSANDS})?|{_THOUSANDS}"
_TRIPLES_AHEAD = "(?=(?:[0-9]{3})*+(?![0-9]))"
_ASCII_THOUSANDS = (
    rf"(?:\A[0-9]{{1,2}}{_TRIPLES_AHEAD}|[0-9]{{3}}|\A(?=[^0-9]))"
    rf"(?:[^0-9]++[0-9]{{0,2}}{_TRIPLES_AHEAD})*+"
)
_LINES = r"[^\n]+|\n+"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_KANA_AND_HAN = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_EASTERN = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"
_HAN = (
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef"
    "\U0002f800-\U0002fa1f"
)
_ASIAN = (
    "[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff\u3400-\u4dbf"
    "\u4e00-\ufaff\uff65-\uff9f]+"
)
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c"
    f"\u3001-\u303f\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_KANA_AND_HAN}"
)
# DeepSeek lists the letters that have case, but for these.
_LEFT_OUT = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68\U00010570-\U000105bc"
    "\U00010d50-\U00010d85\U00016e40-\U0001df2a"
)
_CASED = rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_LEFT_OUT}]]+"


def _words(
    digits: str = _DIGITS,
    word: str = rf"{_ENDING}|{_LEAD}\p{{L}}+",
    signs: str = rf"{_SIGNS}[\r\n]*",
    spaces: str = _SPACES,
) -> str:
    """Llama 3's pattern, of which most others are variations."""
    return f"{word}|{digits}|{signs}|{spaces}"


def _by_case(ending: str) -> str:
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _deepseek(rest: str = rf"[\r\n]*|{_SPACES}") -> str:
    word = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    return rf"{word}| ?[\p{{P}}\p{{S}}]+{rest}"


_MARKED = r"[\p{L}\p{M}]"
_PHRASE = rf"{_ENDING}|{_LEAD}\p{{L}}(?:{_MARKED}+| \p{{L}})*+"
_PATHS = rf"{_SIGNS}[\r\n/]*"
_ANY_CASE = rf"{_LEAD}{_MARKED}+{_ENDING}?"
_LLAMA3, _QWEN2 = _words(), _words(_DIGIT)
_GPT4O = _words(_DIGITS, _by_case(f"{_ENDING}?"), _PATHS)
_HALVING = "".join(rf"\s{{{1 << power}}}(?!\S)|" for power in range(9, 1, -1))

_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, _NUMBER, _TRIPLE)),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum "
    "modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": (
        PreTokenizer((_GPT2,))
    ),
    "starcoder refact command-r smollm codeshell exaone minerva-7b mellum2": PreTokenizer(
        (_DIGIT, _GPT2)
    ),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, _TRIPLE)),
    "chameleon": PreTokenizer(
        (
            "<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT,
            r"[\p{P}!-/:-@\[-`{-~]", _GPT2,
        ),
        adds_bos=True,
    ),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": PreTokenizer(
        (_LLAMA3,), ignores_merges=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_LLAMA3,)),
    "glm4 glm5": PreTokenizer((_LLAMA3,), ignores_merges=True),
    "jais-2": PreTokenizer((_words(spaces=rf"\s*[\r\n]+|{_HALVING}\s{{1,2}}(?!\S)|\s"),)),
    "k2-horizon": PreTokenizer(
        (_words(word=f"{_ENDING}|'\u017f|{_LEAD}[\\p{{L}}\\p{{M}}\u200c\u200d]+"),)
    ),
    "minicpm5": PreTokenizer((_DIGITS, _words(_NUMBER)), ignores_merges=True),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer(
        (_words(_DIGIT, rf"{_ENDING}|{_LEAD}{_MARKED}+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)
    ),
    "laguna": PreTokenizer((_LINES, _QWEN2)),
    "seed-coder": PreTokenizer((_words(_DIGIT, signs=_SIGNS),)),
    "ufakzeka": PreTokenizer((_words(_DIGIT, rf"{_LEAD}\p{{L}}+"),)),
    "exaone-moe": PreTokenizer((_words(_DIGIT, _PHRASE, rf"{_SIGNS}[\r\n/]?"),)),
    "kimi-k2": PreTokenizer((_words(word=rf"[{_HAN}]+|{_LEAD}[\p{{L}}&&[^{_HAN}]]+{_ENDING}?"),)),
    "tekken pixtral": PreTokenizer(
        (_words(_DIGIT, _by_case(""), _PATHS),), ignores_merges=True, adds_bos=True
    ),
    "tekken-num3": PreTokenizer(
        (_words(_THOUSANDS, _by_case(""), _PATHS),), ignores_merges=True, adds_bos=True
    ),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_GPT4O,)),
    "inkling2 granite-embed-multi-97m": PreTokenizer((_GPT4O,), ignores_merges=True),
    "tiny_aya cohere2moe": PreTokenizer((_TEXT_AND_THOUSANDS, _words(_DIGITS, _ANY_CASE, _PATHS))),
    "youtu": PreTokenizer((_YOUTU_SCRIPTS, _words(_DIGIT, _ANY_CASE, _PATHS)), ignores_merges=True),
    "flint": PreTokenizer(
        (_DIGITS, _KANA_AND_HAN, rf"{_ANY_CASE}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}")
    ),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer(
        (_DIGITS, _KANA_AND_HAN, _deepseek())
    ),
    "spark2_5": PreTokenizer(
        (_DIGITS, _KANA_AND_HAN, _deepseek(r"|[\r\n]|\s+(?!\S)|\s+"), _DIGIT)
    ),
    "afmoe": PreTokenizer((_TEXT_AND_THOUSANDS, _ASIAN, _deepseek())),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]", _CASED, "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
            r"(?<!\s)\s++\z", _EASTERN, _NUMBER,
        )
    ),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, _DIGIT)),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "superbpe": PreTokenizer((_NUMBER, _ASCII_THOUSANDS)),
    "zonos3": PreTokenizer((rf"{_DIGITS}| ?[^\s\p{{L}}\p{{N}}]{{2,}}[\r\n/]*| +(?!\S)",)),
    "gemma4 granite-embed-multi-311m sarvam-moe domyn-small": PreTokenizer(
        (_LINES,), is_bytes=False
    ),
}  # fmt: skip
PRE_TOKENIZERS = {name: one for names, one in _BY_NAMES.items() for name in names.split()}
