"""Where a model's files are: a folder, GGUF files, or one commit of a Hub repository."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import cache
from importlib import metadata
from pathlib import Path

from huggingface_hub import errors as hub_errors

from cluster.checkpoint import hub
from cluster.checkpoint.gguf import names as gguf_names
from cluster.errors import ModelError

# Called with the bytes done and the total bytes.
OnProgress = Callable[[int, int], None]

MODEL_FILE, META_FILE = "model.safetensors", "sharding_meta.json"
INDEX_FILE, _SHARD = "model.safetensors.index.json", "model*-of-*.safetensors"
WEIGHT_FILES = "*.safetensors", "rank_*/*.safetensors"
_PICKLES = "pytorch_model*.bin", "*.pt", "*.pth"
# Not every JSON or text file, since a model's folder may hold its owner's own.
_SMALL_FILES = (
    "config.json", "generation_config.json", "*processor_config.json", "*quant*_config.json",
    INDEX_FILE, META_FILE, gguf_names.GGUF_INDEX, "tokenizer*.json", "special_tokens_map.json",
    "added_tokens.json", "*vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.model",
    "*.tiktoken", "chat_template.*", "additional_chat_templates/*.jinja",
)  # fmt: skip
_LARGEST_SMALL_FILE = 256 << 20


@dataclass(frozen=True)
class ModelSource:
    """Identifies the same files on every node. `commit` is None for a folder."""

    name: str
    commit: str | None
    # A job's working directory is unpacked at another path on each node.
    relative_name: str | None = None
    gguf: tuple[str, ...] = ()  # The files in that folder or repository, if the model is GGUF.
    stamp: str = field(default="", compare=False)  # It changes with a folder's files.

    @classmethod
    def find(cls, model: str, revision: str | None = None) -> "ModelSource":
        """`revision` is a branch, a tag or a commit of a Hub repository."""
        path, (repository, _, quantization) = Path(model).expanduser(), model.partition(":")
        if path.exists() and revision:
            kind = "folder" if path.is_dir() else "file"
            raise ModelError(f"{model} is a {kind}, so it has no revision {revision!r}")
        if path.is_dir():
            source = cls(str(path.absolute()), None, os.path.relpath(path))
        elif path.is_file() and (gguf_names.is_gguf(model) or _begins_as_gguf(path)):
            parts = gguf_names.parts_of(path.name)
            source = cls(str(path.parent.absolute()), None, os.path.relpath(path.parent), parts)
            if missing := [name for name in parts if not source.local(name)]:
                raise ModelError(
                    f"{model} is one of {len(parts)} parts, and {missing[0]} is missing"
                )
        elif path.exists():
            raise ModelError(
                f"{model} is a file: give the model's folder, a .gguf file, or a .yaml config"
            )
        elif gguf_names.is_gguf(model) and not quantization:
            raise ModelError(f"there is no file {model} (one on the Hub is OWNER/REPO:Q4_K_M)")
        elif model.startswith((".", "~", os.sep)):
            raise ModelError(f"there is no folder {model}")
        elif quantization:
            commit, names = hub.listing(repository, revision)
            source = cls(
                repository, commit, gguf=gguf_names.chosen(repository, names, quantization)
            )
        else:
            source = cls(model, (path := hub.small_files(model, revision)).name)
        if not source.gguf and not (path / "config.json").is_file():
            advice = source._gguf_advice(source._listed()) or "it is not a Transformers model"
            raise ModelError(f"{model} has no config.json, so {advice}")
        if not (source.commit or source.gguf) and _lacks_index(os.listdir(path)):
            raise source.no_weights()
        return source if source.commit else replace(source, stamp=source._stamp())

    @property
    def copies(self) -> Path:
        """Where this node keeps what it has copied from others."""
        return _cache("copies", self.name, self.commit, self.gguf, self.stamp)

    def folder(self) -> Path:
        """A local folder with the config, the tokenizer and the index of the weights."""
        if folder := self.local_folder():
            return folder
        if self.gguf and (self.commit or all(map(self.local, self.gguf))):
            return self._describe_gguf()
        if self.commit:
            return hub.small_files(self.name, self.commit)
        if not self.gguf and self.weight_files():  # A training checkpoint has no config.
            return self._root()
        raise self._absent()

    def local_folder(self) -> Path | None:
        """The same, if it is on this node already."""
        own = self._described() if self.gguf else self._root()
        with contextlib.suppress(ModelError):
            if self.commit and not self.gguf:  # A download that was cut short leaves a folder too.
                own = hub.small_files(self.name, self.commit, only_cached=True)
            if (own / "config.json").is_file():
                return own
        return copied if (copied := self.copies / "small").is_dir() else None

    def local(self, filename: str) -> Path | None:
        """One file, if it is on this node."""
        return path if (path := self._root() / filename).is_file() else None

    def small_files(self) -> dict[str, Path]:
        """All that a node needs but the weights, by name. Empty unless this node has them."""
        if not (folder := self.local_folder()):
            return {}
        found = _matching(folder, _SMALL_FILES)
        return {name: p for name, p in found.items() if p.stat().st_size <= _LARGEST_SMALL_FILE}

    def weight_files(self) -> dict[str, Path]:
        """Those that are on this node, by name."""
        if self.gguf:
            return {name: path for name in self.gguf if (path := self.local(name))}
        return _matching(self._root(), WEIGHT_FILES)

    def fetch(self, filename: str, on_progress: OnProgress | None = None) -> Path | None:
        """One file, downloaded if need be. None if the model has no such file."""
        if not self.commit:
            return self.local(filename)
        from cluster.checkpoint.download import download  # A folder needs none of its libraries.

        try:
            return download(self.name, self.commit, filename, on_progress or (lambda *_: None))
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:
            raise ModelError(
                f"cannot get {filename} of {self.name}: {hub.reason(error)}"
            ) from error

    def check_access(self) -> None:
        """Raises unless this node could get the weights by itself. It downloads none of them."""
        if self.weight_files():
            return
        if not self.commit:
            if not (self._root() / "config.json").is_file():
                raise self._absent()
            raise self.no_weights()
        try:
            wanted = list(self.gguf or WEIGHT_FILES[:1])
            files = hub.snapshot(self.name, self.commit, allow_patterns=wanted, dry_run=True)
        except Exception as error:
            why = hub.reason(error)
            raise ModelError(f"cannot get the weights of {self.name}: {why}") from error
        if not files:
            raise self.no_weights()

    def no_weights(self) -> ModelError:
        """The error for a model that has no safetensors file, naming what it has instead."""
        if _lacks_index(names := self._listed()):
            return ModelError(f"{self.name} has its weights in several files, but no {INDEX_FILE}")
        if advice := self._gguf_advice(names):
            return ModelError(f"{self.name} has no safetensors weights, so {advice}")
        for name in sorted(names):
            if any(fnmatch(name, pattern) for pattern in _PICKLES):
                return ModelError(
                    f"{self.name} has no safetensors weights, only pickle files, which can run "
                    f"code and are never loaded ({name})"
                )
        where = "" if self.commit else " on this node"
        return ModelError(f"{self.name} has no safetensors weights{where} (no model.safetensors)")

    def _absent(self) -> ModelError:
        return ModelError(f"there is no model in {Path(self.name, *self.gguf[:1])} on this node")

    def _root(self) -> Path:
        if self.commit:
            return hub.cached_folder(self.name, self.commit)
        mark = self.gguf[0] if self.gguf else "config.json"
        places = [Path(place) for place in (self.name, self.relative_name) if place]
        return next((place for place in places if (place / mark).is_file()), places[0])

    def _listed(self) -> list[str]:
        """Only to make a message more exact."""
        with contextlib.suppress(ModelError, OSError):
            return (
                hub.listing(self.name, self.commit)[1] if self.commit else os.listdir(self._root())
            )
        return []

    def _gguf_advice(self, names: list[str]) -> str | None:
        if not (models := gguf_names.models_among(names)):
            return None
        ending = f":{gguf_names.quantization_of(models[0])}" if self.commit else f"/{models[0]}"
        return f"name one of its GGUF files, as in {self.name}{ending}"

    def _stamp(self) -> str:
        files = self.weight_files() | ({} if self.gguf else self.small_files())
        stats = {name: path.stat() for name, path in sorted(files.items())}
        return _digest([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()])

    def _described(self) -> Path:
        return _cache("gguf", self.name, self.gguf, self.commit or self._stamp(), _reader_version())

    def _describe_gguf(self) -> Path:
        from cluster.checkpoint.gguf.folder import write_folder
        from cluster.checkpoint.gguf.parts import open_parts

        target = self._described()
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
                paths = {name: self.local(name) for name in self.gguf}
                parts = open_parts(paths, self.name, self.commit, Path(scratch))
                write_folder(parts, written := Path(scratch, "folder"))
                with contextlib.suppress(OSError):  # Another process was first.
                    written.rename(target)
        except OSError as error:
            raise ModelError(f"cannot write in {target.parent}: {error.strerror}") from error
        return target


def _lacks_index(names: list[str]) -> bool:
    in_shards = any(fnmatch(name, _SHARD) for name in names)
    return in_shards and not {INDEX_FILE, "model.safetensors"} & set(names)


def _begins_as_gguf(path: Path) -> bool:
    """Ollama's files have no ending."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def _matching(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path for path in paths if os.path.isfile(path)}


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _cache(kind: str, *identity: object) -> Path:
    import platformdirs  # Here, so that a folder loads on a machine without it.

    return Path(platformdirs.user_cache_dir("stagecoach"), kind, _digest(identity))


@cache
def _reader_version() -> str:
    code = sorted(Path(gguf_names.__file__).parent.glob("*.py"))
    return _digest([metadata.version("transformers"), *map(Path.read_bytes, code)])
