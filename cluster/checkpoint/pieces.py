"""A model's tensors, grouped by file and layer. A giant has 100,000 tensors, and few pieces."""

import re
from collections.abc import Callable, Iterator

import msgspec

from cluster.checkpoint.copies import Header, Span
from cluster.checkpoint.gguf.names import GGUF_INDEX, MMPROJ_FOLDER
from cluster.checkpoint.identity import MODEL_FILE, read_object
from cluster.checkpoint.meta import rank_name, read_topology
from cluster.checkpoint.pinning import identity_of
from cluster.checkpoint.source import ModelSource

BEFORE_THE_LAYERS, AFTER_THE_LAYERS = -1, 1 << 30
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.(\d+)\.")


def pieces_of(
    source: ModelSource, header_of: Callable[[str], Header | None]
) -> dict[tuple[str, int], list[Span]]:
    """The spans are those that a stage would copy. A file with no header is left out."""
    first_layers = dict[Span, int]()
    for span, layer in _spans(source, header_of):
        first_layers[span] = min(layer, first_layers.get(span, layer))
    pieces = dict[tuple[str, int], list[Span]]()
    for span, layer in sorted(first_layers.items()):
        pieces.setdefault((span.filename, layer), []).append(span)
    return pieces


def span_of_rank(source: ModelSource, rank: int) -> Span:
    """Shards are copied as whole files."""
    content = identity_of(source).weights[name := f"{rank_name(rank)}/{MODEL_FILE}"]
    assert content
    return Span(name, 0, content.size)


def _spans(
    source: ModelSource, header_of: Callable[[str], Header | None]
) -> Iterator[tuple[Span, int]]:
    folder = source.folder()
    if source.gguf:
        from cluster.checkpoint.gguf.container import TensorRecord  # It imports `gguf`.

        for index in folder.glob(f"**/{GGUF_INDEX}"):
            for name, parameter in read_object(index)["parameters"].items():
                layer = BEFORE_THE_LAYERS if index.parent.name == MMPROJ_FOLDER else _layer_of(name)
                for one in msgspec.convert(parameter[-1], list[TensorRecord]):  # Its `tensors`.
                    yield Span(one.file, one.offset, one.form.nbytes), layer
                    if one.gains:
                        filename, offset, floats = one.gains
                        yield Span(filename, offset, 4 * floats), layer
    elif shards := read_topology(folder):
        for layers in shards.ranges:
            for rank in shards.ranks_of(layers.stage):
                yield span_of_rank(source, rank), layers.start
    else:
        for filename in source.weight_names():
            for name, (form, offset) in (header_of(filename) or {}).items():
                yield Span(filename, offset, form.nbytes), _layer_of(name)


def _layer_of(name: str) -> int:
    """A guess. If it is wrong, a copy only lies on another node than the one that will need it."""
    if re.search("vision|visual|projector", name):
        return BEFORE_THE_LAYERS
    if (found := _LAYER.search(name)) and not name.startswith("mtp"):
        return int(found[1])
    return BEFORE_THE_LAYERS if re.search("embed|wte|wpe", name) else AFTER_THE_LAYERS
