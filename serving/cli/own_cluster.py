"""After `up` or `join`, a command that is given no address uses that cluster."""

import os
import warnings
from argparse import Namespace

from cluster.config.parts import ServerSettings
from cluster.runtime.membership import client, record
from cluster.runtime.membership.addresses import head_address
from cluster.runtime.membership.view import ADDRESS_KEYS, View
from cluster.validation import validated
from serving.cli.display.terminal import note
from serving.deploy.certificate import check_certificate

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


def use_own_cluster(address: str | None) -> str | None:
    """Returns the address for Ray. Call it before Ray is imported, which reads its variables."""
    if not is_own_cluster(address):
        return address
    with client.daemon() as line:
        view = client.view_when(line, lambda view: view.ray_address, _RAY_S, "Ray did not start")
    roster = record.stored_roster()
    assert roster and view.ray_address
    os.environ.update(record.ray_variables(roster.secrets), RAY_ADDRESS=view.ray_address)
    _given_to_ray.append(view.ray_address)
    note_cluster(view)
    return view.ray_address


def note_cluster(view: View) -> None:
    note(f"using the cluster of {', '.join(member.name for member in view.members)}")


def note_listings() -> None:
    with client.daemon() as line:
        if names := [listing.name for listing in next(client.views(line)).listings]:
            note(f"the cluster serves {', '.join(names)}: see `stagecoach status`")


def others_in(view: View) -> str:
    """The names of the other members that are running."""
    away = "gone", "left", "refused"
    return ", ".join(
        one.name for one in view.members if one.id != view.me and one.state not in away
    )


def flags_of(arguments: Namespace) -> record.Flags:
    given = {key: value for key in ADDRESS_KEYS if (value := vars(arguments).get(f"api_{key}"))}
    check_certificate(checked := validated(ServerSettings, given))
    address = checked.model_dump(mode="json", exclude_unset=True)
    ports = vars(arguments).get("port"), vars(arguments).get("dashboard_port")
    return record.Flags(arguments.host, arguments.cpus, *ports, address)
