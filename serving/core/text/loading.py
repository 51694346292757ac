"""Load a model's tokenizer and find its chat templates."""

import json
from pathlib import Path
from typing import Any

from cluster.checkpoint.gguf.names import GGUF_INDEX
from cluster.errors import ModelError, one_line

# What Transformers needs in order to read each kind of file, when there is no tokenizer.json.
_PACKAGES = {
    "tekken.json": "mistral-common",
    "tiktoken.model": "tiktoken",
    "*.tiktoken": "tiktoken",
    "*.model": "sentencepiece tiktoken",
}


def load_tokenizer(folder: Path, chat_template: str | None) -> Any:
    """`chat_template` replaces the model's own."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # A model type's own class would split the text otherwise than the GGUF file says.
    kind = PreTrainedTokenizerFast if (folder / GGUF_INDEX).is_file() else AutoTokenizer

    try:
        # The flag touches only the Mistral tokenizers that were published with the wrong regex.
        loaded = kind.from_pretrained(folder, trust_remote_code=False, fix_mistral_regex=True)
    except Exception as error:
        problem = f"cannot load a tokenizer from {folder}: {one_line(error)}"
        raise ModelError(_advice(folder) or problem) from error
    # Given no files that it can read, Transformers makes an empty tokenizer and says nothing.
    if len(loaded) <= len(loaded.added_tokens_decoder):
        raise ModelError(_advice(folder) or f"{folder} has no tokenizer files")
    loaded.chat_template = chat_template or _templates(folder, loaded.chat_template)
    return loaded


def _advice(folder: Path) -> str | None:
    for pattern, packages in () if (folder / "tokenizer.json").is_file() else _PACKAGES.items():
        for path in folder.glob(pattern):
            return (
                f"cannot load a tokenizer from {path}: run `pip install {packages}`, "
                "or put a tokenizer.json beside it"
            )
    return None


def _templates(folder: Path, found: str | dict[str, str] | None) -> str | dict[str, str] | None:
    """Transformers skips chat_template.json, and lets named templates hide the default one."""
    if found and (isinstance(found, str) or "default" in found):
        return found
    for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):
        try:
            default = json.loads(path.read_bytes()).get("chat_template") if path.is_file() else None
        except (ValueError, AttributeError) as error:
            raise ModelError(f"{path} is not a JSON object: {error}") from error
        if default and isinstance(default, str):
            return found | {"default": default} if isinstance(found, dict) else default
    return found
