"""Open the tokenizer of a model's folder, or say which of its files cannot be read."""

from pathlib import Path

import msgspec
from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from cluster.checkpoint import kimi_tokenizer
from cluster.checkpoint.gguf.names import GGUF_INDEX
from cluster.errors import ModelError, one_line


class _Added(msgspec.Struct):
    content: str
    special: bool = False


class _Config(msgspec.Struct):
    """Of `tokenizer_config.json`, what says whose tokenizer it is."""

    tokenizer_class: str | None = None
    auto_map: dict[str, list[str | None] | str] | list[str | None] = {}
    added_tokens_decoder: dict[int, _Added] = {}

    @property
    def own_class(self) -> str | None:
        """The class that it names, unless Transformers has one of that name."""
        mapped = self.auto_map
        names = mapped.get("AutoTokenizer", []) if isinstance(mapped, dict) else mapped
        name = names if isinstance(names, str) else next(filter(None, names), self.tokenizer_class)
        if not name or tokenizer_class_from_name(name.rpartition(".")[2]):
            return None
        return name.rpartition("--")[2]  # A repository may come first.


def open_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    try:
        loaded = _opened(folder)
    except ModelError:
        raise
    except Exception as error:  # Each library raises its own kinds.
        path = _vocabulary_file(folder) or folder
        raise ModelError(f"cannot load a tokenizer from {path}: {one_line(error)}") from error
    # Given no files that it can read, Transformers makes an empty tokenizer and says nothing.
    if len(loaded) <= len(loaded.added_tokens_decoder):
        raise ModelError(f"{folder} has no tokenizer files")
    return loaded


def _opened(folder: Path) -> PreTrainedTokenizerBase:
    if (folder / GGUF_INDEX).is_file():
        from cluster.checkpoint.gguf.tokenizer import GgufTokenizer

        return GgufTokenizer.open(folder)
    if not (folder / "tokenizer.json").is_file():
        config, path = _config(folder), _vocabulary_file(folder)
        own = config.own_class
        if own in (*kimi_tokenizer.CLASSES, "TikTokenTokenizer"):
            added = config.added_tokens_decoder.items()
            named = {token: AddedToken(one.content, special=one.special) for token, one in added}
            return kimi_tokenizer.KimiTokenizer.open(folder, named)
        if path and path.name == "tekken.json":  # Mistral's library knows these, not the file.
            ends = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
            return PreTrainedTokenizerFast.from_pretrained(folder, vocab_file=str(path), **ends)
        # Transformers would go on with a class or a pattern of its own choosing.
        if own:
            raise _refusal(
                path or folder, f"it needs the model's own class {own:.100}, which is never run"
            )
        if path and path.suffix != ".json" and not _is_sentencepiece(path):
            raise _refusal(
                path, "it is no SentencePiece model, and nothing says how its text is cut"
            )
    # The flag touches only the Mistral tokenizers that were published with the wrong regex.
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, fix_mistral_regex=True)


def _config(folder: Path) -> _Config:
    if not (path := folder / "tokenizer_config.json").is_file():
        return _Config()
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=_Config)
    except ValueError as error:
        raise ModelError(f"cannot read {path}: {error}") from error


def _vocabulary_file(folder: Path) -> Path | None:
    named = "tokenizer.json", "tekken.json", "vocab.json"
    patterns = *named, "*.model", "*.tiktoken", "tokenizer.model.*"
    return next((path for pattern in patterns for path in sorted(folder.glob(pattern))), None)


def _is_sentencepiece(path: Path) -> bool:
    try:
        return bool(SentencePieceProcessor(model_file=str(path)))
    except (OSError, RuntimeError):
        return False


def _refusal(path: Path, reason: str) -> ModelError:
    return ModelError(
        f"cannot load a tokenizer from {path}: {reason}. Put a tokenizer.json beside it"
    )
