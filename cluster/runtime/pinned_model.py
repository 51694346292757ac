"""A pinned model as bytes, from which any member of a cluster can serve it, even months later.

Only where the model is and what its files hold must last. The rest is a cache that travels with it.
"""

import contextlib
import zlib
from typing import Literal

import msgspec

from cluster.checkpoint.gguf.candidates import Candidate
from cluster.checkpoint.identity import Identity
from cluster.checkpoint.source import ModelSource, gguf_reader
from cluster.config import PipelineSettings
from cluster.disk import digests
from cluster.disk.memo import Content
from cluster.errors import ModelError, one_line
from cluster.runtime.file_peers import Manner
from cluster.runtime.model_info import ModelInfo, describe_model
from cluster.runtime.peer_files import PeerFiles
from cluster.runtime.transport.peer import decoder, encoder

_FORMAT = 1


class _Source(msgspec.Struct):
    """A stored format, and so apart from `ModelSource`. A new field needs a default."""

    name: str
    commit: str | None
    relative_name: str | None
    gguf: tuple[str, ...]
    ignores_index: bool
    found_as: str
    candidates: list[tuple[str, Literal["given", "published", "likely", "none"]]]
    mmproj: str | None
    small: dict[str, Content]
    weights: dict[str, Content | None]


class _Packed(msgspec.Struct):
    format: int
    model: _Source
    draft: _Source | None
    chat_template: str | None
    gguf_reader: str  # It made a GGUF file's small files.
    code: str  # Only this can read `info`.
    info: bytes


class _Format(msgspec.Struct):
    format: int


def pack(model: ModelInfo) -> bytes:
    sources = _stored(model.source), _stored(model.draft.source) if model.draft else None
    packed = _Packed(
        _FORMAT, *sources, model.chat_template, gguf_reader(), _code(), encoder.encode(model)
    )
    return zlib.compress(encoder.encode(packed))


def unpack(data: bytes, settings: PipelineSettings) -> ModelInfo:
    """`settings` are those that the model was inspected with.

    After an upgrade it traces the model again, and may ask Ray's other nodes for the small files.
    """
    try:
        encoded = zlib.decompress(data)
        if decoder(_Format).decode(encoded).format > _FORMAT:
            raise ModelError("the model was listed by a newer Stagecoach: serve it again")
        packed: _Packed = decoder(_Packed).decode(encoded)
    except (zlib.error, msgspec.DecodeError) as error:
        raise ModelError(f"the model's listing is damaged: {one_line(error)}") from error
    if packed.code == _code():
        return decoder(ModelInfo).decode(packed.info)

    def at_hand(stored: _Source) -> ModelSource:
        if stored.gguf and packed.gguf_reader != gguf_reader():
            with _files_of(stored, settings) as files:
                stored.small = files.described_again() or stored.small
        with _files_of(stored, settings) as files:
            files.ensure_folder()
            return files.source

    draft = at_hand(packed.draft) if packed.draft else None
    return describe_model(at_hand(packed.model), draft, packed.chat_template, settings)


def _files_of(
    stored: _Source, settings: PipelineSettings
) -> contextlib.AbstractContextManager[PeerFiles]:
    manner = Manner(settings.cluster.stage_timeout, settings.cluster.link)
    return contextlib.closing(PeerFiles(_restored(stored), lambda *_: None, manner))


def _code() -> str:
    """Members may have other builds of torch, which a saved trace notices by itself."""
    return digests.of_values(digests.of_code("**/*.py", "**/*.txt"), gguf_reader())


def _stored(source: ModelSource) -> _Source:
    assert source.identity
    return _Source(
        source.name, source.commit, source.relative_name, source.gguf, source.ignores_index,
        source.found_as, list(source.candidates), source.identity.mmproj,
        dict(source.identity.small), source.identity.weights,
    )  # fmt: skip


def _restored(stored: _Source) -> ModelSource:
    identity = Identity(stored.small, stored.weights, stored.commit, stored.gguf, stored.mmproj)
    return ModelSource(
        stored.name, stored.commit, stored.relative_name, stored.gguf, stored.ignores_index,
        stored.found_as, identity, tuple(Candidate(*one) for one in stored.candidates),
    )  # fmt: skip
