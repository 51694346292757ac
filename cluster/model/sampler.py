"""Choose a token from logits. A draw depends on the seed and the position, and nothing else."""

import hashlib
from collections.abc import Iterable

import numpy as np

from cluster.messages import Sample, Sampling

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
NOT_FINITE = Sample(-1, error="the model produced infinite or NaN logits")


def sample(logits: np.ndarray, sampling: Sampling, position: int) -> Sample:
    best = int(logits.argmax())  # The first NaN, if there is one.
    if not np.isfinite(logits[best]):
        return NOT_FINITE
    token = _draw(logits - logits[best], sampling, position) if sampling.temperature else best
    if sampling.logprobs is None:
        return Sample(token)
    logprobs = logits - logits[best]
    logprobs = np.maximum(logprobs - np.log(np.exp(logprobs).sum()), LOWEST_LOGPROB)
    count = min(sampling.logprobs, len(logits))
    top = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    return Sample(token, float(logprobs[token]), ranked((i, float(logprobs[i])) for i in top))


def ranked(top: Iterable[tuple[int, float]]) -> tuple[tuple[int, float], ...]:
    """Tokens with their logprobs, the likeliest first."""
    return tuple(sorted(top, key=lambda entry: (-entry[1], entry[0])))


def uniform(seed: int, position: int) -> float:
    """The draw, in [0, 1)."""
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


def _draw(shifted: np.ndarray, sampling: Sampling, position: int) -> int:
    """Temperature, then top-k, then top-p: the order in which Transformers applies them."""
    with np.errstate(over="ignore"):
        weights = np.exp(shifted / np.float64(sampling.temperature))
    if sampling.top_k or sampling.top_p < 1:
        kept = np.sort(weights)[::-1][: sampling.top_k or None]
        mass = kept.cumsum()
        weights[weights < kept[np.searchsorted(mass, sampling.top_p * mass[-1])]] = 0
    mass = weights.cumsum()
    return int(np.searchsorted(mass, uniform(sampling.seed, position) * mass[-1], side="right"))
