"""`sampler.sample` for a whole batch, on the device that holds the logits."""

import torch

from cluster.kernels.gpu import cuda
from cluster.messages import LogitsEdits, Sample, Sampling
from cluster.model.backends.cuda_logits import apply_logits_edits
from cluster.model.sampler import LOWEST_LOGPROB, NONE_ALLOWED, NOT_FINITE, ranked, uniform

_NO_EDITS = LogitsEdits()
_ROWS_AT_ONCE = 64  # A draw holds several float64 copies of its row of logits.


def sample_batch(logits: torch.Tensor, wanted: list[tuple[Sampling, int]]) -> list[Sample]:
    """`wanted` has each row's settings and position. The host waits only to read the results."""
    if not wanted:
        return []
    parts = [
        choose(logits[first : first + _ROWS_AT_ONCE], wanted[first : first + _ROWS_AT_ONCE])
        for first in range(0, len(wanted), _ROWS_AT_ONCE)
    ]
    rows = [row for part in parts for row in part.cpu().tolist()]
    return [
        _unpack(row, sampling.logprobs) for row, (sampling, _) in zip(rows, wanted, strict=True)
    ]


def score_batch(logits: torch.Tensor, wanted: list[tuple[int, int]]) -> list[Sample]:
    """`wanted` has each row's token, and how many top logprobs to list."""
    peak, (tokens, counts) = logits.amax(dim=1, keepdim=True), zip(*wanted, strict=True)
    token = cuda.upload(torch.tensor(tokens), logits.device)[:, None]
    rows = _joined(peak, token, *_logprobs(_shift(logits, peak), token, max(counts))).cpu().tolist()
    return [_unpack(row, count) for row, count in zip(rows, counts, strict=True)]


def choose(logits: torch.Tensor, wanted: list[tuple[Sampling, int]]) -> torch.Tensor:
    """Per request: the maximum logit, the token, then any logprob, top ids and top logprobs.

    The token is -1 where the logits edits allow none.
    """
    peak, token = logits.max(dim=1, keepdim=True)  # NaN, if the row has one.
    edited, edited_peak = logits, peak
    if has_edits := any(sampling.logits_edits for sampling, _ in wanted):
        edited = apply_logits_edits(
            logits, [sampling.logits_edits or _NO_EDITS for sampling, _ in wanted]
        )
        edited_peak, token = edited.max(dim=1, keepdim=True)
    shifted, columns = None, list[torch.Tensor]()
    if any(sampling.temperature for sampling, _ in wanted):
        token = _draw(shifted := _shift(edited, edited_peak), token, wanted)
    if counts := [sampling.logprobs for sampling, _ in wanted if sampling.logprobs is not None]:
        unedited = _shift(logits, peak) if has_edits or shifted is None else shifted
        columns += _logprobs(unedited, token, max(counts))
    if has_edits:
        token = torch.where(edited_peak.isfinite(), token, -1)
    return _joined(peak, token, *columns)


def _shift(logits: torch.Tensor, peak: torch.Tensor) -> torch.Tensor:
    """Subtract the maximum. A non-finite row becomes zeros: a NaN index could halt the GPU."""
    return torch.where(peak.isfinite(), logits.float() - peak, 0)


def _logprobs(shifted: torch.Tensor, token: torch.Tensor, count: int) -> list[torch.Tensor]:
    logprobs = shifted.log_softmax(dim=1).clamp_(min=LOWEST_LOGPROB)
    top = logprobs.topk(min(count, shifted.shape[1]))
    return [logprobs.gather(1, token), top.indices, top.values]


def _joined(*columns: torch.Tensor) -> torch.Tensor:
    return torch.cat([column.double() for column in columns], dim=1)


def _draw(
    shifted: torch.Tensor, best: torch.Tensor, wanted: list[tuple[Sampling, int]]
) -> torch.Tensor:
    """In float64 as on a CPU, so that the same logits give the same token on both."""
    vocab = shifted.shape[1]
    settings = [
        (s.temperature, s.top_p, min(s.top_k or vocab, vocab), uniform(s.draw_seed, position))
        for s, position in wanted
    ]
    uploaded = cuda.upload(torch.tensor(settings, dtype=torch.float64), shifted.device)
    temperature, top_p, top_k, draw = uploaded.split(1, dim=1)
    greedy = temperature == 0
    weights = (shifted / temperature.masked_fill(greedy, 1)).exp_()
    if any(s.temperature and (s.top_k or s.top_p < 1) for s, _ in wanted):
        # Sorted by logit, which gives the same order from half the bytes.
        sorted_weights = weights.gather(1, shifted.argsort(dim=1, descending=True))
        mass, last = sorted_weights.cumsum(dim=1), top_k.long() - 1
        cutoff = torch.searchsorted(mass, top_p * mass.gather(1, last)).minimum(last)
        filters = (top_k < vocab) | (top_p < 1)
        weights.masked_fill_(weights < sorted_weights.gather(1, cutoff) * filters, 0)
    if any(floors := [s.logits_edits.min_p if s.logits_edits else 0.0 for s, _ in wanted]):
        floor = cuda.upload(torch.tensor(floors, dtype=torch.float64), shifted.device)
        weights.masked_fill_(weights < floor[:, None], 0)
    if min(shares := [s.typical_p for s, _ in wanted]) < 1:
        typical_p = cuda.upload(torch.tensor(shares, dtype=torch.float64), shifted.device)
        weights.masked_fill_(_atypical(weights, typical_p[:, None]), 0)
    mass = weights.cumsum(dim=1)
    drawn = torch.searchsorted(mass, draw * mass[:, -1:], right=True).clamp_(max=vocab - 1)
    return torch.where(greedy, best, drawn)


def _atypical(weights: torch.Tensor, typical_p: torch.Tensor) -> torch.Tensor:
    chances = weights / weights.sum(dim=1, keepdim=True)
    distance = (chances.log() + torch.special.entr(chances).sum(dim=1, keepdim=True)).abs()
    ordered, order = distance.sort(dim=1)
    mass = chances.gather(1, order).cumsum(dim=1)
    cutoff = torch.searchsorted(mass, typical_p * mass[:, -1:]).clamp_(max=mass.shape[1] - 1)
    return (distance > ordered.gather(1, cutoff)) & (typical_p < 1)


def _unpack(row: list[float], count: int | None) -> Sample:
    peak, token, *rest = row
    if not -torch.inf < peak < torch.inf:
        return NOT_FINITE
    if token < 0:
        return NONE_ALLOWED
    if count is None:
        return Sample(int(token))
    logprob, *top = rest
    ids, logprobs = map(int, top[: len(top) // 2]), top[len(top) // 2 :]
    return Sample(int(token), logprob, ranked(zip(ids, logprobs, strict=True))[:count])
