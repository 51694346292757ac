"""A mirror's calls over the toy model. It keeps its blocks in the real `MirrorStore`."""

from cluster.errors import PipelineError
from cluster.runtime.transport.peer import WorkerError
from cluster.runtime.worker.mirror_store import MirrorStore
from tests.sim.fake_worker import FakeProcess


class FakeMirror(FakeProcess):
    def __init__(self, world, machine, pid):
        super().__init__(world, machine, None, pid)
        self.store = MirrorStore()

    async def on_copy_blocks(self, call):
        """The blocks are read late, and stored later still, so steps and evictions overtake it."""
        order, (source, epoch), timeout_s = call.order, call.source, call.timeout_s
        model, send = self.world.model, self.world.network.send

        def begin():
            self.store.begin(order)
            self.after(timeout_s, self._reply, answer, WorkerError("it did not answer in time"))
            if order.blocks:
                self.after(self.machine.mirror_delay_s, send, *ends, source.run, read)
            else:
                self._reply(answer, None)

        def read():
            try:
                session = source.sessions[epoch]
                layers = [n for n in sorted(session.layers) if model.pool_of(n) == order.pool]
                blocks = [{n: session.read(n, [b])[0] for n in layers} for b in order.blocks]
                send(*ends[::-1], self.run, finish, blocks)
            except PipelineError as error:
                self._reply(answer, WorkerError(str(error)))

        def finish(blocks):
            try:
                self._reply(answer, self.store.finish(order, blocks))
            except PipelineError as error:
                self._reply(answer, WorkerError(str(error)))

        ends, answer = (self.machine, source.machine), self._request(begin)
        await answer

    def read_kv(self, shard, layer, blocks, serials):
        self.world.counts["blocks read from mirrors"] += len(serials)
        try:
            return [block[layer][:] for block in self.store.read(shard, serials)] if serials else []
        except PipelineError as error:
            raise AssertionError("the engine counted on a block that its mirror lacks") from error

    def on_end_shards(self, call):
        self.store.end(call.newest, call.keep)
