"""What a block's hash covers, and that a store keeps under it nothing but that block."""

import numpy as np
import pytest

from cluster.checkpoint.identity import Identity
from cluster.checkpoint.source import ModelSource
from cluster.config import load_settings
from cluster.disk.memo import Content
from cluster.engine.copy_index import CopyIndex
from cluster.engine.intake import request_for
from cluster.engine.prefix_cache import PrefixCache
from cluster.engine_client import Steering, Submission
from cluster.errors import PipelineError
from cluster.kv_messages import KVData, KVForm, KVQuery, Pool
from cluster.messages import BLOCK_TOKENS, Sampling
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.worker.mirror_store import MirrorStore
from cluster.runtime.worker.shard_table import ShardTable

FORM = KVForm((0, 0), range(1))


def first_hash(name="m", weights="1", config="1", tokenizer="1", salt="", private=False, **given):
    small = {"config.json": Content(1, config), "tokenizer.json": Content(1, tokenizer)}
    source = ModelSource(name, None, identity=Identity(small, {"w": Content(1, weights)}))
    scope = ModelInfo(source, None).kv_scope(load_settings(name, **given).pipeline)
    plain = Sampling(), (), Steering(), None, (), None
    asked = Submission(1, [7] * BLOCK_TOKENS, 99, *plain, salt, 0)
    hashes = request_for(asked, None, scope).block_hashes
    return (hashes.under(b"1") if private else hashes).within(asked.prompt, BLOCK_TOKENS)[0]


def test_whatever_changes_a_blocks_kv_changes_its_hash():
    changes = [
        {}, {"weights": "2"}, {"config": "2"}, {"salt": "a"}, {"dtype": "bfloat16"},
        {"quantize": "int8"}, {"quantize": "int8", "activations": "int8"}, {"kv_dtype": "int8"},
        {"draft": "mtp"},
    ]  # fmt: skip
    hashes = {first_hash(**one, private=private) for one in changes for private in (False, True)}
    assert len(hashes) == 2 * len(changes)


def test_a_name_a_split_or_a_size_does_not():
    same = {"name": "other", "tokenizer": "2", "draft": "ngram", "stages": 3, "max_model_len": 64}
    assert first_hash(**same) == first_hash()


class Copying:
    """One rank's cache, its index and its mirror. A block's content is a single byte."""

    def __init__(self):
        self.index, self.table = CopyIndex(), ShardTable(MirrorStore)
        self.index.follow(caches := [PrefixCache(9) for _ in Pool])
        self.cache, self.shard, self.pool = caches[Pool.MAIN], self.index.new_shard(), {}

    def compute(self, block_hash, block):
        self.pool[block] = block_hash[0]
        self.cache.add(block_hash, block)
        self.cache.make_idle(block, True)
        self.index.added(Pool.MAIN, block_hash)

    def order(self):
        return self.index.next_order(self.shard, [9] * len(Pool))

    def carry_out(self, order):
        self.table.begin(order, [order.receipt.shard])
        rows = np.array([self.pool[block] for block in order.query.blocks], np.uint8)[:, None]
        self.table.stage(order, [KVData(FORM, rows)])

    def copy(self, order=None):
        self.carry_out(order := order or self.order())
        self.index.complete(self.shard, order)

    def kept(self):
        blocks = self.table.accept(self.shard.receipt).store.blocks
        return {block_hash: bytes(block) for (_, block_hash), block in blocks.items()}


def test_a_block_that_was_overwritten_during_its_copy_is_copied_again_and_the_rest_are_kept():
    copying = Copying()
    copying.compute(b"a", 0)
    copying.compute(b"b", 1)
    order = copying.order()
    copying.compute(b"c", copying.cache.evict())
    copying.compute(b"a", 2)
    copying.copy(order)
    assert copying.kept() == {b"b": b"b"}
    assert not copying.index.has([copying.shard], Pool.MAIN, b"a")
    copying.copy()
    assert copying.kept() == {one: one for one in (b"a", b"b", b"c")}


def test_an_order_that_the_engine_gave_up_leaves_nothing():
    copying = Copying()
    copying.compute(b"a", 0)
    copying.carry_out(copying.order())
    assert copying.kept() == {}
    with pytest.raises(PipelineError, match="lacks a block"):
        copying.table.accept(copying.shard.receipt).store.get(KVQuery(Pool.MAIN, [b"a"], [0]))


def test_a_late_order_drops_no_block_that_has_been_copied_again():
    copying = Copying()
    copying.compute(b"a", 0)
    copying.copy()
    copying.compute(b"a", copying.cache.evict())
    late = copying.order()
    copying.copy()
    assert late.dropped and copying.kept() == {b"a": b"a"}
    copying.carry_out(late)
    assert copying.kept() == {b"a": b"a"}
