"""After `up` or `join`, a command that is given no address uses that cluster."""

import os
import warnings

from cluster.runtime.membership import record
from serving.cli.display.terminal import note


def use_own_cluster(address: str | None) -> None:
    """Call it before Ray is imported, which reads these variables."""
    address = address or os.environ.get("RAY_ADDRESS")
    if not (member := record.recorded()) or address not in (None, "", "auto", member.head):
        return
    if record.is_running():
        os.environ.update(member.variables, RAY_ADDRESS=member.head)
        where = "" if member.is_head else " (servers listen on its head)"
        note(f"using the cluster at {member.head}, from `{member.command}`{where}")
    elif not address:
        warnings.warn(
            f"using this machine alone, since it is no longer in the cluster at {member.head}: "
            f"run `{member.command}` again, or `stagecoach down` to forget it",
            stacklevel=1,
        )
