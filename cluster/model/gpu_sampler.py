"""`sampler.sample` for a whole batch, on the device that holds the logits."""

import torch

from cluster.kernels.gpu import cuda
from cluster.messages import Sample, Sampling
from cluster.model.sampler import LOWEST_LOGPROB, NOT_FINITE, ranked, uniform


def sample_batch(logits: torch.Tensor, wanted: list[tuple[Sampling, int]]) -> list[Sample]:
    """`wanted` has each row's settings and position. The answers come back in one read."""
    if not wanted:
        return []
    rows = choose(logits, wanted).cpu().tolist()
    return [_unpack(row, sampling) for row, (sampling, _) in zip(rows, wanted, strict=True)]


def choose(logits: torch.Tensor, wanted: list[tuple[Sampling, int]]) -> torch.Tensor:
    """A row for each: its peak logit and token, then any logprob, top ids and top logprobs."""
    peak, token = logits.max(dim=1, keepdim=True)  # NaN, if the row has one.
    draws = any(sampling.temperature for sampling, _ in wanted)
    counts = [sampling.logprobs for sampling, _ in wanted if sampling.logprobs is not None]
    if draws or counts:
        # A failed row goes on as zeros: an index made from NaN could stop the whole device.
        shifted = torch.where(peak.isfinite(), logits.float() - peak, 0)
    if draws:
        token = _draw(shifted, token, wanted)
    columns = [peak, token]
    if counts:
        logprobs = shifted.log_softmax(dim=1).clamp_(min=LOWEST_LOGPROB)
        top = logprobs.topk(min(max(counts), logits.shape[1]))
        columns += logprobs.gather(1, token), top.indices, top.values
    return torch.cat([column.double() for column in columns], dim=1)


def _draw(
    shifted: torch.Tensor, best: torch.Tensor, wanted: list[tuple[Sampling, int]]
) -> torch.Tensor:
    """In float64 as on a CPU, so that the same logits give the same token on both."""
    vocab = shifted.shape[1]
    settings = [
        (how.temperature, how.top_p, min(how.top_k or vocab, vocab), uniform(how.seed, position))
        for how, position in wanted
    ]
    uploaded = cuda.upload(torch.tensor(settings, dtype=torch.float64), shifted.device)
    temperature, top_p, top_k, draw = uploaded.split(1, dim=1)
    greedy = temperature == 0
    weights = (shifted / temperature.masked_fill(greedy, 1)).exp_()
    if any(how.temperature and (how.top_k or how.top_p < 1) for how, _ in wanted):
        # Sorted by logit, which gives the same order from half the bytes.
        falling = weights.gather(1, shifted.argsort(dim=1, descending=True))
        mass, last = falling.cumsum(dim=1), top_k.long() - 1
        edge = torch.searchsorted(mass, top_p * mass.gather(1, last)).minimum(last)
        filters = (top_k < vocab) | (top_p < 1)
        weights.masked_fill_(weights < falling.gather(1, edge) * filters, 0)
    mass = weights.cumsum(dim=1)
    drawn = torch.searchsorted(mass, draw * mass[:, -1:], right=True).clamp_(max=vocab - 1)
    return torch.where(greedy, best, drawn)


def _unpack(row: list[float], sampling: Sampling) -> Sample:
    peak, token, *rest = row
    if not -torch.inf < peak < torch.inf:
        return NOT_FINITE
    if sampling.logprobs is None:
        return Sample(int(token))
    logprob, *top = rest
    ids, logprobs = map(int, top[: len(top) // 2]), top[len(top) // 2 :]
    return Sample(int(token), logprob, ranked(zip(ids, logprobs, strict=True))[: sampling.logprobs])
