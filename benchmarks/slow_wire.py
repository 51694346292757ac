"""A wire between two test hosts that delays every packet. It needs no netem in the kernel."""

import contextlib
import fcntl
import os
import select
import struct
import threading
import time
from collections import deque
from collections.abc import Iterator

from tests.support.hosts import Host

_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
_MTU = 9000  # Few packets for each message, since relaying them takes from the stages' cores.
_IDLE_S = 0.2


class SlowWire(threading.Thread):
    """Passes packets between two file descriptors, each `delay_s` after it came."""

    def __init__(self, one: int, other: int) -> None:
        super().__init__(daemon=True)
        self.delay_s = 0.0
        self._across, self._is_cut = {one: other, other: one}, False

    def run(self) -> None:
        held = deque[tuple[float, int, bytes]]()
        while not self._is_cut:
            wait_s = max(0, held[0][0] - time.monotonic()) if held else _IDLE_S
            for end in select.select(self._across, [], [], wait_s)[0]:
                packet = os.read(end, _MTU)
                held.append((time.monotonic() + self.delay_s, self._across[end], packet))
            while held and held[0][0] <= time.monotonic():
                os.write(*held.popleft()[1:])

    def close(self) -> None:
        self._is_cut = True
        self.join()


@contextlib.contextmanager
def rewired(one: Host, other: Host) -> Iterator[SlowWire]:
    """Replaces the veth pair of `two_hosts` with a tun device in each."""
    one.shell("ip link delete wire")
    with contextlib.ExitStack() as stack:
        ends = []
        for host in (one, other):
            ends.append(host.call(_open_tun))
            stack.callback(os.close, ends[-1])
            host.shell(
                f"ip address add {host.address}/24 dev wire && ip link set wire mtu {_MTU} up"
            )
        wire = SlowWire(*ends)
        wire.start()
        stack.callback(wire.close)
        yield wire


def _open_tun() -> int:
    end = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH22x", b"wire", _IFF_TUN | _IFF_NO_PI))
    return end
