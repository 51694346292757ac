"""Find out what a model's files hold, and later whether a node's files still hold that."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from cluster.checkpoint import hub
from cluster.checkpoint.identity import (
    META_FILE,
    Identity,
    config_among,
    contents,
    small_files_in,
)
from cluster.checkpoint.source import ModelSource
from cluster.disk import memo
from cluster.disk.digests import OnProgress
from cluster.disk.memo import Content, Version
from cluster.errors import ModelError

# Called with what is being done, the bytes done and the total bytes.
Report = Callable[[str, int, int], None]


def pinned(source: ModelSource, report: Report = lambda *_: None) -> ModelSource:
    """The source with its identity. It reads any weights on this node that it has not met."""
    if source.identity:
        return source
    folder = source.folder()
    small, weights = contents(source.small_files(folder)), _recorded_in_shards(folder)
    if weights is None:
        names = source.weight_names()
        if source.commit:
            names = [n for n in names if source.local(n) and not _published(source, n)]
        weights = dict.fromkeys(names) | local_contents(source, names, report)
    may_grow = source.commit and source.gguf  # Another process may be downloading its parts.
    if source.found_as and not may_grow and source.version() != source.found_as:
        raise ModelError(f"the files of {source.name} changed while they were being read")
    identity = Identity(small, weights, source.commit, source.gguf, source.mmproj())
    return replace(source, identity=identity)


def identity_of(source: ModelSource) -> Identity:
    identity = pinned(source).identity
    assert identity
    return identity


def local_contents(
    source: ModelSource, names: Iterable[str], report: Report = lambda *_: None
) -> dict[str, Content]:
    """Of those weight files that this node has."""
    paths = {name: path for name in names if (path := source.local(name))}
    found, done, total = {}, 0, sum(path.stat().st_size for path in paths.values())

    def on_progress(more: int, _: int) -> None:
        if total >= memo.LEAST_BYTES:
            report("hashing the weights (only the first time)", done + more, total)

    for name, path in paths.items():
        found[name], _ = memo.content_of(path, "xxh3", on_progress)
        done += found[name].size
    return found


def checked(source: ModelSource, filename: str, path: Path, on_progress: OnProgress) -> Version:
    """Raises unless `path` holds that weight file of the model."""
    if not source.identity:
        return Version(path)
    if not (expected := source.identity.weights.get(filename)):
        if not source.commit:
            raise ModelError(f"{path} was on no node when the model was started")
        if not (sha256 := _published(source, filename)):
            return Version(path)
        expected = Content(path.stat().st_size, sha256, "sha256")
        return memo.verified(path, expected, on_progress)
    try:
        return memo.verified(path, expected, on_progress)
    except ModelError as error:
        raise ModelError(f"{error}, so it is not of the model that was started") from error


def has_same_config(source: ModelSource) -> bool:
    """False if this node's own folder shows that its weights are another model's."""
    assert source.identity
    with contextlib.suppress(ModelError, OSError):
        own = config_among(contents(small_files_in(source.root)))
        return all(source.identity.small.get(name, found) == found for name, found in own.items())
    return False


def has_same_shards(source: ModelSource) -> bool:
    """Whether this node's own meta file is the model's, and so records the same ranks."""
    with contextlib.suppress(ModelError):
        own = contents({META_FILE: source.root / META_FILE})
        return not source.identity or own.items() <= source.identity.small.items()
    return False


def complete(identity: Identity, offers: Mapping[str, Mapping[str, Content]]) -> None:
    """Fill in the files that the command's node lacks. `offers` are other nodes', by address."""
    known = {name: content for name, content in identity.weights.items() if content}
    giver = dict[str, str]()
    for address, offer in offers.items():
        if any(known.get(name, content) != content for name, content in offer.items()):
            continue  # It has another model.
        for name in offer.keys() - known.keys():
            if giver.setdefault(name, address) == address:
                identity.weights[name] = offer[name]
            elif identity.weights[name] != offer[name]:
                raise ModelError(
                    f"nodes {giver[name]} and {address} have different files as {name}: put the "
                    "right one on the machine that runs the command"
                )
    for name in identity.missing:  # So that no later survey changes the identity.
        del identity.weights[name]


def _recorded_in_shards(folder: Path) -> dict[str, Content | None] | None:
    """Their meta file has every rank's checksum, so no node needs them all."""
    if not os.path.lexists(folder / META_FILE):
        return None
    from cluster.checkpoint import meta, shards

    found = meta.read_meta(folder)
    return dict(shards.rank_files(found)) if isinstance(found, meta.PipelineMeta) else None


def _published(source: ModelSource, filename: str) -> str | None:
    return hub.published_sha256(source.name, str(source.commit), filename)
