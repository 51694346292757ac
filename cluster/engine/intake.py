"""From a front's submission to the scheduler's request, and from that one's tokens back."""

from cluster.engine.images import PromptImages
from cluster.engine.logits_processor import Constraint, LogitsProcessor
from cluster.engine.prefix_cache import BlockHashes
from cluster.engine.request import Output, PromptScores, Request
from cluster.engine_client import Steering, Submission, TokenOutput


def request_for(asked: Submission, constraint: Constraint | None, kv_scope: bytes) -> Request:
    tokens, length = [*asked.prompt, *asked.answered], len(asked.prompt)
    request = Request(tokens, asked.max_length, asked.sampling, asked.stop_ids)
    request.id, request.priority = asked.id, asked.priority
    if constraint or asked.steering != Steering():
        steering = asked.steering
        request.logits_processor = LogitsProcessor(length, steering, asked.stop_ids, constraint)
    if asked.prompt_logprobs is not None and not asked.answered:
        request.scores = PromptScores(length, asked.prompt_logprobs)
    request.images = PromptImages(asked.images) if asked.images else None
    digests = request.images.digests_by_block() if request.images else None
    request.block_hashes = BlockHashes(asked.cache_salt, digests).under(kv_scope)
    return request


def token_output(output: Output) -> TokenOutput:
    request, sample, finish = output
    # The prompt's logprobs are complete once the first token arrives.
    scores, request.scores = request.scores.samples if request.scores else (), None
    if finish == "error":
        constraint = request.logits_processor and request.logits_processor.constraint
        if problem := constraint and constraint.problem:
            return TokenOutput(request.id, sample._replace(error=problem), "refused", 0, ())
    elif scores and (failed := [score for score in scores if score.error]):
        sample, finish = failed[0], "error"
    return TokenOutput(request.id, sample, finish, request.cached_tokens or 0, scores)
