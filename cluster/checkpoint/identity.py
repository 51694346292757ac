"""A model is known by its content. Nodes, recoveries, caches and batch files all go by this."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from cluster.disk import digests
from cluster.disk.memo import Content, Version
from cluster.errors import ModelError

MODEL_FILE, META_FILE = "model.safetensors", "sharding_meta.json"
INDEX_FILE, ADAPTER_CONFIG = "model.safetensors.index.json", "adapter_config.json"
# These decide what the weights compute.
_CONFIG_FILES = (
    "config.json",
    "*processor_config.json",
    "*quant*_config.json",
    INDEX_FILE,
    META_FILE,
)
# Not every JSON or text file, since a model's folder may hold its owner's own.
_SMALL_FILES = (
    *_CONFIG_FILES, "generation_config.json", "tokenizer*.json", "special_tokens_map.json",
    "added_tokens.json", "*vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.model",
    "*.tiktoken", "chat_template.*", "additional_chat_templates/*.jinja",
)  # fmt: skip
_LARGEST_SMALL_FILE = 256 << 20


@dataclass(frozen=True)
class Identity:
    """What each of a model's files held when a command began. It holds no path and no time."""

    small: Mapping[str, Content]  # Of a GGUF file, those that were made from its metadata.
    # None for a file that the command's node lacks, until the survey finds it on another.
    # A Hub model's are left out if its commit vouches for them.
    weights: dict[str, Content | None]
    commit: str | None = None
    gguf: tuple[str, ...] = ()
    mmproj: str | None = None  # One of the weights.

    @property
    def missing(self) -> list[str]:
        return [name for name, content in self.weights.items() if not content]

    @property
    def weights_digest(self) -> str:
        own = self.own_weights_digest
        return digests.of_values(own, self.mmproj_digest) if self.mmproj else own

    @property
    def mmproj_digest(self) -> str:
        return digests.of_values(self.weights.get(str(self.mmproj)) or (self.commit, self.mmproj))

    @property
    def own_weights_digest(self) -> str:
        """It leaves out an mmproj file."""
        named = sorted((n, c and tuple(c)) for n, c in self.weights.items() if n != self.mmproj)
        if self.gguf and not self.commit:  # A file's name is its owner's choice.
            return digests.of_values([content for _, content in named])
        return digests.of_values(self.commit, self.gguf, named)

    @property
    def digest(self) -> str:
        """Of all that decides the numbers for given tokens: the weights and the config.

        The tokenizer, the templates and the defaults for sampling are not part of it.
        """
        config = {} if self.gguf else config_among(self.small)  # A GGUF file holds its own.
        return digests.of_values(self.weights_digest, sorted(config.items()))


def config_among(small: Mapping[str, Content]) -> dict[str, Content]:
    return {name: small[name] for name in small if any(fnmatch(name, p) for p in _CONFIG_FILES)}


def small_files_in(folder: Path) -> dict[str, Path]:
    """All of a model's files that a node needs, but for the weights."""
    found = matching(folder, _SMALL_FILES)
    return {name: p for name, p in found.items() if p.stat().st_size <= _LARGEST_SMALL_FILE}


def contents(files: Mapping[str, Path]) -> dict[str, Content]:
    """Of small files, which are read each time."""
    found = {}
    for name, path in sorted(files.items()):
        with Version(path).open() as file:
            found[name] = Content(os.fstat(file.fileno()).st_size, digests.of_file(file.fileno()))
    return found


def read_object(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"{path} is unreadable: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is malformed: {error}") from error
    if not isinstance(stored, dict):
        raise ModelError(f"{path} is malformed: it should hold a JSON object")
    return stored


def matching(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path for path in paths if os.path.isfile(path)}
