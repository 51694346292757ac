"""Show a cluster's machines and its cover, from an answer to `/v1/pipeline`."""

from collections.abc import Mapping, Sequence
from typing import Any

from cluster.plan.choosing.shortfall import size
from serving.cli.display.tables import show_table
from serving.cli.display.terminal import say

Members = Sequence[Mapping[str, Any]]

_HEADING = "member", "address", "state", "version", "device", "reads", "memory"
_LOSS = {"degraded": "would slow it down", "no": "would stop it"}


def show_members(members: Members) -> None:
    show_table([_HEADING, *map(_row, members)])
    for member in members:
        if member["detail"]:
            _say(f"{member['name']} ({member['state']}): {member['detail']}")


def show_holdings(members: Members) -> None:
    for member in members:
        if member["reason"]:
            layers = f"{member['layers'] or 'no'} layer{'s' * (member['layers'] != 1)}"
            _say(f"{member['name']} holds {layers}: {member['reason']}")


def show_cover(cover: Mapping[str, Any]) -> None:
    names = [loss["hostname"] or loss["address"] for loss in cover["losses"]]
    losses = list(zip(names, cover["losses"], strict=True))
    if survived := [name for name, loss in losses if loss["served"] == "fully"]:
        _say(f"It would survive the loss of {' or '.join(survived)}")
    for name, loss in losses:
        if loss["served"] != "fully":
            _say(f"The loss of {name} {_LOSS[loss['served']]}: {loss['detail']}")
    if pending := cover["pending_bytes"]:
        copied = f"{size(cover['copied_bytes'])} of {size(cover['copied_bytes'] + pending)} copied"
        _say("; ".join(filter(None, [f"Cover: {copied}", cover["detail"]])))
    elif cover["detail"] or not losses:
        _say(f"Cover: {'' if cover['is_on'] else 'off: '}{cover['detail'] or 'not yet known'}")


def _row(member: Mapping[str, Any]) -> list[str]:
    cores, gpus, speed = member["cores"], member["gpus"], member["bytes_per_s"]
    cpu = f"{cores} core{'s' * (cores > 1)}" if cores else "-"
    cells = [
        member["name"] + " (head)" * member["is_head"],
        member["address"],
        member["state"],
        member["versions"].get("Stagecoach", "-"),
        f"{gpus} x {member['gpu_name'] or 'GPU'}" if gpus else cpu,
        f"{size(speed)}/s" if speed else "-",
        size(member["memory_bytes"]) if member["memory_bytes"] else "-",
    ]
    return list(map(_one_line, cells))


def _say(text: str) -> None:
    say(_one_line(text))


def _one_line(text: str) -> str:
    """Names and reasons come from other machines, and must not forge a line."""
    return " ".join(text.split())
