"""What a hop costs on each link, between real stages: `python -m benchmarks.links`."""

import statistics
import tempfile

from cluster.runtime.connection import connected
from serving import LLM
from tests import tiny

HIDDEN = 1024
ROWS = (1, 8, 64, 256)


def hops_ms(model: str, link: str) -> list[float]:
    """From the end of one stage's step to the start of the next's, with nothing else in flight."""
    medians = []
    with LLM(model, stages=2, link=link, spares=0, max_num_batched_tokens=max(ROWS)) as llm:
        timeline = llm._local.pipeline.timeline
        for rows in ROWS:
            timeline.clear()
            for _ in range(100):
                llm.generate([1] * rows, max_tokens=1)
            spans = [trip.spans for trip in timeline]
            medians.append(1e3 * statistics.median(b.start_s - a.end_s for a, b in spans))
    return medians


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, connected("local"):
        model = tiny.save_model(folder, hidden_size=HIDDEN, num_hidden_layers=2)
        ray, collective = hops_ms(model, "ray"), hops_ms(model, "collective")
    print("| Tokens | Bytes | `ray` | `collective` (Gloo) | Ratio |\n" + "|---" * 5 + "|")
    for rows, a, b in zip(ROWS, ray, collective, strict=True):
        print(f"| {rows} | {4 * HIDDEN * rows:,} | {a:.2f} ms | {b:.2f} ms | {b / a:.2f} |")
