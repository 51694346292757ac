"""Turn the parts of a history's messages into text, with a mark for each image.

An agent cannot take anything out of its history, so a refusal would end its conversation for good.
What the model cannot take therefore becomes a note. Only in the message that a user has just sent
is it an error, since that user can send another.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cluster.errors import RequestError
from serving.core.chat.history import Message, Part
from serving.core.chat.image_parts import PART_BREAK, mark_of
from serving.core.chat.notes import left_out, note_on
from serving.core.documents import Document, DocumentReader, is_data_url
from serving.core.images import CheckedImage, ImageReader, UnusableImage
from serving.core.text.tokenizer import as_unicode, checked_unicode
from serving.core.threads import checkpoint

_DOCUMENT_URL = re.compile("data:(application/pdf|text/)", re.IGNORECASE)
_IMAGE_URL = re.compile("data:image/(?!svg)", re.IGNORECASE)


class _Image(NamedTuple):
    url: str


def as_text(
    history: list[Message],
    is_continued: bool,
    documents: DocumentReader,
    reader: ImageReader,
    context: int | None,
) -> tuple[list[Message], list[CheckedImage]]:
    """The history with text as each content, and the images that its marks number."""
    newest = _newest(history[:-1] if is_continued else history)
    contents = [
        [_piece(part, documents, at == newest) for part in message["content"]]
        for at, message in enumerate(history)
    ]
    urls = [piece.url for pieces in contents for piece in pieces if isinstance(piece, _Image)]
    checked = enumerate(reader.check(urls, context) if urls else (), 1)
    images: list[CheckedImage] = []

    def texts(pieces: list[str | _Image], is_new: bool) -> Iterator[str]:
        for piece in pieces:
            if isinstance(piece, str):
                yield checked_unicode(piece, "messages") if is_new else as_unicode(piece)
                continue
            number, image = next(checked)
            if not isinstance(image, UnusableImage):
                images.append(image)
                yield mark_of(len(images) - 1)
            elif is_new or image.cause == "limit":
                raise image.refusal(number)
            else:
                is_blind = image.cause == "model"
                yield left_out(
                    "An image", "the model takes no images" if is_blind else image.reason
                )

    shown = []
    for at, (message, pieces) in enumerate(zip(history, contents, strict=True)):
        known, own = len(images), list(texts(pieces, at == newest))
        shown.append(message | {"content": (PART_BREAK if len(images) > known else "\n").join(own)})
    return shown, images


def _newest(history: list[Message]) -> int | None:
    """Where a user has just spoken. Right after a result, agents pass on its files as a user."""
    turns = [(at, m["role"]) for at, m in enumerate(history) if m["role"] != "system"]
    before = next((role for _, role in reversed(turns) if role != "user"), None)
    return turns[-1][0] if turns and turns[-1][1] == "user" and before != "tool" else None


def _piece(part: Part, documents: DocumentReader, is_new: bool) -> str | _Image:
    kind = part.get("type")
    if isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
        return text
    checkpoint()
    if kind == "image_url":
        url = image.get("url") if isinstance(image := part.get(kind), Mapping) else image
        if not isinstance(url, str):
            raise RequestError("an image_url should have a url", "messages")
        return (
            _file({"file_data": url}, documents, is_new)
            if _DOCUMENT_URL.match(url)
            else _Image(url)
        )
    if kind == "file" and isinstance(file := part.get(kind), Mapping):
        return _file(file, documents, is_new)
    if is_new:
        problem = f"only text, images and files can be sent, not a part of type {kind!r:.40}"
        raise RequestError(problem, "messages")
    return note_on(part)


def _file(file: Part, documents: DocumentReader, is_new: bool) -> str | _Image:
    data, name = file.get("file_data"), f"{file.get('filename') or ''!s:.200}"
    if not isinstance(data, str) or (not is_data_url(data) and ":" in data[:10]):
        document = Document(problem="this server stores no files and fetches no URL")
    elif _IMAGE_URL.match(data):
        return _Image(data)
    else:
        document = documents.read(data)
    what = f"file {name}" if name else "file"
    if not document.problem:
        return f"[The text of the {what}]\n{document.text}"
    if is_new:
        raise RequestError(f"the {what} cannot be used: {document.problem}", "messages")
    return left_out(f"The {what}", document.problem)
