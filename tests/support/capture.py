"""All that crosses the switch of `bare_hosts`."""

import contextlib
import select
import socket
import struct
import threading
from collections import defaultdict

_EVERY_PROTOCOL, _IPV4, _TCP, _SYN = 3, 0x800, 6, 0x02
_SO_RCVBUFFORCE, _SOL_PACKET, _PACKET_STATISTICS = 33, 263, 6


class Capture:
    def __init__(self):
        self._segments, self._starts = defaultdict(dict), {}
        self.other_packets = []

    def add(self, packet):
        """An IPv4 packet."""
        segment = packet[(packet[0] & 15) * 4 :]
        if packet[9] != _TCP:
            self.other_packets.append(packet)
            return
        ends, [number] = packet[12:20] + segment[:4], struct.unpack_from("!I", segment, 4)
        if segment[13] & _SYN:
            self._starts[ends] = number
        elif data := segment[(segment[12] >> 4) * 4 :]:
            start = self._starts.setdefault(ends, number)
            self._segments[ends, start][(number - start) % 2**32] = data

    def streams(self):
        """The bytes of each direction of each TCP connection."""
        return [b"".join(map(parts.get, sorted(parts))) for parts in self._segments.values()]


@contextlib.contextmanager
def capturing(switch):
    def listen():
        while (has_more := select.select([tap], [], [], 0.01)[0]) or not ended.is_set():
            if has_more:
                packet, (_, protocol, way, *_) = tap.recvfrom(1 << 19)
                if protocol == _IPV4 and way != socket.PACKET_OUTGOING:
                    capture.add(packet)

    capture, ended = Capture(), threading.Event()
    kind = socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_EVERY_PROTOCOL)
    with switch.call(socket.socket, *kind) as tap:
        tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 256 << 20)
        (listener := threading.Thread(target=listen)).start()
        try:
            yield capture
        finally:
            ended.set()
            listener.join()
        _, dropped = struct.unpack("II", tap.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
        assert not dropped
