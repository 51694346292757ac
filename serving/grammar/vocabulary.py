"""A model's tokens as llguidance sees them."""

import copy
from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper


def vocabulary(backend: Any, size: int, eos_id: int) -> LLTokenizer:
    """`backend` is a tokenizer of the `tokenizers` library, and `size` the model's vocabulary."""
    backend = copy.deepcopy(backend)
    backend.no_padding()
    backend.no_truncation()
    size = max(size, max(backend.get_vocab().values()) + 1)
    stock = LLTokenizer(backend.to_str(), n_vocab=size, eos_token=eos_id)
    return LLTokenizer(TokenizerWrapper(_Speller(backend, stock)))


class _Speller:
    """Spells out text that reads like a control token.

    Where a grammar forces such text, llguidance would otherwise offer that token and refuse it.
    """

    bos_token_id = None

    def __init__(self, backend: Any, stock: LLTokenizer) -> None:
        ids = range(stock.vocab_size)
        self.eos_token_id, self._backend = stock.eos_token, backend
        self.tokens = [stock.decode_bytes([token]) for token in ids]
        self.special_token_ids = [token for token in ids if stock.is_special_token(token)]
        added = backend.get_added_tokens_decoder().items()
        backend.add_special_tokens([t.content for i, t in added if stock.is_special_token(i)])
        backend.encode_special_tokens = True

    def __call__(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids
