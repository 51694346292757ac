"""Where a model's files are: a folder, GGUF files, or one commit of a Hub repository."""

import contextlib
import json
import os
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import constants
from huggingface_hub import errors as hub_errors

from cluster.checkpoint import hub, own_folders, refusals
from cluster.checkpoint.gguf import names as gguf_names
from cluster.checkpoint.gguf.candidates import Candidate, Place
from cluster.checkpoint.identity import (
    ADAPTER_CONFIG,
    INDEX_FILE,
    MODEL_FILE,
    Identity,
    contents,
    matching,
    read_object,
    small_files_in,
)
from cluster.checkpoint.retries import Say, log_wait
from cluster.checkpoint.tensor_file import read_header
from cluster.disk import digests, memo
from cluster.disk.digests import OnProgress
from cluster.disk.memo import Content, Version
from cluster.errors import ModelError, one_line, os_errors_as

if TYPE_CHECKING:
    from cluster.checkpoint.gguf.header import Part
    from cluster.config.parts import ModelSettings

_WEIGHT_FILES = "*.safetensors", "rank_*/*.safetensors"


@dataclass(frozen=True)
class ModelSource:
    """Says where to look on any node. `commit` is None for a folder.

    With an `identity`, which `pinning.pinned` gives it, files that hold anything else are not used.
    """

    name: str
    commit: str | None
    # A job's working directory is unpacked at another path on each node.
    relative_name: str | None = None
    gguf: tuple[str, ...] = ()  # The files in that folder or repository, if the model is GGUF.
    ignores_index: bool = False  # It has one, left over from weights that were saved earlier.
    found_as: str = field(default="", compare=False)  # Its `version` when it was found.
    identity: Identity | None = field(default=None, compare=False, repr=False)
    candidates: tuple[Candidate, ...] = ()  # Their metadata decides which is its `mmproj`.

    @classmethod
    def of(cls, settings: "ModelSettings") -> "ModelSource":
        return cls.find(settings.model, settings.revision, settings.mmproj, settings.max_images > 0)

    @classmethod
    def find(
        cls, model: str, revision: str | None = None, mmproj: str | None = None, images: bool = True
    ) -> "ModelSource":
        """`revision` is a branch, a tag or a commit of a Hub repository. No weights are read."""
        names = list[str]()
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
            names = source._listed()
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
            source = cls(model, hub.small_files(model, revision).name)
        if not source.gguf:
            source._check_folder(model)
            source = replace(source, ignores_index=source._has_left_over_index())
            if mmproj:
                raise ModelError(f"{model} is no GGUF file, so it takes no --mmproj")
        elif images:
            place = Place(source.name, source.commit, source.root, names)
            found = (place.given(mmproj),) if mmproj else place.beside(source.gguf[0])
            source = replace(source, candidates=found)
        return replace(source, found_as=source.version())

    @property
    def root(self) -> Path:
        """The folder in which this node would have the model's own files."""
        if self.commit:
            return hub.cached_folder(self.name, self.commit)
        mark = self.gguf[0] if self.gguf else "config.json"
        places = [Path(place) for place in (self.name, self.relative_name) if place]
        return next((place for place in places if (place / mark).is_file()), places[0])

    @property
    def kept_folder(self) -> Path:
        """Where this node keeps the small files as they were when the model was pinned."""
        assert self.identity
        return own_folders.path_for(self.identity.small)

    def version(self) -> str:
        """It changes when this node's files do. It means nothing on another node."""
        files = {} if self.gguf else small_files_in(self.root)
        files |= self.weight_files() if self.gguf or not self.commit else {}
        return digests.of_values({name: memo.key_of(files[name]) for name in sorted(files)})

    def folder(self) -> Path:
        """A local folder with the config, the tokenizer and the index of the weights."""
        if folder := self.local_folder():
            return folder
        if self.gguf and (self.commit or all(map(self.local, self._gguf_files))):
            own_folders.make(folder := self._described, self._describe_gguf)
        elif self.commit:
            folder = hub.small_files(self.name, self.commit)
        elif self.gguf or not (self.weight_files() or self.local("config.json")):
            raise self._absent()
        else:  # A training checkpoint has no config.
            folder = self.root
        if changed := self.changed_in(folder):
            raise ModelError(
                f"{changed[0]} of {Path(self.name, *self.gguf[:1])} on this node is not as it was "
                "when the model was started"
            )
        return folder

    def local_folder(self) -> Path | None:
        """The same, if it is on this node already."""
        own = self._described if self.gguf else self.root
        if self.identity:
            return next((f for f in (own, self.kept_folder) if not self.changed_in(f)), None)
        if self.gguf:
            return own if own_folders.is_whole(own) else None
        with contextlib.suppress(ModelError):
            if self.commit:  # A download that was cut short leaves a folder too.
                own = hub.small_files(self.name, self.commit, only_cached=True)
            if (own / "config.json").is_file():
                return own
        return None

    def described_again(self) -> dict[str, Content]:
        """The small files that this code makes of a GGUF model. They may not be the pinned ones."""
        if not (self.commit or all(map(self.local, self._gguf_files))):
            raise self._absent()
        if not own_folders.is_whole(self._described):
            own_folders.make(self._described, self._describe_gguf)
        return contents(own_folders.files_in(self._described))

    def changed_in(self, folder: Path) -> list[str]:
        """The small files that are not as they were pinned: altered, missing or new."""
        if not self.identity:
            return []
        try:
            found = contents(self.small_files(folder))
        except (ModelError, OSError):
            found = {}
        return sorted({name for name, _ in found.items() ^ self.identity.small.items()})

    def local(self, filename: str) -> Path | None:
        """One file, if it is on this node. It may hold anything: see `pinning.checked`."""
        return path if (path := self.root / filename).is_file() else None

    def small_files(self, folder: Path | None = None) -> dict[str, Path]:
        """All that a node needs but the weights, by name. Empty unless this node has them."""
        if not (folder := folder or self.local_folder()):
            return {}
        return own_folders.files_in(folder) if self.gguf else small_files_in(folder)

    def weight_files(self) -> dict[str, Path]:
        """Those that are on this node, by name."""
        if self.gguf:
            return {name: path for name in self._gguf_files if (path := self.local(name))}
        return matching(self.root, _WEIGHT_FILES)

    def index(self) -> dict[str, str] | None:
        """The file of each tensor, if there is a safetensors index."""
        if self.ignores_index or not (path := self.folder() / INDEX_FILE).is_file():
            return None
        try:
            return {k: os.fspath(v) for k, v in json.loads(path.read_bytes())["weight_map"].items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"{path} is malformed: {one_line(error)}") from error

    def weight_names(self) -> list[str]:
        """The files that the model reads, wherever they are. Not for shards."""
        if self.gguf:
            return [*self.gguf, *filter(None, [self.mmproj()])]
        return sorted(set((self.index() or {}).values()) or [MODEL_FILE])

    def mmproj(self) -> str | None:
        """The file with a GGUF model's vision encoder."""
        if self.identity:
            return self.identity.mmproj
        note = read_object(self.folder() / gguf_names.MMPROJ_NOTE) if self.candidates else {}
        return note.get("file")

    def fetch(
        self, filename: str, on_progress: OnProgress = lambda *_: None, say: Say = log_wait
    ) -> Path | None:
        """One file, downloaded if need be. None if the model has no such file."""
        if not self.commit:
            return self.local(filename)
        from cluster.checkpoint.download import download  # A folder needs none of its libraries.

        try:
            return download(self.name, self.commit, filename, on_progress, say)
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
            raise self.no_weights() if self.local("config.json") else self._absent()
        if constants.HF_HUB_OFFLINE:  # It raises, and names the file.
            self.fetch(self.weight_names()[0])
        try:
            wanted = list(self.gguf or _WEIGHT_FILES[:1])
            files = hub.snapshot(self.name, self.commit, allow_patterns=wanted, dry_run=True)
        except Exception as error:
            why = hub.reason(error)
            raise ModelError(f"cannot get the weights of {self.name}: {why}") from error
        if not files:
            raise self.no_weights()

    def no_weights(self) -> ModelError:
        return refusals.no_weights(self.name, self._listed(), bool(self.commit))

    def _check_folder(self, model: str) -> None:
        with os_errors_as(ModelError, f"cannot read {self.root}"):
            # A repository may have no small files.
            names = os.listdir(self.root) if self.root.exists() else []
        if ADAPTER_CONFIG in names or not self.commit:
            refusals.check_no_adapter(model, self.root, {*names, *self._listed()})
        if not self.local("config.json"):
            advice = refusals.gguf_advice(self.name, self._listed(), bool(self.commit))
            if self.commit and constants.HF_HUB_OFFLINE and not advice:
                raise ModelError(f"cannot get config.json of {model}: {hub.NOT_CACHED}")
            advice = advice or "it is not a Transformers model"
            raise ModelError(f"{model} has no config.json, so {advice}")
        refusals.check_weights_are_usual(model, self.root)
        if not self.commit and refusals.lacks_index(names):
            raise self.no_weights()

    def _has_left_over_index(self) -> bool:
        """Transformers reads a single file before an index, unless it is only a stray one."""
        if self.commit or not (single := self.local(MODEL_FILE)) or not (index := self.index()):
            return False
        if MODEL_FILE in index.values():
            return False
        if not any(map(self.local, set(index.values()))):
            return True
        return 2 * len(index.keys() & read_header(Version(single)).keys()) > len(index)

    def _absent(self) -> ModelError:
        return ModelError(f"there is no model in {Path(self.name, *self.gguf[:1])} on this node")

    def _listed(self) -> list[str]:
        """Empty if the files cannot be listed."""
        with contextlib.suppress(ModelError, OSError):
            return hub.listing(self.name, self.commit)[1] if self.commit else os.listdir(self.root)
        return []

    @property
    def _gguf_files(self) -> tuple[str, ...]:
        return *self.gguf, *(one.name for one in self.candidates)

    @property
    def _described(self) -> Path:
        files = self.commit, self.gguf, self.candidates, self.found_as
        return own_folders.path_for(*files, gguf_reader())

    def _describe_gguf(self, folder: Path) -> None:
        from cluster.checkpoint.gguf.folder import write_folder
        from cluster.checkpoint.gguf.parts import open_parts

        paths, before = {name: self.local(name) for name in self._gguf_files}, self.found_as
        if self.identity:  # The files may be another node's equals, or have been put back.
            before = self.version()
            for name, path in paths.items():
                if path and (expected := self.identity.weights.get(name)):
                    memo.verified(path, expected)

        def opened(*names: str) -> dict[str, "Part"]:
            own = {name: paths[name] for name in names}
            return open_parts(own, self.name, self.commit, folder.parent, names == self.gguf)

        candidates = ((one, opened(one.name)) for one in self.candidates)
        write_folder(opened(*self.gguf), folder, candidates)
        if not self.commit and self.version() != before:
            raise ModelError(f"{paths[self.gguf[0]]} was changed while it was being read")


def gguf_reader() -> str:
    """It changes with the code that makes a GGUF file's small files."""
    code = digests.of_code("checkpoint/gguf/**/*.py")
    return digests.of_values(metadata.version("transformers"), code)


def _begins_as_gguf(path: Path) -> bool:
    """Ollama's files have no ending."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False
