"""What crosses a socket: typed messages, and their order."""

import math
import pickle
import random

import msgspec
import pytest

from cluster.messages import Batch, BatchResult, Chunk, LogitsEdits, Sample, Sampling, Scoring, Span
from cluster.runtime.transport import messages
from cluster.runtime.transport.ordering import ReorderBuffer
from cluster.runtime.transport.peer import decoder, encoder

encode, decode = encoder.encode, messages.STEP_MESSAGES.decode
MASK = bytes(range(256)) * 75  # For a vocabulary of 153,600.


def random_chunk(draw):
    edits = LogitsEdits({5: 1.5}, b"\1\0\0\0", 1.2, {7: -math.inf}, draw.choice([None, MASK]), 0.1)
    seed = draw.choice([0, -(2**63), 2**64 - 1])
    sampling = Sampling(0.7, 0.9, 5, seed, draw.choice([None, 3]), draw.choice([None, edits]), 127)
    return Chunk(
        draw.choices(range(200_000), k=draw.randint(1, 50)),
        draw.randrange(100_000),
        draw.choices(range(10**6), k=draw.randint(1, 3200)),
        draw.choice([None, sampling]),
        draw.choice([None, 3]),
        draw.choice([None, Scoring(2, [4, 5], 1)]),
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_batch_arrives_whole_at_the_last_stage_and_without_its_masks_elsewhere(seed):
    draw = random.Random(seed)
    batch = Batch(9, [random_chunk(draw) for _ in range(draw.randint(1, 6))])
    message, edits = messages.split_edits(batch)
    encoded = encode(message)
    assert MASK not in encoded
    arrived = decode(encoded)
    chunks = arrived.batch.chunks
    assert not any(chunk.sampling and chunk.sampling.logits_edits for chunk in chunks)
    assert (arrived.position, arrived.has_edits) == (0, edits is not None)
    if edits:
        chunks = messages.with_edits(chunks, decode(encode(edits)).edits)
    assert Batch(arrived.batch.id, chunks) == batch


def test_results_arrive_whole():
    samples = [Sample(3, -0.25, ((3, -0.25), (4, -9999.0))), Sample(-1, error="é")]
    results = [BatchResult(1, samples, None, [Span(1.5, 2.5, 7)]), BatchResult(2, error="no")]
    assert decoder(list[BatchResult]).decode(encode(results)) == results


@pytest.mark.parametrize(
    "encoded",
    [pickle.dumps(Batch(0, [])), encode([0, 0, [0, [[["x"], 0, [0], None]]]]), b""],
)
def test_anything_else_is_refused(encoded):
    with pytest.raises(msgspec.DecodeError):
        decode(encoded)


def test_each_choice_of_a_seed_keeps_the_draws_that_it_had_when_released():
    assert Sampling(seed=3, choice=1).draw_seed == 385


def test_batches_that_overtake_wait_their_turn():
    buffer = ReorderBuffer()
    assert [list(buffer.admit(n, n)) for n in (2, 0, 3, 1)] == [[], [0], [], [1, 2, 3]]
    assert list(buffer.admit(2, "sent again")) == [] and not buffer._early
