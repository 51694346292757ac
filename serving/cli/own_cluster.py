"""What commands do and say on a member of a cluster."""

import os
from argparse import Namespace

from cluster.config.parts import ServerSettings
from cluster.runtime.membership import client, record
from cluster.runtime.membership.view import ADDRESS_KEYS, AWAY, View
from cluster.validation import validated
from serving.cli.display.terminal import note
from serving.deploy.certificate import check_certificate
from serving.member import is_own_cluster, own_ray


def use_own_cluster(address: str | None) -> str | None:
    """Returns the address for Ray. Call it before Ray is imported, which reads its variables."""
    if not is_own_cluster(address):
        return address
    view, variables = own_ray()
    os.environ.update(variables)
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
    return ", ".join(
        one.name for one in view.members if one.id != view.me and one.state not in AWAY
    )


def flags_of(arguments: Namespace) -> record.Flags:
    given = {key: value for key in ADDRESS_KEYS if (value := vars(arguments).get(f"api_{key}"))}
    check_certificate(checked := validated(ServerSettings, given))
    address = checked.model_dump(mode="json", exclude_unset=True)
    ports = vars(arguments).get("port"), vars(arguments).get("dashboard_port")
    return record.Flags(arguments.host, arguments.cpus, *ports, address)
