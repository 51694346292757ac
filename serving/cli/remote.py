"""Talk to a running server, for `status`, `drain` and `repartition`."""

import http.client
import json
import time
import urllib.error
import urllib.request
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from cluster.errors import PipelineError
from serving.cli.display import drawing
from serving.cli.display.terminal import say

State = dict[str, Any]  # One replica's answer to /v1/pipeline.

_TRIES_PER_REPLICA = 30  # Serve picks a replica at random, so it takes several tries to reach each.
_EVENTS_SHOWN = 3


class Remote:
    def __init__(self, arguments: Namespace) -> None:
        url = arguments.url.rstrip("/").removesuffix("/v1").removesuffix("/dashboard")
        self._url = url if "://" in url else f"http://{url}"
        self._headers = {"Content-Type": "application/json"}
        if arguments.api_key:
            self._headers["Authorization"] = f"Bearer {arguments.api_key}"

    def states(self) -> list[State]:
        first = self._ask("")
        assert first
        states = {first["replica"]: first}
        for _ in range(_TRIES_PER_REPLICA * first["replicas"]):
            if len(states) < first["replicas"] and (state := self._ask("")):
                states[state["replica"]] = state
        return [states[replica] for replica in sorted(states)]

    def change(self, what: str, body: dict[str, Any], only: int | None = None) -> list[State]:
        """Each replica in turn, so that the others serve at full speed meanwhile."""
        count, states = self.states()[0]["replicas"], []
        for replica in range(count) if only is None else [only]:
            asks = range(_TRIES_PER_REPLICA * count)
            answers = (self._ask(f"/{what}", body | {"replica": replica}) for _ in asks)
            if not (state := next(filter(None, answers), None)):
                raise PipelineError(f"replica {replica} does not answer at {self._url}")
            states.append(state)
        return states

    def _ask(self, path: str, body: dict[str, Any] | None = None) -> State | None:
        """None if another replica took the request. A change has no timeout."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        data = json.dumps(body).encode() if body else None
        try:
            request = urllib.request.Request(f"{self._url}/v1/pipeline{path}", data, self._headers)
            with direct.open(request, timeout=None if body else 10) as response:
                state = json.load(response)
        except urllib.error.HTTPError as error:
            if body and error.code == http.HTTPStatus.MISDIRECTED_REQUEST:
                return None
            raise PipelineError(self._refusal(error)) from error
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            reason = getattr(reason, "strerror", None) or reason
            raise PipelineError(
                f"no Stagecoach answers at {self._url} ({reason}): if one is running, give "
                "--url the address that it printed"
            ) from error
        if not isinstance(state, dict) or not {"state", "stages", "replica"} <= state.keys():
            raise PipelineError(f"what answers at {self._url} is not Stagecoach")
        return state

    def _refusal(self, error: urllib.error.HTTPError) -> str:
        try:
            message = json.load(error)["error"]["message"]
        except (ValueError, KeyError, TypeError):
            message = None
        if message and error.code != 404:
            return str(message)
        return f"no Stagecoach answers at {self._url}: {error.reason}"


def show(states: Sequence[State], as_json: bool) -> None:
    if as_json:
        print(json.dumps(states[0] | {"other_replicas": states[1:]}, indent=2))
        return
    for state in states:
        replica = f", replica {state['replica']} of {state['replicas']}" * (state["replicas"] > 1)
        say(f"{state['model']}{replica}: {state['state']}. {state['detail']}".strip())
        if state["stages"]:
            drawing.show_split(state["stages"])
            say(
                f"{state['requests_running']} running, {state['requests_waiting']} waiting; "
                f"{state['kv_used_tokens']:,} of {state['kv_cache_tokens']:,} KV tokens in use"
            )
            drawing.show_memory(state)
            if mirror := state.get("kv_mirror"):
                say(f"KV mirror: {_coverage(mirror)}")
        if idle := state.get("idle_nodes"):
            say(f"Idle nodes: {', '.join(map(_node, idle))}")
        if state["drained"]:
            say(f"Drained: {', '.join(state['drained'])}")
        for event in state["events"][-_EVENTS_SHOWN:]:
            when = time.strftime("%H:%M:%S", time.localtime(event["time"]))
            say(f"{when} {event['kind'].replace('_', ' ')}: {event['detail']}")


def _node(node: dict[str, Any]) -> str:
    free = f"{node['gpus']} GPU" if node["gpus"] else f"{node['cpus']} CPU"
    return f"{node['address']} ({free})"


def _coverage(mirror: dict[str, Any]) -> str:
    if not mirror["is_on"]:
        return f"none, since {mirror['detail']}"
    return f"covers {mirror['covered_tokens']:,} of {mirror['running_tokens']:,} running tokens"
