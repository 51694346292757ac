"""Schedules, partitions and recompute marks."""

import random

import pytest

from cluster import PipelineSchedule, PipelineStage
from cluster.config import load_settings
from cluster.errors import ConfigError
from cluster.plan.splits.split import given_ranges, ranges_from_counts, settings_for
from cluster.training.recompute import partition_of


def partition(layers, /, **given):
    settings = load_settings("m", **given)
    ranges = given_ranges(settings.split, layers, settings.split.stage_count)
    return partition_of(settings.split, ranges)


def drawn(layers, /, **given):
    """Each chunk as a string: E for the embedding, O for the output, and numbers for layers."""
    letters = {"embedding": "E", "output": "O", "layer": "", "mtp": "m"}
    return [
        [" ".join(f"{letters[e.kind]}{'' if e.number is None else e.number}" for e in c) for c in s]
        for s in partition(layers, **given)
    ]


def marks(layers, /, **given):
    entries = [entry for stage in partition(layers, **given) for chunk in stage for entry in chunk]
    numbered = sorted((e.number, e.recompute[0]) for e in entries if e.number is not None)
    return "".join(letter for _, letter in numbered)


def test_a_schedule_in_any_order():
    schedule = PipelineSchedule({"b": (16, 32), "a": (0, 16)}, 32)
    assert schedule.stages == [
        PipelineStage("a", 0, 16, has_embedding=True, has_lm_head=False),
        PipelineStage("b", 16, 32, has_embedding=False, has_lm_head=True),
    ]
    assert (schedule.num_stages, schedule.output_node) == (2, "b")
    assert [schedule.stage_for_layer(i).node_id for i in (0, 15, 16, 31)] == list("aabb")
    assert schedule.stage_for_layer(32) is None and schedule.stage_for_layer(-1) is None


@pytest.mark.parametrize(
    ("assignments", "words"),
    [
        ({"a": (0, 10), "b": (12, 32)}, "gap: no node has layers 10 to 11"),
        ({"a": (1, 32)}, "gap: no node has layer 0"),
        ({"a": (0, 30)}, "gap: no node has layers 30 to 31"),
        ({}, "gap: no node has layers 0 to 31"),
        ({"a": (0, 20), "b": (16, 32)}, "a and b overlap on layers 16 to 19"),
        ({"a": (0, 32), "b": (7, 7)}, r"b has an empty range of layers, \(7, 7\)"),
        ({"a": (0, 33)}, "layers 0 to 32, but the model has layers 0 to 31"),
    ],
)
def test_a_broken_schedule_names_the_layers(assignments, words):
    with pytest.raises(ValueError, match=words):
        PipelineSchedule(assignments, 32)


def test_flat_offsets():
    assert drawn(10, offsets=[0, 1, 1, 0]) == [["E 0 1"], ["2 3 4"], ["5 6 7"], ["8 9 O"]]
    assert drawn(8, chunks=2, offsets=[3, -3]) == [["E 0 1 2", "3 4 5 6"], ["", "7 O"]]


def test_nested_offsets_are_by_chunk_and_then_stage():
    assert drawn(9, offsets=[[1, -1], [0, 1]]) == [["E 0 1 2", "4 5"], ["3", "6 7 8 O"]]


def test_interleaved_and_v_placement():
    assert drawn(8, stages=2, chunks=2) == [["E 0 1", "4 5"], ["2 3", "6 7 O"]]
    assert drawn(8, stages=2, placement="v") == [["E 0 1", "6 7 O"], ["2 3", "4 5"]]


def test_the_remainder_is_spread_and_not_dropped():
    assert drawn(7, stages=2, chunks=2) == [["E 0 1", "4 5"], ["2 3", "6 O"]]
    assert drawn(3, stages=2, chunks=2) == [["E 0", "2 O"], ["1", ""]]


def test_slots_that_count_and_slots_on_top():
    counted = {"count_embedding": True, "count_output": True}
    assert drawn(4, stages=2, **counted) == [["E 0 1"], ["2 3 O"]]
    assert drawn(7, stages=2, count_output=True) == [["E 0 1 2 3"], ["4 5 6 O"]]
    assert drawn(4, stages=2, mtp_layers=2, count_mtp=True) == [["E 0 1 2"], ["3 m4 m5 O"]]
    assert drawn(4, stages=2, mtp_layers=2, **counted) == [["E 0 1"], ["2 3 m4 m5 O"]]
    assert drawn(4, layers=[1, 3], mtp_layers=1) == [["E 0"], ["1 2 3 m4 O"]]
    assert drawn(4, offsets=[[-1, 1], [1, -1]]) == [["", "2 3 O"], ["E 0 1", ""]]


