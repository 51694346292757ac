"""On every route, blocking work ends when Serve cancels a request whose client has left."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from cluster.model.pictures.picture import Picture
from serving.core import threads
from tests.integration.clients.scripted import Scripted
from tests.support import multimodal

URLS = [multimodal.url_of(Image.new("1", (3000 + number, 3000))) for number in range(7)]
CHAT = {"messages": [{"role": "user", "content": [
    {"type": "image_url", "image_url": {"url": url}} for url in URLS
]}]}  # fmt: skip
MESSAGES = {"max_tokens": 1, "messages": [{"role": "user", "content": [
    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url[22:]}}
    for url in URLS
]}]}  # fmt: skip
RESPONSES = {"input": [{"role": "user", "content": [
    {"type": "input_image", "image_url": url} for url in URLS
]}]}  # fmt: skip
STREAMING = {"/v1/chat/completions": CHAT, "/v1/messages": MESSAGES, "/v1/responses": RESPONSES}
ASKED = [(path, body | {"stream": s}) for path, body in STREAMING.items() for s in (False, True)]
ASKED += [("/tokenize", CHAT), ("/v1/messages/count_tokens", MESSAGES)]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


def test_chats_with_large_images_hold_up_no_other_and_end_with_their_clients(tmp_path, monkeypatch):
    (server := Scripted(multimodal.save(tmp_path, "qwen3_vl"))).says("hello")
    decoded, release = [], threading.Event()

    def slowly(picture):
        decoded.append(picture)
        release.wait(60)
        return Image.new("RGB", (16, 16))

    async def scene():
        tasks = [asyncio.create_task(server.send("POST", path, json=body)) for path, body in ASKED]
        await until(lambda: len(threads._LANES[2]._waiting) == len(ASKED) - 1 and decoded)
        hi = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
        assert (await server.send("POST", "/v1/chat/completions", json=hi)).status_code == 200
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await until(lambda: all(turn.cancelled() for turn in list(threads._LANES[2]._waiting)))
        release.set()
        await until(lambda: [lane._free for lane in threads._LANES] == [4, 2, 1])

    monkeypatch.setattr(Picture, "shown", slowly)
    with ThreadPoolExecutor() as pool:  # Playwright keeps an event loop on the main thread.
        pool.submit(asyncio.run, scene()).result()
    assert len(decoded) == 1
