"""Files, images and parts of unknown kinds, in each dialect: read, or else replaced by a note."""

import asyncio
import base64
import json
import signal
import subprocess

import pytest

from cluster.errors import RequestError
from serving.core import documents
from serving.core.documents import DocumentReader, KnownPdfs
from serving.core.threads import in_thread
from tests.support.dialects import Prompts, say, step, text
from tests.support.pdfs import pdf
from tests.support.templates import TEMPLATES

DIALECTS = "chat", "messages", "responses"
BLOB = base64.b64encode(bytes(range(256))).decode()
REMOTE = "http://127.0.0.1:9/a"


@pytest.fixture(scope="module")
def prompts(tiny_model):
    return Prompts(tiny_model, TEMPLATES["shows everything"])


def encoded(data):
    return base64.b64encode(data).decode()


def file(dialect, data, kind="application/pdf"):
    if dialect == "messages":
        source = {"type": "base64", "media_type": kind, "data": encoded(data)}
        return {"type": "document", "source": source}
    fields = {"filename": "a", "file_data": f"data:{kind};base64,{encoded(data)}"}
    return (
        {"type": "file", "file": fields} if dialect == "chat" else {"type": "input_file"} | fields
    )


UNUSABLE = {
    "chat": [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BLOB}"}},
        {"type": "image_url", "image_url": {"url": REMOTE}},
        {"type": "input_audio", "input_audio": {"data": BLOB, "format": "wav"}},
        {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{BLOB}"}},
        {"type": "file", "file": {"file_id": "file-1"}},
    ],
    "messages": [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BLOB}},
        {"type": "image", "source": {"type": "url", "url": REMOTE}},
        {"type": "image", "source": {"type": "file", "file_id": "file_1"}},
        {"type": "image", "data": BLOB, "mimeType": "image/png"},
        {"type": "document", "source": {"type": "url", "url": REMOTE}},
        {"type": "document", "source": {"type": "file", "file_id": "file_1"}},
        {"type": "container_upload", "file_id": "file_1"},
        {"type": "browser_state", "tabs": []},
    ],
    "responses": [
        {"type": "input_image", "image_url": f"data:image/png;base64,{BLOB}"},
        {"type": "input_image", "file_id": "file-1"},
        {"type": "input_file", "file_url": REMOTE},
        {"type": "input_file", "file_id": "file-1"},
        {"type": "input_audio", "audio_url": f"data:audio/wav;base64,{BLOB}"},
    ],
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_what_the_model_cannot_take_is_a_note_unless_a_user_has_just_sent_it(prompts, dialect):
    prompt = getattr(prompts, dialect)
    files = file(dialect, b"%PDF-1.7 cut"), file(dialect, bytes(range(256)), "application/zip")
    for part in *UNUSABLE[dialect], *files, {"type": "hologram", "rays": [BLOB]}:
        parts = [text("before"), part, text("after")]
        for history in (
            [say("user", "U"), *step(dialect, parts)],
            [say("user", "U"), *step(dialect, "done"), say("user", parts)],
            [say("user", parts), say("assistant", "A"), say("user", "U")],
            [say("user", parts), say("user", "Never mind")],
        ):
            note = prompt(history).partition("before\n")[2].partition("\nafter")[0]
            assert note[0] + note[-1] == "[]" and len(note) < 120, part
        for ending in [], [say("system", "S")]:
            with pytest.raises(RequestError, match=r"no images|cannot be used|not a part of type"):
                prompt([say("user", "U"), say("assistant", "A"), say("user", parts), *ending])


@pytest.fixture
def started(monkeypatch):
    """The processes that a test has started."""
    children, start = [], subprocess.Popen

    def recorded(*args, **options):
        children.append(start(*args, **options))
        return children[-1]

    monkeypatch.setattr(subprocess, "Popen", recorded)
    return children


