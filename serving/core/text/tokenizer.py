"""A model's own tokenizer and chat template."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from cluster.errors import ContextLengthError, RequestError, one_line
from serving.core.text.deadline import obey_time_limit
from serving.core.text.loading import load_tokenizer
from serving.core.text.windows import WINDOW, encode_in_windows
from serving.core.threads import checkpoint

REPLACEMENT = "\ufffd"  # What half a character decodes to.
MOST_TOKENS = 2_000_000  # In a text that need not fit the context.
_MOST_DECODED = 1 << 23  # Characters.
_TOKENS_PER_CUT = 128  # More than cutting a text out of a longer one can add to its count.
_DECODED_AT_ONCE = 16_384
_SURROGATE = re.compile("[\ud800-\udfff]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def characters(raw: bytes) -> int:
    """Count the UTF-8 characters that begin in `raw`, by skipping continuation bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in raw)


def as_unicode(text: str) -> str:
    """JavaScript cuts a long result between the halves of a character. No tokenizer takes one."""
    return text if text.isascii() else _SURROGATE.sub(REPLACEMENT, text)


def checked_unicode(text: str, param: str | None = None) -> str:
    if not text.isascii() and _SURROGATE.search(text):
        raise RequestError("the text holds half of a surrogate pair, so is not Unicode", param)
    return text


class Tokenizer:
    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        """`chat_template` replaces the model's own."""
        self._inner = load_tokenizer(folder, chat_template)
        self.eos_id: int | None = self._inner.eos_token_id
        added = self._inner.added_tokens_decoder
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        self.added_ids: dict[str, int] = {token.content: index for index, token in added.items()}
        self._known_ids = frozenset(self._inner.get_vocab().values())
        # SentencePiece drops a leading space, so `decode` prepends this token and strips its text.
        self._anchor = self._plain("a")[-1:]
        self._anchor_length = len(self._decode(self._anchor))
        self.token_bytes = lru_cache(maxsize=1 << 16)(self._token_bytes)

    @property
    def size(self) -> int:
        return max(self._known_ids) + 1

    def as_json(self) -> str:
        """As in `tokenizer.json`. Only a tokenizer of the `tokenizers` library has this."""
        return self._inner.backend_tokenizer.to_str()

    @property
    def template_source(self) -> str:
        """Some models have a second template, for tools."""
        source = self._inner.chat_template or ""
        return "\n".join(source.values()) if isinstance(source, dict) else source

    def encode(
        self, text: str, add_special_tokens: bool = True, context: int | None = None
    ) -> list[int]:
        """A text that is far too long, for `context` or for any use, is refused early."""
        checked_unicode(text)
        if len(text) <= WINDOW:
            return self._inner.encode(text, add_special_tokens=add_special_tokens, verbose=False)

        def check_fits(least: int) -> None:
            if context and least > context:
                raise ContextLengthError.of(context, least, "at least {} tokens", "prompt")
            if not context and least > MOST_TOKENS:
                raise RequestError(f"the text has more than {MOST_TOKENS} tokens", "prompt")

        def encode_window(window: str) -> list[int]:
            checkpoint()
            check_fits(len(ids := self._plain(window)) - _TOKENS_PER_CUT)
            return ids

        ids = list[int]()
        for part in encode_in_windows(text, encode_window):
            ids += part
            check_fits(len(ids))
        if add_special_tokens:
            ids[:0], ending = self._added_around()
            ids += ending
        return ids

    def _plain(self, text: str) -> list[int]:
        return self._inner.encode(text, add_special_tokens=False, verbose=False)

    def _added_around(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before a text, and after it."""
        plain, whole = self._plain("a"), self._inner.encode("a")
        at = whole.index(plain[0])
        return whole[:at], whole[at + len(plain) :]

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> str:
        try:
            obey_time_limit(self._inner.get_chat_template(tools=variables.get("tools")))
            return self._inner.apply_chat_template(
                list(messages), tokenize=False, **{"add_generation_prompt": True, **variables}
            )
        except Exception as error:  # A template can raise any exception.
            reason = f"the model's chat template refused the messages: {one_line(error):.500}"
            raise RequestError(reason, "messages") from error

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text that these tokens add to earlier text. An id past the vocabulary adds none."""
        known = [token for token in token_ids if token in self._known_ids]
        return self._decode(self._anchor + known)[self._anchor_length :]

    def decode_whole(self, token_ids: Sequence[int]) -> str:
        """Decode tokens that start a text, special tokens included."""
        known = [token for token in token_ids if token in self._known_ids]
        parts, start, length = list[str](), 0, 0
        while start < len(known):  # In parts, since the tokenizer holds the GIL as it decodes.
            checkpoint()
            decode: Callable[[list[int]], str] = self.decode if start else self._decode
            for end in range(start + _DECODED_AT_ONCE, start + _DECODED_AT_ONCE + 8):
                if not (part := decode(known[start:end])).endswith(REPLACEMENT):
                    break
            parts.append(part)
            start, length = end, length + len(part)
            if length > _MOST_DECODED:
                raise RequestError(f"the tokens make more than {_MOST_DECODED} characters")
        return "".join(parts)

    def offsets(self, text: str, token_ids: Sequence[int]) -> list[int]:
        """Where in `text` each of its tokens begins, in characters."""
        whole, at, passed, offsets = text.encode(), 0, 0, []
        for token in token_ids:
            offsets.append(passed)
            raw = self.token_bytes(token)
            if not whole.startswith(raw, at):  # The tokenizer added this token or its space.
                raw = b"" if token in self.special_ids else raw.removeprefix(b" ")
            passed += characters(whole[at : at + len(raw)])
            at += len(raw)
        return offsets

    def token_text(self, token_id: int) -> str:
        """One token as logprobs show it. Partial characters appear as bytes, to stay distinct."""
        raw = self.token_bytes(token_id)
        try:
            return raw.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _decode(self, token_ids: list[int]) -> str:
        return self._inner.decode(token_ids, clean_up_tokenization_spaces=False)

    def _token_bytes(self, token_id: int) -> bytes:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        if REPLACEMENT in (text := self.decode([token_id])):
            name = self._inner.convert_ids_to_tokens(token_id)
            if match := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(match[1])
            byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
            if set(name) <= byte_of.keys():
                return bytes(byte_of[letter] for letter in name)
        return text.encode()
