"""What large images in small files cost other clients: `python -m benchmarks.pictures`."""

import argparse
import base64
import contextlib
import http.client
import io
import json
import select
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


def used_s(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def wait_until_idle(processes: list[psutil.Process]) -> None:
    for _ in range(_PATIENCE_S):
        before_s = used_s(processes)
        time.sleep(1)
        if used_s(processes) - before_s < _IDLE_SHARE:
            return


def leave_after(port: int, bodies: list[bytes], stay_s: float) -> int:
    """Returns how many had no byte of an answer by then."""
    with contextlib.ExitStack() as stack:
        clients = [http.client.HTTPConnection("127.0.0.1", port) for _ in bodies]
        for client, body in zip(clients, bodies, strict=True):
            client.request("POST", CHAT, body, {"Content-Type": "application/json"})
            stack.callback(client.close)
        time.sleep(stay_s)
        return len(clients) - len(select.select([one.sock for one in clients], [], [], 0)[0])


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
            unanswered = leave_after(port, bodies, stay_s)
            start_s, answer = used_s(ours), timed(port, chat([]))
            wait_until_idle(ours)
            print(
                f"Four chats leave after {stay_s:g} s, {unanswered} unanswered: 'hi' gets {answer},"
                f" and the server is idle after {used_s(ours) - start_s:.1f} s of CPU time.",
                flush=True,
            )


if __name__ == "__main__":
    main()
