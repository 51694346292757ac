"""A link that the product does not have, added from outside it: Unix sockets."""

import secrets
import socket
import threading

from cluster.runtime.transport import links
from cluster.runtime.transport.connection import Endpoint
from cluster.runtime.transport.tcp import SocketStream
from cluster.runtime.worker.actor import StageWorker


class UnixLink:
    def is_allowed(self, setting):
        return setting != "ray"

    def offer(self, host, timeout_s, serve):
        def accept():
            with listener:
                caller, _ = listener.accept()
            serve(SocketStream(caller))

        listener, name = socket.socket(socket.AF_UNIX), b"\0" + secrets.token_hex(16).encode()
        listener.bind(name)  # Linux gives such a name no file.
        listener.listen()
        threading.Thread(target=accept, daemon=True).start()
        return Endpoint(name)

    def take(self, peer, endpoint, timeout_s):
        (sock := socket.socket(socket.AF_UNIX)).connect(endpoint.key)
        return SocketStream(sock)


def with_unix_first():
    return {"unix": UnixLink()} | links.LINKS


class UnixWorker(StageWorker):
    def __init__(self):
        super().__init__()
        links.LINKS = with_unix_first()
