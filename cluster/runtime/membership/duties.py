"""What a daemon keeps running: a front, Ray, and on the head each listing's runner."""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence

import psutil

from cluster.errors import StagecoachError, one_line
from cluster.runtime.membership import record
from cluster.runtime.membership.addresses import head_address
from cluster.runtime.membership.node import Node
from cluster.runtime.membership.presence import Term
from cluster.runtime.membership.ray_node import RayNode, Role
from cluster.runtime.membership.view import mismatch
from cluster.runtime.ray_env.fork_server import python_m
from cluster.runtime.transport.net import free_port, why_not_listen

DEFAULT_DASHBOARD_PORT = 8265
_FRONT, _RUNNER = "serving.service.front", "serving.service.runner"
_PRELOAD = "cluster.runtime.worker.preload", "serving.deploy.preload", _RUNNER
_AGAIN_S, _FAILED_S = 1, 10
_LONGEST_LINE = 1 << 16

_log = logging.getLogger("stagecoach")


class Duties:
    def __init__(self, node: Node, flags: record.Flags) -> None:
        self._node, self._flags = node, flags
        self._ray, self._front = RayNode(_PRELOAD, self._is_of_the_front), 0

    async def keep_front(self) -> None:
        def started(pid: int) -> None:
            self._front = pid

        def log(line: str) -> None:
            _log.info("%s", line, extra={"is_whole": True})

        while True:
            await _run([sys.executable, "-m", _FRONT], {}, log, started)
            await asyncio.sleep(_AGAIN_S)

    async def keep_ray(self) -> None:
        node = self._node
        while True:
            while not (term := self._workable_term()):
                await node.changed()
            living = asyncio.create_task(self._live(term))
            living.add_done_callback(lambda _: node.notify())
            try:
                while self._workable_term() == term and not living.done():
                    await node.changed()
            finally:
                node.tell(has_ray=False)
                living.cancel()
                await asyncio.wait([living])
            if not living.cancelled():
                await self._after(term, living.result())

    def _workable_term(self) -> Term | None:
        node, roster = self._node, self._node.roster
        if node.term and node.term.pin == roster.secrets.pin:
            return None if mismatch(node, roster.members[node.me]) else node.term
        return None

    async def _after(self, term: Term, problem: str) -> None:
        """A head whose Ray does not start lets another try."""
        node = self._node
        if not problem:
            node.renew(term)
            return
        if problem != node.presence.problem:
            _log.info("%s", problem)
        node.tell(problem=problem, can_lead=term.head != node.me)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FAILED_S):
                while node.term in (term, None):
                    await node.changed()
        node.tell(can_lead=True)

    async def _live(self, term: Term) -> str:
        """Why Ray did not start, if it did not."""
        node, flags = self._node, self._flags
        own, secrets = node.roster.members[node.me], node.roster.secrets
        dashboard_port = flags.dashboard_port or DEFAULT_DASHBOARD_PORT
        if node.is_head and why_not_listen("127.0.0.1", dashboard_port):
            _log.info("port %d is taken, so Ray's dashboard takes another", dashboard_port)
            dashboard_port = free_port()
        address = head_address(term.host, term.port)
        cores, runners = node.presence.cores, None
        role = Role(address, node.is_head, own.host, cores, dashboard_port, own.versions)
        try:
            record.write_secrets(secrets, own.host)
            variables = self._ray.prepare(record.ray_variables(secrets), own.host)
            runners = asyncio.create_task(self._keep_runners(variables)) if role.is_head else None
            await self._ray.run(role, lambda: self._started(term), lambda: node.term != term)
        except (StagecoachError, OSError) as error:
            return one_line(error)
        finally:
            if runners:
                runners.cancel()
        return ""

    def _started(self, term: Term) -> None:
        if self._node.term == term:
            self._node.tell(has_ray=True, problem="")

    async def _keep_runners(self, variables: Mapping[str, str]) -> None:
        node, begun = self._node, set[str]()

        async def keep(listing: str) -> None:
            while node.is_head and listing in node.roster.listings:
                await _run([*python_m(_RUNNER), listing], variables, node.share)
                await asyncio.sleep(_AGAIN_S)

        async with asyncio.TaskGroup() as group:
            while True:
                for listing in node.roster.listings.keys() - begun:
                    begun.add(listing)
                    group.create_task(keep(listing))
                await node.changed()

    def _is_of_the_front(self, process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error):
            return self._front in (one.pid for one in (process, *process.parents()))
        return False


async def _run(
    command: Sequence[str],
    variables: Mapping[str, str],
    on_line: Callable[[str], None],
    on_start: Callable[[int], None] = lambda _: None,
) -> None:
    try:
        process = await asyncio.create_subprocess_exec(
            *command,
            env={**os.environ, **variables},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            limit=_LONGEST_LINE,
        )
    except OSError as error:  # Memory may be short for a moment. The caller tries again.
        _log.warning("cannot start a process: %s", error.strerror)
        return
    try:
        on_start(process.pid)
        assert process.stdout
        while not process.stdout.at_eof():
            with contextlib.suppress(ValueError):  # The line was too long.
                if line := (await process.stdout.readline()).rstrip():
                    on_line(line.decode(errors="replace"))
        await process.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
