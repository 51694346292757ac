"""A store's process over the toy model. It has the real `ShardTable`, and the real stores."""

import contextlib
from functools import partial

import numpy as np

from cluster.errors import PipelineError
from cluster.kv_messages import KVData, KVForm, KVQuery
from cluster.runtime.transport.peer import WorkerError
from cluster.runtime.worker.shard_table import ShardTable
from tests.sim.fake_worker import FakeProcess


class FakeStoreProcess(FakeProcess):
    def __init__(self, world, machine, pid, kind):
        super().__init__(world, machine, None, pid)
        self.table, self._true_rows = ShardTable(partial(self._checked, kind)), set()

    async def on_copy_blocks(self, call):
        """The blocks are read late, and stored later still, so steps and evictions overtake it."""
        order, query, (source, epoch) = call.order, call.order.query, call.source
        model, send = self.world.model, self.world.network.send

        def parts_now():
            session = source.sessions[epoch]
            layers = [n for n in sorted(session.layers) if model.pool_of(n) == query.pool]
            rows = {n: np.array(session.read(n, query.blocks)).view(np.uint8) for n in layers}
            return [KVData(KVForm((n, 0), range(1)), rows[n]) for n in layers]

        def attempt(step, *args):
            try:
                step(*args)
            except PipelineError as error:
                self._reply(answer, WorkerError(str(error)))

        def begin():
            self.table.begin(order, call.shards)
            late = WorkerError("it did not answer in time")
            self.after(call.timeout_s, self._reply, answer, late)
            if query.blocks:
                self.after(self.machine.mirror_delay_s, send, *ends, source.run, attempt, read)
            else:
                self._reply(answer, None)

        def read():
            parts = parts_now()
            self.world.counts["torn copies"] += not _rows(query, parts) <= self._true_rows
            send(*ends[::-1], self.run, attempt, stage, parts)

        def stage(parts):
            self._reply(answer, self.table.stage(order, parts))

        with contextlib.suppress(PipelineError):  # As the order leaves, its blocks are all cached.
            self._true_rows |= _rows(query, parts_now())
        ends, answer = (self.machine, source.machine), self._request(lambda: attempt(begin))
        await answer

    def read_kv(self, receipt, layer, blocks, hashes):
        self.world.counts["blocks read from mirrors"] += len(hashes)
        if not hashes:
            return []
        query = KVQuery(self.world.model.pool_of(layer), hashes, blocks, (layer, 0))
        try:
            [data] = self.table.accept(receipt).store.get(query)
        except PipelineError as error:
            raise AssertionError("the engine counted on a block that its store lacks") from error
        return data.rows.view(np.int64).tolist()

    def _checked(self, kind):
        def put(query, parts):
            assert _rows(query, parts) <= self._true_rows, "a store was given a torn copy"
            kind.put(store, query, parts)

        (store := kind()).put = put
        return store


def _rows(query, parts):
    pairs = ((form, *pair) for form, rows in parts for pair in zip(query.hashes, rows, strict=True))
    return {(form.part, block_hash, row.tobytes()) for form, block_hash, row in pairs}
