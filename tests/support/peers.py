"""Peers within one process. Their calls are encoded and decoded as any others are."""

import threading
from concurrent.futures import Future
from unittest import mock

from cluster.errors import one_line
from cluster.runtime.transport.peer import Peer, WorkerError, decoder, encode_call

HOST = "127.0.0.1"


class LocalPeer(Peer):
    def __init__(self, service):
        self.service = service

    def ask(self, call):
        answer, encoded = Future(), encode_call(call)
        answer.set_running_or_notify_cancel()

        def run():
            try:
                answer.set_result(decoder(call.answer_type).decode(self.service.handle(*encoded)))
            except Exception as error:
                answer.set_exception(WorkerError(one_line(error)))

        threading.Thread(target=run, daemon=True).start()
        return answer

    def tell(self, call):
        self.ask(call)

    def kill(self):
        raise NotImplementedError


def without_ray(actor_class, *args):
    with mock.patch("ray.util.get_node_ip_address", lambda: HOST):
        return LocalPeer(actor_class(*args))
