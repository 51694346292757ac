"""After `up` or `join`, a command or an `LLM` that is given no address uses that cluster."""

import os
import warnings

from cluster.runtime.membership import client, record
from cluster.runtime.membership.addresses import head_address
from cluster.runtime.membership.view import View

_RAY_S = 300
_given_to_ray: list[str] = []


def is_own_cluster(address: str | None) -> bool:
    """A member's address, as in the line that `up` printed, means its cluster."""
    address = address or os.environ.get("RAY_ADDRESS")
    machine, roster = record.recorded(), record.stored_roster()
    known = [head_address(one.host, one.port) for one in roster.in_order] if roster else []
    if address not in (None, "", "auto", *known, *_given_to_ray):
        return False
    if machine and record.is_running():
        return True
    was_member = roster and machine and not roster.members[machine.id].absence
    if not address and (was_member or record.first_record()):
        command = "up" if not machine or machine.is_founder else "join"
        warnings.warn(
            f"using this machine alone, since it is no longer in its cluster: run `stagecoach "
            f"{command}` again, or `stagecoach down` to leave it",
            stacklevel=1,
        )
    return False


def own_ray() -> tuple[View, dict[str, str]]:
    """Once this machine's Ray runs: the variables with which a process joins it."""
    with client.daemon() as line:
        view = client.view_when(line, lambda view: view.ray_address, _RAY_S, "Ray did not start")
    roster = record.stored_roster()
    assert roster and view.ray_address
    _given_to_ray.append(view.ray_address)
    return view, {**record.ray_variables(roster.secrets), "RAY_ADDRESS": view.ray_address}
