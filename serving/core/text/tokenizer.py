"""A model's own tokenizer and chat template."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from cluster.errors import ContextLengthError, ModelError, RequestError, one_line

REPLACEMENT = "\ufffd"  # What half a character decodes to.
_PIECE_CHARACTERS = 32_768
_TOKENS_PER_CUT = 128  # More than cutting a text in two can add to its count.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def characters(raw: bytes) -> int:
    """Count the UTF-8 characters that begin in `raw`, by skipping continuation bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in raw)


class Tokenizer:
    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        """`chat_template` replaces the model's own."""
        from transformers import AutoTokenizer

        try:
            self._inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise ModelError(f"cannot load a tokenizer from {folder}: {one_line(error)}") from error
        # Given no files, Transformers makes an empty tokenizer and says nothing.
        if len(self._inner) <= len(self._inner.added_tokens_decoder):
            raise ModelError(f"{folder} has no tokenizer files")
        self._inner.chat_template = chat_template or self._inner.chat_template
        self.eos_id: int | None = self._inner.eos_token_id
        added = self._inner.added_tokens_decoder
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        self.added_ids: dict[str, int] = {token.content: index for index, token in added.items()}
        self._known_ids = frozenset(self._inner.get_vocab().values())
        # SentencePiece drops a leading space, so `decode` prepends this token and strips its text.
        self._anchor = self._inner.encode("a", add_special_tokens=False)[-1:]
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
        """With `context`, a text that is far too long for it is refused after little work."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError(
                "the text holds half of a surrogate pair, so is not Unicode"
            ) from None
        if context and len(text) > _PIECE_CHARACTERS:
            self._check_fits(text, context)
        return self._inner.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _check_fits(self, text: str, context: int) -> None:
        """A tokenizer takes over 200 bytes of memory for each character, so count in pieces."""
        least = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            least += len(self.encode(piece, add_special_tokens=False)) - _TOKENS_PER_CUT
            if least > context:
                raise ContextLengthError.of(context, f"at least {least} tokens", "prompt")

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> str:
        if not self._inner.chat_template:
            raise RequestError(
                "this model has no chat template: send it a plain prompt", "messages"
            )
        try:
            return self._inner.apply_chat_template(
                list(messages), tokenize=False, **{"add_generation_prompt": True, **variables}
            )
        except Exception as error:  # A template can raise any exception.
            reason = f"the model's chat template refused the messages: {one_line(error)}"
            raise RequestError(reason, "messages") from error

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text that these tokens add to earlier text. An id past the vocabulary adds none."""
        known = [token for token in token_ids if token in self._known_ids]
        return self._decode(self._anchor + known)[self._anchor_length :]

    def decode_whole(self, token_ids: Sequence[int]) -> str:
        """Decode tokens that start a text, special tokens included."""
        return self._decode([token for token in token_ids if token in self._known_ids])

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
