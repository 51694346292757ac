"""Load a model's tokenizer and find its chat templates."""

from pathlib import Path
from typing import Any

from cluster.checkpoint.identity import read_object


def load_tokenizer(folder: Path, chat_template: str | None) -> Any:
    """`chat_template` replaces the model's own."""
    from cluster.checkpoint.tokenizer import open_tokenizer  # It imports Transformers.

    loaded = open_tokenizer(folder)
    loaded.chat_template = chat_template or _templates(folder, loaded.chat_template)
    return loaded


def _templates(folder: Path, found: str | dict[str, str] | None) -> str | dict[str, str] | None:
    """Transformers skips chat_template.json, and lets named templates hide the default one."""
    if found and (isinstance(found, str) or "default" in found):
        return found
    for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):
        default = read_object(path).get("chat_template") if path.is_file() else None
        if default and isinstance(default, str):
            return found | {"default": default} if isinstance(found, dict) else default
    return found
