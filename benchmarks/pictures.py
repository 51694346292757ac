"""What large images in small files cost other clients: `python -m benchmarks.pictures`."""

import argparse
import base64
import contextlib
import http.client
import io
import json
import time
from pathlib import Path

import psutil
from PIL import Image

from benchmarks.launch import checkout_of, served
from benchmarks.processes import descendants, peak_bytes, titles
from benchmarks.stalls import send

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CHAT = "/v1/chat/completions"
_PATIENCE_S, _IDLE_SHARE = 60, 0.25


def chat(sizes: list[tuple[int, int]], **more: object) -> bytes:
    parts: list[dict] = [{"type": "text", "text": "hi"}]
    for size in sizes:
        Image.new("1", size).save(file := io.BytesIO(), "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        parts.append({"type": "image_url", "image_url": {"url": url}})
    messages = [{"role": "user", "content": parts}]
    return json.dumps({"messages": messages, "max_tokens": 1, **more}).encode()


def timed(port: int, body: bytes) -> str:
    start_s = time.perf_counter()
    return f"{send(port, CHAT, body)[0]} after {time.perf_counter() - start_s:.2f} s"


def used_until_idle(processes: list[psutil.Process]) -> float:
    """Seconds of CPU time."""

    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    start = last = used()
    for _ in range(_PATIENCE_S):
        time.sleep(1)
        if (now := used()) - last < _IDLE_SHARE:
            break
        last = now
    return now - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--commit", help="serve this commit's code")
    parser.add_argument("--stay", type=float, nargs="+", default=[2, 20], help="seconds, each")
    given = parser.parse_args()
    with (
        checkout_of(given.commit) if given.commit else contextlib.nullcontext() as folder,
        served(given.model, "--stages=2", "--address=local", "--spares=0", cwd=folder) as port,
    ):
        named = titles(descendants())
        [replica] = (pid for pid, title in named.items() if "ServeReplica" in title)
        ours = [psutil.Process(pid) for pid in named if pid == replica or "Worker" in named[pid]]
        send(port, CHAT, chat([]))
        print(f"Undisturbed, 'hi' gets {timed(port, chat([]))}.", flush=True)
        Path(f"/proc/{replica}/clear_refs").write_text("5")  # Resets the peak.
        before = peak_bytes(replica)
        answer = timed(port, chat([(1, 25_000_000)]))
        print(f"1 by 25,000,000: {answer}, {(peak_bytes(replica) - before) / 1e6:.0f} MB more.")
        widths = iter(range(5000, 0, -1))
        for stay_s in given.stay:
            bodies = [
                chat([(next(widths), 5000) for _ in range(7)], stream=n < 2) for n in range(4)
            ]
            with contextlib.ExitStack() as clients:
                for body in bodies:
                    client = http.client.HTTPConnection("127.0.0.1", port)
                    client.request("POST", CHAT, body, {"Content-Type": "application/json"})
                    clients.callback(client.close)
                time.sleep(stay_s)
            start = sum(sum(process.cpu_times()[:2]) for process in ours)
            answer = timed(port, chat([]))
            so_far = sum(sum(process.cpu_times()[:2]) for process in ours) - start
            print(
                f"Four chats leave after {stay_s:g} s: 'hi' gets {answer}, and the server uses "
                f"{so_far + used_until_idle(ours):.1f} s of CPU time until it is idle.",
                flush=True,
            )


if __name__ == "__main__":
    main()
