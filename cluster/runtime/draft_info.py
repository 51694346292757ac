"""Find a draft model, and refuse one that cannot serve, before any actor starts."""

from typing import NamedTuple

from cluster.checkpoint.source import ModelSource
from cluster.config import PipelineSettings
from cluster.engine.speculation.registry import DRAFTERS
from cluster.errors import ConfigError, ModelError
from cluster.plan.choosing.planner import context_length
from cluster.plan.costs import Costs
from cluster.plan.description import ModelDescription
from cluster.plan.devices import ANY_CPU, WORKER_BYTES
from cluster.plan.splits.split import LayerRange


class DraftInfo(NamedTuple):
    source: ModelSource
    description: ModelDescription
    quantize: str | None
    context: int  # Tokens of KV. It proposes nothing past that.

    @property
    def memory_bytes(self) -> int:
        everything = LayerRange(0, 0, len(self.description.layers))
        load = Costs(self.description, "auto").of_ranges(ANY_CPU, [everything])
        return WORKER_BYTES + load.weight_bytes + self.context * sum(load.token_bytes)


def inspect_draft(
    target: ModelSource,
    model: ModelDescription,
    settings: PipelineSettings,
    pinned: ModelSource | None,
) -> DraftInfo | None:
    """None if the settings name no draft model."""
    if settings.model.draft is None or settings.model.draft in DRAFTERS:
        return None
    from cluster.model.hf.families import read_family
    from cluster.model.hf.traced_model import TracedModel

    try:
        source = pinned or ModelSource.find(settings.model.draft, images=False)
        # Its time goes on reading weights, and a rounding error only costs a draft token.
        quantize = None if read_family(source.folder()).quantization else "int8"
        description = TracedModel(source.folder(), quantize).describe("auto")
        if not pinned:  # Otherwise its weights may be on any node.
            source.check_access()
    except ModelError as error:
        named = ", ".join(map(repr, DRAFTERS))
        raise ModelError(f"the draft is not {named} or a usable model: {error}") from error
    if description.has_state:
        raise ConfigError(f"{settings.model.draft} cannot be a draft, since it has recurrent state")
    ours, theirs = _vocabulary(target), _vocabulary(source)
    if odd := ours.items() ^ theirs.items():
        token, index = min(odd, key=lambda entry: entry[::-1])
        raise ConfigError(
            f"the draft {settings.model.draft} needs the tokenizer of {settings.model.model}, "
            f"but only one of them has {token!r} as token {index}"
        )
    limits = (
        context_length(model, settings),
        description.max_positions,
        settings.cache.kv_cache_tokens,
    )
    return DraftInfo(source, description, quantize, min(filter(None, limits)))


def _vocabulary(source: ModelSource) -> dict[str, int]:
    from cluster.checkpoint.tokenizer import open_tokenizer  # It imports Transformers.

    return open_tokenizer(source.folder()).get_vocab()
