"""Both sides of an admission. The token is sent only to a daemon that has the key that it pins."""

import hmac

from msgspec.structs import replace

from cluster.errors import PipelineError
from cluster.runtime.membership import addresses, credentials
from cluster.runtime.membership.node import Node
from cluster.runtime.membership.roster import MOST_MEMBERS, Member, Roster
from cluster.runtime.membership.view import REFUSED
from cluster.runtime.membership.wire import FROZEN_S, BlockingLine, ImpostorError
from cluster.runtime.transport.net import why_not_connect
from cluster.runtime.transport.peer import Call, LinkError

_ASK_AGAIN = "run `stagecoach up` there to see the right one"
_CONNECT_S = 3


class RemovedError(PipelineError):
    def __init__(self) -> None:
        super().__init__("this machine was removed from the cluster: `join` it with the new token")


class Admit(Call[tuple[Roster, str]]):
    """The answer has the id of the member that gave it."""

    token: str
    member: Member


def ask_to_join(address: str, token: str, member: Member) -> Roster:
    """`member.host` is empty for the address from which this machine reaches that one."""
    with addresses.connection_to(address) as sock:
        member = replace(member, host=member.host or sock.getsockname()[0])
        try:
            line = BlockingLine(sock, None, credentials.pin_of(token), FROZEN_S)
        except ImpostorError:
            raise PipelineError(
                f"the token is not for the cluster at {address}, so it was not sent: {_ASK_AGAIN}"
            ) from None
        except LinkError:
            raise PipelineError(
                f"what listens at {address} is no cluster of this version: use the line that "
                "`stagecoach up` printed, or for a Ray of your own, `ray start`"
            ) from None
    try:
        roster, answerer = line.ask(Admit(token, member))
    except PipelineError as error:
        raise PipelineError(f"{address} refused {error}") from None
    finally:
        line.close()
    if not roster.is_member(member.id):
        raise RemovedError
    other, asked = roster.members[answerer], addresses.host_and_port(address)[0]
    if why := why_not_connect(other.host, other.port, _CONNECT_S):
        raise PipelineError(
            f"{other.name} tells the others to use {other.host}, which this machine cannot reach "
            f"({why}): run `stagecoach down` there, and start it with `--host {asked}`"
        )
    return roster


def admit(node: Node, call: Admit) -> tuple[Roster, str]:
    """A new member counts as absent until its daemon runs. An error says what was refused."""
    roster, member = node.roster, call.member
    if roster.are_secrets_stale or not hmac.compare_digest(
        call.token.encode(), roster.secrets.token.encode()
    ):
        raise PipelineError(f"the token: {_ASK_AGAIN}")
    if member.id != credentials.fingerprint(member.certificate):
        raise PipelineError("this machine's certificate")
    if member.id not in roster.members and len(roster.in_order) >= MOST_MEMBERS:
        raise PipelineError(f"another member, since it has {MOST_MEMBERS}: `remove` one")
    if member.id in node.news or member.id == node.me:  # It is running, and speaks for itself.
        return roster, node.me
    why = member.mismatch(roster.members[node.term.head if node.term else node.me])
    absence = REFUSED + why if why else "it has not finished joining"
    node.update(roster.with_admitted(replace(member, absence=absence)))
    if why:
        raise PipelineError(
            f"this machine, since {why}: install the same on both, after `stagecoach down` on "
            "each machine that changes"
        )
    return node.roster, node.me
