"""The arithmetic behind the published figures."""

import json
import socket

import pytest

from benchmarks import chart, limits, overhead, speed_report
from benchmarks.processes import ThreadTime, Usage
from benchmarks.rows import ROWS
from benchmarks.slow_wire import SlowWire
from benchmarks.workloads import WORKLOADS
from cluster.engine_status import BatchTrace
from cluster.messages import AttentionShape, Span
from cluster.plan.description import LayerDescription, ModelDescription, Packing
from cluster.plan.splits.split import LayerRange
from serving.monitoring.trace import chrome_trace


@pytest.mark.parametrize(
    ("name", "prompt_tokens", "expected"),
    [("solo", 30, 41.7), ("crowd", 30, 174.9), ("long", 970, 260.6)],
)
def test_the_limits_of_a_360m_model(name, prompt_tokens, expected):
    layer, head = LayerDescription(9_832_320, AttentionShape(15, 5, 64, 0.125)), 47_185_920
    model = ModelDescription((layer,) * 32, head, head, head, 2, 960, 49_152, 8192)
    terms = limits.Machine(32e9, 175e9, 1, 1), model, "exact", WORKLOADS[name], prompt_tokens
    assert limits.tokens_per_second(*terms) == pytest.approx(expected, rel=0.005)


def test_a_decode_reads_only_the_packed_bytes_of_the_chosen_experts():
    packed = {"packed": Packing(900, 300), "packed_experts": Packing(800, 200)}
    layer = LayerDescription(1000, None, expert_parameters=800, chosen_share=0.25, **packed)
    model = ModelDescription((layer,), 0, 0, 0, 2, 1, 1, 1)
    bound_by_memory, by_arithmetic = limits.Machine(350, 1, 1e9, 1), limits.Machine(1e9, 1, 800, 1)
    for machine in bound_by_memory, by_arithmetic:
        rate = limits.tokens_per_second(machine, model, "int8", WORKLOADS["solo"], 1)
        assert rate == pytest.approx(1)


def test_a_stage_with_two_ranges_has_one_track_and_overlaps_are_counted_once():
    ranges = [LayerRange(stage=stage, start=i, end=i + 1) for i, stage in enumerate((0, 1, 0))]
    times = [(0, 1), (1, 2), (2, 3)], [(4, 5), (5, 8), (8, 9)], [(5, 7), (8, 10), (10, 11)]
    trips = [BatchTrace(0, 1, 1, 0, 0, [Span(*span) for span in spans], ranges) for spans in times]
    spans = overhead.work_spans(chrome_trace(trips), since_s=4)
    assert spans == {0: [(4, 5), (5, 7), (8, 9), (10, 11)], 1: [(5, 8), (8, 10)]}
    assert overhead.overlap_s(spans) == 3


def test_only_time_on_a_core_within_a_span_counts_as_computing():
    before = Usage(0, {1: 5, 2: 1}, {1: {10: ThreadTime(4, 3), 11: ThreadTime(1, 0)}})
    threads = {1: {10: ThreadTime(12, 5), 11: ThreadTime(2.5, 0)}}
    usage = Usage(10, {1: 14.5, 2: 3, 3: 0.5}, threads).since(before)
    stage, titles = {"pids": [1], "stage": 0, "threads": 1}, {2: "ray::ServeReplica:stagecoach"}
    # Of 8 s on a core, 7 s are the span's: it lasted 9 s, and the thread queued for 2.
    parts = overhead.overhead_s(usage, [stage], {0: [(0, 9)]}, titles)
    assert list(parts.values()) == [1, 1.5, 2, 0.5]
    assert usage.cores == 1.2


def test_a_partial_run_keeps_the_other_rows_of_the_same_model(tmp_path):
    def rows_after(model, **rows):
        figures = {"model": model, "cores": 2, "rows": rows}
        speed_report.save(figures, tmp_path / "speed.json", order=["solo", "long"])
        return json.loads((tmp_path / "speed.json").read_text())["rows"]

    rows_after("a", solo=1, long=2)
    assert rows_after("a", long=3) == {"solo": 1, "long": 3}
    assert rows_after("b", long=4) == {"long": 4}


def test_the_chart_draws_the_median_ratio_to_the_scale_of_the_faster_peer():
    rounds = [
        {"ours": ours, "theirs": theirs, "peers": {"llama.cpp": 9, "OpenVINO": theirs}}
        for ours, theirs in ((30, 20), (20, 20), (20, 10))
    ]
    row = {"server": ROWS["single-int8-solo"][0].label, "workload": "solo"}
    svg = chart.draw({"model": "a/b", "cores": 2, "rows": {"int8": row | {"rounds": rounds}}})
    bar, [level] = svg.findall("rect")[1], svg.findall("line")
    left = float(bar.get("x"))
    unit = float(level.get("x1")) - left
    assert float(bar.get("width")) == 1.5 * unit
    assert {"1 stage, int8, solo", "20.0 against 20.0 (OpenVINO)"} <= set(svg.itertext())


def test_a_slow_wire_keeps_packets_whole_and_in_order_both_ways():
    (one, near), (far, other) = (socket.socketpair(type=socket.SOCK_DGRAM) for _ in range(2))
    with one, near, far, other:
        wire = SlowWire(near.fileno(), far.fileno())
        wire.delay_s = 0.01
        wire.start()
        for sender, receiver in ((one, other), (other, one)):
            packets = [bytes([size]) * size for size in range(1, 5)]
            for packet in packets:
                sender.send(packet)
            assert [receiver.recv(99) for _ in packets] == packets
        wire.close()