def test_modules_are_joined_chunk_by_chunk_in_the_stated_order():
    modules = [{"name": "vision", "layers": 3, "offsets": [2, -1]}, {"name": "language"}]
    [first], [second] = partition(4, stages=2, offsets=[-1, 1], modules=modules)
    assert [entry.module for entry in first] == ["vision"] * 5 + ["language"] * 2
    assert [(entry.module, entry.number) for entry in second[:3]] == [
        ("language", n) for n in (1, 2, 3)
    ]


@pytest.mark.parametrize(
    ("recompute", "expected"),
    [
        ({"full": True}, "ffffffff"),
        ({"selective": ["attention", "mlp"]}, "ssssssss"),
        ({"full": [3, 1]}, "fffnfnnn"),
        ({"full": [1, 0], "selective": [4, 2]}, "fssnsssn"),
        ({"full": [[0, 2], [1, 0]]}, "nnfffnnn"),
        ({"full": True, "ranges": [{"first": 6, "option": "selective"}]}, "nnnnnnss"),
    ],
)
def test_recompute_marks(recompute, expected):
    assert marks(8, stages=2, chunks=2, recompute=recompute) == expected


def test_recompute_ranges():
    ranges = [
        {"first": 0, "count": 2, "option": "full"},
        {"first": 3, "count": None, "option": "selective"},
    ]
    assert marks(5, layers=[2, 3], recompute={"ranges": ranges}) == "ffnss"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"offsets": [0, 0, 0, 0]}, "deal out 8 layers, but there are 10"),
        ({"offsets": [-6, 6]}, "chunk 0 of stage 0 with -1 layers"),
        ({"offsets": [-5, 5]}, "leaves stage 0 with no layer"),
        ({"offsets": [[1, 1], [0]]}, "offsets has 1 values, but there are 2 stages"),
        ({"offsets": [[0, 0]], "chunks": 2}, "1 lists, but there are 2 chunks"),
        ({"layers": [4, 4]}, "add up to 8, but the model has 10"),
        ({"stages": 11}, "cannot split 10 layers over 11 stages"),
        ({"layers": [4, 6], "recompute": {"full": [5, 0]}}, "marks 5 layers .* which has 4"),
        ({"layers": [4, 6], "recompute": {"full": [1]}}, "1 values, but there are 2 stages"),
        ({"layers": [10], "recompute": {"ranges": [{"first": 10, "option": "full"}]}}, "runs past"),
        ({"layers": [10], "recompute": {"ranges": [{"first": 1, "option": "full"}] * 2}}, "order"),
    ],
)
def test_nothing_is_dropped_silently(given, words):
    with pytest.raises(ConfigError, match=words):
        partition(10, **given)


def test_any_partition_holds_each_layer_once_and_can_be_stored():
    draw = random.Random(0)
    for _ in range(500):
        stages, chunks = draw.randint(1, 5), draw.randint(2, 4)
        layers = draw.randint(2 * stages * chunks, 60)
        placement = draw.choice(["v", "interleaved"]) if chunks == 2 else "interleaved"
        flags = {f"count_{name}": draw.random() < 0.5 for name in ("mtp", "embedding", "output")}
        settings = load_settings(
            "m", stages=stages, chunks=chunks, placement=placement, mtp_layers=1, **flags
        )
        ranges = given_ranges(settings.split, layers, stages)
        assert [layer for r in ranges for layer in range(r.start, r.end)] == list(range(layers))
        entries = [
            e for stage in partition_of(settings.split, ranges) for chunk in stage for e in chunk
        ]
        assert len(set(entries)) == len(entries) == layers + 3
        assert (
            given_ranges(load_settings("m", **settings_for(ranges)).split, layers, stages) == ranges
        )
    assert settings_for(ranges_from_counts([2, 3], 5)) == {"layers": (2, 3)}
