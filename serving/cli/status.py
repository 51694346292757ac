"""`stagecoach status`"""

import http.client
import json
import urllib.request
from argparse import Namespace
from typing import Any

from cluster.errors import PipelineError
from serving.cli import drawing

_ASKS_A_REPLICA = 12  # Serve picks a replica at random, so it takes several asks to meet each.


def run(arguments: Namespace) -> int:
    url = arguments.url.rstrip("/").removesuffix("/v1")
    url = url if "://" in url else f"http://{url}"
    first = _ask(url)
    states = {first["replica"]: first}
    for _ in range(_ASKS_A_REPLICA * first["replicas"]):
        if len(states) < first["replicas"]:
            state = _ask(url)
            states[state["replica"]] = state
    ordered = [states[replica] for replica in sorted(states)]
    if arguments.json:
        print(json.dumps(ordered[0] | {"other_replicas": ordered[1:]}, indent=2))
    else:
        for state in ordered:
            _draw(state)
    return 0 if all(state["state"] == "ready" for state in ordered) else 1


def _ask(url: str) -> dict[str, Any]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"{url}/v1/pipeline", timeout=10) as response:
            state = json.load(response)
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise PipelineError(f"no Stagecoach answers at {url}: {reason}") from error
    if not isinstance(state, dict) or not {"state", "stages", "replica"} <= state.keys():
        raise PipelineError(f"what answers at {url} is not Stagecoach")
    return state


def _draw(state: dict[str, Any]) -> None:
    out = drawing.console()
    replica = f", replica {state['replica']} of {state['replicas']}" * (state["replicas"] > 1)
    out.print(f"{state['model']}{replica}: {state['state']}. {state['detail']}".strip())
    if state["stages"]:
        drawing.show_split(out, state["stages"])
        out.print(
            f"{state['requests_running']} running, {state['requests_waiting']} waiting; "
            f"{state['kv_used_tokens']:,} of {state['kv_cache_tokens']:,} KV tokens in use"
        )
