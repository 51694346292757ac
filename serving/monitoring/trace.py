"""The latest batches in Chrome's trace format, which Perfetto opens."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fastapi import APIRouter, Response

from cluster.engine_client import Look
from cluster.engine_status import BatchTrace
from serving.api.encoding import JsonResponse

Event = dict[str, Any]
_ENGINE = 1  # Viewers group tracks by process id. Stages take the ids after this one.


def router(look: Look) -> APIRouter:
    routes = APIRouter()

    @routes.get("/v1/pipeline/trace")
    async def trace() -> Response:
        trips = random.choice(await look(with_trace=True)).trace()
        return await asyncio.to_thread(lambda: JsonResponse(chrome_trace(trips)))

    return routes


def chrome_trace(trips: Sequence[BatchTrace]) -> dict[str, Any]:
    events, work = list(_names(_ENGINE, "engine")), defaultdict[int, list[Event]](list)
    for trip in trips:
        counts = {"batch": trip.batch_id, "tokens": trip.tokens, "requests": trip.requests}
        # Batches overlap in flight, which only asynchronous events may do.
        flight = _on(_ENGINE) | {"name": "in flight", "cat": "batch", "id": len(events)}
        events.append(flight | {"ph": "b", "ts": _us(trip.sent_s), "args": counts})
        events.append(flight | {"ph": "e", "ts": _us(trip.back_s)})
        for part, span in zip(trip.ranges, trip.spans, strict=False):
            event = _slice(f"layers {part.start}-{part.end - 1}", "work", *map(_us, span[:2]))
            event["args"] = counts | {"received_bytes": span.received_bytes}
            work[part.stage].append(event)
    for stage, slices in sorted(work.items()):
        pid = _ENGINE + 1 + stage
        events += _names(pid, f"stage {stage}")
        events += (event | _on(pid) for event in _with_waits(slices))
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _with_waits(slices: list[Event]) -> Iterator[Event]:
    free_us = None
    for event in sorted(slices, key=lambda event: event["ts"]):
        if free_us is not None and free_us < event["ts"]:
            yield _slice("waiting", "wait", free_us, event["ts"])
        yield event
        free_us = event["ts"] + event["dur"]


def _slice(name: str, category: str, start_us: int, end_us: int) -> Event:
    return {"ph": "X", "name": name, "cat": category, "ts": start_us, "dur": end_us - start_us}


def _names(pid: int, name: str) -> Iterator[Event]:
    for kind in ("process_name", "thread_name"):
        yield _on(pid) | {"ph": "M", "name": kind, "args": {"name": name}}


def _on(pid: int) -> Event:
    return {"pid": pid, "tid": pid}


def _us(seconds: float) -> int:
    """Whole numbers, so that a slice ends exactly where the next begins."""
    return round(1e6 * seconds)
