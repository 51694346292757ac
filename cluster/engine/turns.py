"""The order in which prompts share a batch: the shortest first, and yet none starves."""

from cluster.engine.request import Request

# The oldest prompt goes first after being passed this often: by equals, or by a better priority.
_PATIENCE, _PATIENCE_WITH_PRIORITY = 3, 64


class PromptTurns:
    def __init__(self) -> None:
        self._passes = 0

    def order(self, prompts: list[Request]) -> list[Request]:
        """Call it once for each batch."""
        if len(prompts) < 2:
            return prompts
        ordered = sorted(prompts, key=lambda one: (one.priority, _tokens_to_go(one), one.arrival))
        oldest = min(prompts, key=lambda one: one.arrival)
        patience = _PATIENCE if oldest.priority == ordered[0].priority else _PATIENCE_WITH_PRIORITY
        if oldest is not ordered[0] and self._passes < patience:
            self._passes += 1
            return ordered
        self._passes = 0
        return [oldest, *(one for one in ordered if one is not oldest)]


def _tokens_to_go(request: Request) -> int:
    """Until it has a token, or a request that waits for its prefix can run."""
    ahead = (end - request.sent for end in request.allocation.awaited if end > request.sent)
    return min(ahead, default=request.unsent)