def test_a_pdf_is_read_once_and_its_text_is_shown_in_every_dialect(prompts, started):
    data = pdf("High water at 6", "", "Low at noon")
    right = "[Page 1]\nHigh water at 6\n\n[Page 2: no text]\n\n[Page 3]\nLow at noon"
    for dialect in DIALECTS:
        parts = [file(dialect, data)]
        assert right in getattr(prompts, dialect)([say("user", parts)])
        assert right in getattr(prompts, dialect)([say("user", "U"), *step(dialect, parts)])
    as_image = {"type": "image_url", "image_url": f"data:application/pdf;base64,{encoded(data)}"}
    assert right in prompts.chat([say("user", [as_image])]) and len(started) == 1


def test_the_ai_sdk_s_parts_inside_a_result_s_text(prompts):
    def shown(*parts):
        result = json.dumps(parts, separators=(",", ":"))
        return prompts.chat([say("user", "U"), *step("chat", result)])

    image = {"type": "image-data", "data": BLOB, "mediaType": "image/png"}
    assert "[tool]Saw\n[An image was left out" in shown(text("Saw"), image)
    assert BLOB in shown(image, {"type": "of the tool's own"})


def read(data, reader=None):
    return (reader or DocumentReader(KnownPdfs())).read(encoded(data))


def test_a_pdf_as_people_save_it():
    locked_for_printing = pdf("Tide", user_password="", owner_password="x", algorithm="AES-128")
    assert read(locked_for_printing).text == read(b"\r\n" + pdf("Tide")).text == "[Page 1]\nTide"
    assert read(pdf("Tide", user_password="x")).problem == "it needs a password"
    assert read(pdf("")).problem == "its pages have no text"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_of_text_is_shown(prompts, encoding):
    part = file("responses", "Café: %PDF-1.7".encode(encoding), "text/plain")
    assert "]\nCafé: %PDF-1.7[" in prompts.responses([say("user", [part])])


@pytest.mark.parametrize(
    ("limit", "value", "repeat", "words"),
    [
        ("MOST_CPU_S", 1, 500_000, "takes over 1 s"),
        ("MOST_MEMORY_BYTES", 128 << 20, 2_000_000, "too much memory"),
        ("MOST_CHARACTERS", 100, 100, "more than 100 characters"),
    ],
)
def test_a_pdf_past_a_limit_is_given_up(monkeypatch, limit, value, repeat, words):
    monkeypatch.setattr(documents, limit, value)
    assert words in read(pdf("a", repeat=repeat)).problem


@pytest.mark.parametrize("limit", ["MOST_PDFS", "MOST_REQUEST_S", "MOST_REQUEST_CHARACTERS"])
def test_a_request_s_pdfs_share_its_limits(monkeypatch, limit):
    read(pdf("a"), reader := DocumentReader(KnownPdfs()))
    monkeypatch.setattr(documents, limit, 0.001)
    with pytest.raises(RequestError, match=r"request.* 0\.001 "):
        read(pdf("b"), reader)


def test_reading_ends_when_the_client_leaves(started):
    async def leave():
        reading = asyncio.create_task(in_thread(0, read, pdf("a", repeat=500_000)))
        while not started:
            await asyncio.sleep(0.01)
        reading.cancel()

    asyncio.run(leave())
    assert started[0].wait() == -signal.SIGKILL


def test_the_pdfs_that_are_remembered_are_bounded(monkeypatch):
    monkeypatch.setattr(documents, "_REMEMBERED_CHARACTERS", 10)
    known = KnownPdfs()
    for digest in b"a", b"b", b"a", b"c":
        known.get(digest) or known.put(digest, documents.Document("12345"))
    assert [bool(known.get(digest)) for digest in (b"a", b"b", b"c")] == [True, False, True]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_result_that_was_cut_inside_a_character_is_accepted(prompts, dialect):
    history = [say("user", "U"), *step(dialect, "cut \ud83d", thought="\ude00")]
    assert "cut \ufffd" in getattr(prompts, dialect)(history)
    with pytest.raises(RequestError, match="surrogate"):
        getattr(prompts, dialect)([say("user", "\ud83d")])
