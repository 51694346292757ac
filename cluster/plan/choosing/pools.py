"""Size the window pool and the state slots for a model and its settings."""

from cluster.cache_spec import PoolSpec
from cluster.config import PipelineSettings
from cluster.messages import BLOCK_TOKENS, blocks_for
from cluster.plan.description import ModelDescription

_EDGE_TOKENS = 3 * BLOCK_TOKENS  # A window begins and ends within a block, and is freed by blocks.
# For a prompt's tokens in flight: this share of one request's bytes, and at least so many tokens.
_IN_FLIGHT_SHARE, _IN_FLIGHT_TOKENS = 0.2, 256
_SEQS_PER_SPARE_SLOT, _LEAST_SPARE_SLOTS = 4, 4  # For snapshots and for draft tokens.


def pool_spec(
    model: ModelDescription, settings: PipelineSettings, request_tokens: int, max_seqs: int
) -> PoolSpec:
    """`request_tokens` is the length of the longest request."""
    has_snapshots = settings.cache.prefix_cache_tokens != 0 or settings.cache.kv_mirror != "off"
    has_spares = has_snapshots or settings.model.draft
    spares = max(_LEAST_SPARE_SLOTS, max_seqs // _SEQS_PER_SPARE_SLOT) if has_spares else 0
    slots = (max_seqs + spares) * model.has_state
    caches = [cache for layer in model.layers for cache in layer.caches]
    if not (windowed := [cache for cache in caches if cache.window]):
        return PoolSpec(state_slots=slots)
    window = max(cache.window for cache in windowed)
    every, own = (sum(c.bytes_per_token("auto", 2) for c in some) for some in (caches, windowed))
    request_bytes = request_tokens * (every - own) + window * own
    in_flight = max(_IN_FLIGHT_TOKENS, int(_IN_FLIGHT_SHARE * request_bytes / own))
    if model.encoder and model.encoder.whole_tokens:
        in_flight = max(in_flight, model.encoder.whole_tokens + _EDGE_TOKENS)
    each = _whole_blocks(window) + _EDGE_TOKENS
    least = _whole_blocks(window + in_flight)
    return PoolSpec(
        window,
        all(cache.is_chunked and cache.window == window for cache in windowed),
        _whole_blocks(request_tokens),
        least,
        least + 2 * max_seqs * each,  # As much again is for the prefix cache.
        slots,
    )


def _whole_blocks(tokens: int) -> int:
    return blocks_for(tokens) * BLOCK_TOKENS
