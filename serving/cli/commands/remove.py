"""`stagecoach remove`"""

from argparse import Namespace

from cluster.errors import ConfigError
from cluster.runtime.membership import client
from cluster.runtime.membership.view import AWAY, RemoveMember, View
from serving.cli.display.progress import Progress
from serving.cli.display.terminal import say

_SHORTEST_ID, _ROTATE_S = 8, 120


def run(arguments: Namespace) -> None:
    with client.daemon() as line, Progress() as progress:
        before = next(client.views(line))
        chosen = _chosen(before, arguments.machine)
        line.ask(RemoveMember(chosen))
        progress.step("changing the cluster's secrets")
        after = client.view_when(
            line, lambda view: view.pin != before.pin, _ROTATE_S, "the secrets did not change"
        )
    say(f"{arguments.machine} is removed, and the token has changed: `stagecoach up` prints it.")
    if away := [member.name for member in after.members if member.state in AWAY]:
        say(f"Still to hear of this, when they are back: {', '.join(away)}.")
    if any(listing.settings.get("api_key") for listing in after.listings):
        say(
            "It still knows the API key. To change that, stop the server and start it with another."
        )


def _chosen(view: View, asked: str) -> str:
    found = [
        member
        for member in view.members
        if asked in (member.name, member.address)
        or (len(asked) >= _SHORTEST_ID and member.id.startswith(asked))
    ]
    if len(found) != 1:
        known = (
            f"{one.name} ({one.address}, {one.id[:_SHORTEST_ID]})" for one in found or view.members
        )
        raise ConfigError(
            f"{asked!r:.100} is {'several members' if found else 'no member'}: give the name, the "
            f"address or the id of one of {', '.join(known)}"
        )
    if found[0].id == view.me:
        raise ConfigError("a machine cannot remove itself: run this on another member")
    return found[0].id
