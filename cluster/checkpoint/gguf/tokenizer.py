"""Encode and decode as llama.cpp does.

The libraries do the merging. `tokenizer.json` cannot express the rest: llama.cpp finds the longest
special tokens first, strips only ASCII white space beside them, and decodes each token by its type.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
from gguf import TokenType
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from cluster.checkpoint.gguf.vocabulary import SPECIAL_KINDS

RULES_FILE, PIECES_FILE = "tokenizer_rules.json", "pieces.model"
SPACE = "\u2581"
_BLANKS = " \t\n\v\f\r"
_TAKEN = "\ud800"  # No text holds half of a surrogate pair.
_BYTE_OF = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()}


class Rules(msgspec.Struct):
    """`first` and `last` go around a prompt. `Vocabulary` describes the others."""

    kinds: list[int]
    first: list[int]
    last: list[int]
    is_bytes: bool
    is_sentencepiece: bool
    space_before: str
    whole_lines: bool
    strip_before: list[str]
    strip_after: list[str]


class _Found(NamedTuple):
    start: int
    text: str


class _Specials:
    def __init__(self, ids: Mapping[str, int], rules: Rules) -> None:
        self._ids, self._before, self._after = ids, set(rules.strip_before), set(rules.strip_after)
        groups = dict[tuple[int, str], list[str]]()  # By length in bytes, and by how they begin.
        for text in ids:
            groups.setdefault((len(text.encode()), text[:4]), []).append(re.escape(text))
        self._passes = [(key[1], re.compile("|".join(groups[key]))) for key in sorted(groups)[::-1]]

    def split(self, text: str) -> Iterator[str | int]:
        """The special tokens, and the texts between them. Some of those are empty."""
        found = list[_Found]()

        def take(match: re.Match[str]) -> str:
            found.append(_Found(match.start(), match[0]))
            return _TAKEN * len(match[0])

        rest = text
        for start, pattern in self._passes:
            if start in rest:
                rest = pattern.sub(take, rest)
        at, last = 0, ""
        for start_at, special in (*sorted(found), _Found(len(text), "")):
            between = text[at:start_at].lstrip(_BLANKS * (last in self._after))
            yield between.rstrip(_BLANKS * (special in self._before))
            if special:
                yield self._ids[special]
            at, last = start_at + len(special), special


class GgufTokenizer(PreTrainedTokenizerFast):
    @classmethod
    def open(cls, folder: Path) -> "GgufTokenizer":
        self = cls.from_pretrained(folder)
        self._read_rules(folder)
        return self

    def _read_rules(self, folder: Path) -> None:
        self._rules = rules = msgspec.json.decode((folder / RULES_FILE).read_bytes(), type=Rules)
        whole = self.backend_tokenizer
        specials = (token for token, kind in enumerate(rules.kinds) if kind in SPECIAL_KINDS)
        self._specials = _Specials({whole.id_to_token(token): token for token in specials}, rules)
        self._bytes_of = cache(self._token_bytes)
        if rules.is_sentencepiece:
            self._pieces = SentencePieceProcessor(model_proto=(folder / PIECES_FILE).read_bytes())
            self._merge = self._by_scores
        else:
            self._plain = Tokenizer(whole.model)  # It knows of no special tokens.
            self._plain.pre_tokenizer = whole.pre_tokenizer
            self._merge = self._by_ranks

    def encode(self, text: str, add_special_tokens: bool = True, **_: object) -> list[int]:
        parts = [part for part in self._parts(text) if part != ""]
        merged = iter(self._merge([part for part in parts if isinstance(part, str)]))
        ids = list[int]()
        for part in parts:
            ids += next(merged) if isinstance(part, str) else [part]
        return self._rules.first + ids + self._rules.last if add_special_tokens else ids

    def decode(self, token_ids: Sequence[int], **_: object) -> str:
        text = b"".join(map(self._bytes_of, token_ids)).decode(errors="replace")
        return text if self._rules.space_before == "never" else text.removeprefix(" ")

    def apply_chat_template(self, *arguments: object, **options: object) -> str:
        """llama.cpp begins a chat with BOS too, whether or not its template writes one."""
        text = super().apply_chat_template(*arguments, **options)
        return self.bos_token + text.removeprefix(self.bos_token) if self._rules.first else text

    def _parts(self, text: str) -> Iterator[str | int]:
        rules = self._rules
        for number, part in enumerate(self._specials.split(text)):
            if isinstance(part, int) or rules.is_bytes or not part:
                yield part
                continue
            part = part.replace(" ", SPACE)
            if rules.space_before == "always":
                part = SPACE + part
            elif rules.space_before == "first" and not number:
                part = SPACE + part.removeprefix(SPACE)
            for run in re.split("(\n+)", part) if rules.whole_lines else [part]:
                token = self._plain.token_to_id(run) if rules.whole_lines and "\n" in run else None
                yield run if token is None else token

    def _by_ranks(self, texts: list[str]) -> list[list[int]]:
        return [one.ids for one in self._plain.encode_batch_fast(texts, add_special_tokens=False)]

    def _by_scores(self, texts: list[str]) -> list[list[int]]:
        known, unknown = len(self._rules.kinds), self.unk_token_id
        merged = map(self._pieces.encode, texts)
        return [[token if token < known else unknown for token in ids] for ids in merged]

    def _token_bytes(self, token: int) -> bytes:
        text, kind = self.backend_tokenizer.id_to_token(token), self._rules.kinds[token]
        if kind == TokenType.UNUSED:
            return b""
        if kind in SPECIAL_KINDS:
            return text.encode()
        if kind == TokenType.BYTE and (byte := re.fullmatch("<0x([0-9A-Fa-f]{2})>", text)):
            return bytes.fromhex(byte[1])
        if self._rules.is_bytes:
            return b"".join(_BYTE_OF.get(letter) or letter.encode() for letter in text)
        return text.replace(SPACE, " ").encode()
