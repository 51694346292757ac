"""What a hop costs on each link, between real stages: `python -m benchmarks.links`."""

import statistics
import tempfile

from cluster.runtime.ray_env.connect import connected
from serving import LLM
from tests.support import tiny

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
        columns = [hops_ms(model, link) for link in ("auto", "ray", "collective")]
    print("| Tokens | Bytes | `socket` | `ray` | `collective` (Gloo) |\n" + "|---" * 5 + "|")
    for rows, (socket, *others) in zip(ROWS, zip(*columns, strict=True), strict=True):
        cells = " | ".join(f"{ms:.2f} ms ({ms / socket:.1f}x)" for ms in others)
        print(f"| {rows} | {4 * HIDDEN * rows:,} | {socket:.2f} ms | {cells} |")
