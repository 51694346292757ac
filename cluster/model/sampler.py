"""Choose a token from logits. A draw depends on the seed and the position, and nothing else."""

import hashlib
from collections.abc import Iterable

import numpy as np

from cluster.messages import LogitsEdits, Sample, Sampling

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
NOT_FINITE = Sample(-1, error="the model produced infinite or NaN logits")
NONE_ALLOWED = Sample(-1, error="the request's constraints leave no token to choose")


def sample(logits: np.ndarray, sampling: Sampling, position: int) -> Sample:
    edited, best = logits, int(logits.argmax())  # The first NaN, if there is one.
    if not np.isfinite(logits[best]):
        return NOT_FINITE
    if sampling.logits_edits:
        edited = _apply_logits_edits(logits, sampling.logits_edits)
        if not np.isfinite(edited[best := int(edited.argmax())]):
            return NONE_ALLOWED
    token = _draw(edited - edited[best], sampling, position) if sampling.temperature else best
    return Sample(token) if sampling.logprobs is None else score(logits, token, sampling.logprobs)


def score(logits: np.ndarray, token: int, count: int) -> Sample:
    """The logprobs of `token` and of the `count` likeliest."""
    if not np.isfinite(peak := logits.max()):
        return NOT_FINITE
    logprobs = logits - peak
    logprobs = np.maximum(logprobs - np.log(np.exp(logprobs).sum()), LOWEST_LOGPROB)
    count = min(count, len(logits))
    top = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    return Sample(token, float(logprobs[token]), ranked((i, float(logprobs[i])) for i in top))


def ranked(top: Iterable[tuple[int, float]]) -> tuple[tuple[int, float], ...]:
    """Tokens with their logprobs, the likeliest first."""
    return tuple(sorted(top, key=lambda entry: (-entry[1], entry[0])))


def uniform(seed: int, position: int) -> float:
    """The draw, in [0, 1)."""
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


def _apply_logits_edits(logits: np.ndarray, logits_edits: LogitsEdits) -> np.ndarray:
    logits, penalty = logits.copy(), np.float32(logits_edits.repetition_penalty)
    logits[list(logits_edits.bias)] += np.fromiter(logits_edits.bias.values(), np.float32)
    seen = logits[ids := np.frombuffer(logits_edits.seen, np.int32)]
    logits[ids] = np.where(seen < 0, seen * penalty, seen / penalty)
    logits[list(logits_edits.shifts)] += np.fromiter(logits_edits.shifts.values(), np.float32)
    if logits_edits.mask is not None:
        bits = np.frombuffer(logits_edits.mask.ljust(-(-len(logits) // 8), b"\0"), np.uint8)
        logits[np.unpackbits(bits, count=len(logits), bitorder="little") == 0] = -np.inf
    return logits


def _draw(shifted: np.ndarray, sampling: Sampling, position: int) -> int:
    """Temperature, top-k, top-p, min-p, then typical-p, which is Transformers' order."""
    ids = None  # Of the tokens that are left. Sorting a whole vocabulary would take milliseconds.
    if 0 < (count := sampling.top_k) < len(shifted):
        ids = np.flatnonzero(shifted >= np.partition(shifted, -count)[-count])
    weights = (shifted if ids is None else shifted[ids]).astype(np.float64)
    with np.errstate(over="ignore"):
        np.exp(np.divide(weights, sampling.temperature, out=weights), out=weights)
    if sampling.top_p < 1:
        total = (weights if ids is None else np.partition(weights, -count)[-count:]).sum()
        if ids is None:  # Together, the others weigh less than top-p leaves out.
            ids = np.flatnonzero(weights >= (1 - sampling.top_p) * total / (2 * len(weights)))
            weights = weights[ids]
        kept = np.sort(weights)[::-1]
        weights[weights < kept[np.searchsorted(kept.cumsum()[:-1], sampling.top_p * total)]] = 0
    if sampling.logits_edits and sampling.logits_edits.min_p:
        weights[weights < sampling.logits_edits.min_p] = 0  # The likeliest token's weight is 1.
    if sampling.typical_p < 1:
        weights[_atypical(weights / weights.sum(), sampling.typical_p)] = 0
    mass = weights.cumsum(out=weights)
    drawn = np.searchsorted(mass, uniform(sampling.draw_seed, position) * mass[-1], side="right")
    return int(drawn if ids is None else ids[drawn])


def _atypical(chances: np.ndarray, typical_p: float) -> np.ndarray:
    """All but the tokens whose surprise is nearest the entropy, up to a mass of `typical_p`."""
    surprise = -np.log(chances, out=np.full_like(chances, -np.inf), where=chances > 0)
    distance = np.abs(surprise - chances[chances > 0] @ surprise[chances > 0])
    mass = chances[order := distance.argsort()].cumsum()
    return distance > distance[order[np.searchsorted(mass, typical_p * mass[-1])]]
