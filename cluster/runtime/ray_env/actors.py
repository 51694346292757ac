"""Both ends of a call, on Ray: an actor that answers, and a peer that holds its handle."""

from concurrent.futures import Future

import ray
from msgspec.msgpack import Decoder
from ray.actor import ActorHandle

from cluster.runtime.ray_env.calls import failure
from cluster.runtime.ray_env.liveness import ray_is_usable
from cluster.runtime.transport.links import Service
from cluster.runtime.transport.peer import Answer, Call, Peer, WorkerError, decoder, encode_call
from cluster.runtime.transport.relay import Deliver


class Actor(Service):
    def __init__(self) -> None:
        super().__init__(ray.util.get_node_ip_address())

    def is_me(self, peer: Peer) -> bool:
        return isinstance(peer, RayPeer) and peer.actor == ray.get_runtime_context().current_actor

    def answer(self, encoded: bytes, *actors: ActorHandle) -> bytes:
        return self.handle(encoded, [RayPeer(actor) for actor in actors])

    @ray.method(max_task_retries=-1)
    def answer_idempotent(self, encoded: bytes) -> bytes:
        return self.handle(encoded)


class RayPeer(Peer):
    def __init__(self, actor: ActorHandle) -> None:
        self.actor = actor

    @classmethod
    def start(cls, kind: type[Actor], threads: int, *args: object, **options: object) -> "RayPeer":
        """It reserves no cores. Without task events, its calls are not reported to the head."""
        own = {"num_cpus": 0, "max_concurrency": threads, "enable_task_events": False}
        return cls(ray.remote(kind).options(**own, **options).remote(*args))

    def ask(self, call: Call[Answer]) -> Future[Answer]:
        return answer_of(self._send(call), decoder(call.answer_type))

    def tell(self, call: Call[None]) -> None:
        # A pipeline may be closed after its Ray has gone. A batch has no time for the check.
        if (isinstance(call, Deliver) and call.data) or ray_is_usable():
            self._send(call)

    def kill(self) -> None:
        if ray_is_usable():
            ray.kill(self.actor)

    def _send(self, call: Call[Answer]) -> "ray.ObjectRef[bytes]":
        encoded, peers = encode_call(call)
        method = self.actor.answer_idempotent if call.is_idempotent else self.actor.answer
        return method.remote(encoded, *(peer.actor for peer in peers if isinstance(peer, RayPeer)))


def answer_of(reference: "ray.ObjectRef[bytes]", kind: Decoder[Answer]) -> Future[Answer]:
    def finish(done: Future[bytes]) -> None:
        try:
            answer.set_result(kind.decode(done.result()))
        except Exception as error:
            answer.set_exception(WorkerError(failure(error)))

    answer = Future[Answer]()
    answer.set_running_or_notify_cancel()  # A call cannot be taken back.
    reference.future().add_done_callback(finish)
    return answer
