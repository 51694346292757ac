"""Talk to a running server, for `status`, `drain` and `repartition`."""

import contextlib
import http.client
import json
import ssl
import time
import urllib.error
import urllib.request
from argparse import Namespace
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from cluster.errors import ConfigError, PipelineError, os_errors_as
from cluster.runtime.membership import client
from serving.cli.arguments import URL
from serving.cli.display import drawing, members
from serving.cli.display.terminal import say

State = dict[str, Any]  # One replica's answer to /v1/pipeline.

_TRIES_PER_REPLICA = 30  # Serve picks a replica at random, so it takes several tries to reach each.
_EVENTS_SHOWN = 3
_IDLE = "idle"
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}
_FRONT_S = 30


class Remote:
    def __init__(self, url: str, api_key: str | None, own_certificate: str | None = None) -> None:
        """A member knows its `own_certificate`, whatever names that has and whoever signed it."""
        url = url.rstrip("/").removesuffix("/v1").removesuffix("/dashboard")
        self._url = url if "://" in url else f"http://{url}"
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        with os_errors_as(ConfigError, f"cannot read the certificate {own_certificate}"):
            self._trust = ssl.create_default_context(cafile=own_certificate)
        if own_certificate:
            self._trust.check_hostname = False
            self._trust.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN

    def states(self) -> list[State]:
        """With no model there is one, which has only `state`, `detail` and `members`."""
        first = self._ask("")
        assert first
        if first["state"] == _IDLE:
            return [first]
        states = {first["replica"]: first}
        for _ in range(_TRIES_PER_REPLICA * first["replicas"]):
            if len(states) < first["replicas"] and (state := self._ask("")):
                states[state.get("replica", 0)] = state
        return [states[replica] for replica in sorted(states)]

    def change(self, what: str, body: dict[str, Any], only: int | None = None) -> list[State]:
        """Each replica in turn, so that the others serve at full speed meanwhile."""
        if (first := self.states()[0])["state"] == _IDLE:
            raise PipelineError(first["detail"])
        count, states = first["replicas"], []
        for replica in range(count) if only is None else [only]:
            asks = range(_TRIES_PER_REPLICA * count)
            answers = (self._ask(f"/{what}", body | {"replica": replica}) for _ in asks)
            if not (state := next(filter(None, answers), None)):
                raise PipelineError(f"replica {replica} does not answer at {self._url}")
            states.append(state)
        return states

    def _ask(self, path: str, body: dict[str, Any] | None = None) -> State | None:
        """None if another replica took the request. A change has no timeout."""
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._trust)
        direct = urllib.request.build_opener(*handlers)
        data = json.dumps(body).encode() if body else None
        try:
            request = urllib.request.Request(f"{self._url}/v1/pipeline{path}", data, self._headers)
            with direct.open(request, timeout=None if body else 10) as response:
                state = json.load(response)
        except urllib.error.HTTPError as error:
            if body and error.code == http.HTTPStatus.MISDIRECTED_REQUEST:
                return None
            return self._idle_state(error)
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            if isinstance(reason, ssl.SSLCertVerificationError):
                raise PipelineError(
                    f"the certificate of {self._url} is not trusted ({reason.verify_message}): "
                    "use one of its names in --url, and set SSL_CERT_FILE to it or its authority"
                ) from error
            reason = getattr(reason, "strerror", None) or reason
            raise PipelineError(
                f"no Stagecoach answers at {self._url} ({reason}): if one is running, give "
                "--url the address that it printed"
            ) from error
        if not isinstance(state, dict) or not {"state", "stages", "replica"} <= state.keys():
            raise PipelineError(f"what answers at {self._url} is not Stagecoach")
        return state

    def _idle_state(self, error: urllib.error.HTTPError) -> State:
        """Any other refusal is raised."""
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if "members" in (answer := json.load(error)) and answer["state"] == _IDLE:
                return answer
            if error.code != http.HTTPStatus.NOT_FOUND:
                raise PipelineError(str(answer["error"]["message"])) from error
        raise PipelineError(f"no Stagecoach answers at {self._url}: {error.reason}") from error


def remotes(arguments: Namespace) -> list[Remote]:
    """With no --url, a member asks its own front, for each model that the cluster serves."""
    usual = Remote(arguments.url, arguments.api_key)
    if arguments.url is not URL or not client.is_member():
        return [usual]
    with client.daemon() as line:
        view = client.view_when(line, lambda view: view.front, _FRONT_S, "its front did not start")
    assert view.front
    if view.front.problem and not view.listings:  # A job's server may have the port.
        with contextlib.suppress(PipelineError):
            usual.states()
            return [usual]
    url = urlsplit(view.front.urls[0])
    if not view.front.problem and (own := _LOOPBACK.get(view.address.get("host", ""))):
        url = url._replace(netloc=f"{own}:{url.port}")  # Only there may it change with no key.
    certificate = view.address.get("ssl_certfile") if url.scheme == "https" else None
    routes = sorted(listing.route for listing in view.listings) or [""]
    return [Remote(url.geturl() + route, arguments.api_key, certificate) for route in routes]


def show(states: Sequence[State], as_json: bool, others: Sequence[State] = ()) -> None:
    """`others` are the replicas of any other models."""
    if as_json:
        rest = {"other_replicas": states[1:], "other_models": others}
        print(json.dumps(states[0] | rest, indent=2))
        return
    _show_models([*states, *others])
    if listed := states[0].get("members"):
        say()
        members.show_members(listed)


def _show_models(states: Sequence[State]) -> None:
    for state in states:
        if state["state"] == _IDLE:
            say(state["detail"][:1].upper() + state["detail"][1:])
            continue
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
        if listed := state.get("members"):
            members.show_holdings(listed)
            members.show_cover(state["cover"])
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
