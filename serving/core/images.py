"""Check the images of a request, and find the tokens that each one takes in a prompt."""

import base64
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from cluster.engine_client import PromptImage
from cluster.errors import ContextLengthError, ModelError, RequestError, one_line
from serving.core.threads import LARGE, checkpoint, costing

if TYPE_CHECKING:
    from cluster.model.hf.image_processor import ImageProcessor

MOST_BYTES = 20 << 20
_PIXELS_PER_CHARACTER = 8  # As work. A 4K screenshot is `LARGE`, and a photograph `HUGE`.
_REMEMBERED = 1024  # An agent sends all its screenshots again in every turn.

_Found = tuple[str, int, int, int]  # The last fields of a `CheckedImage`.


class CheckedImage(NamedTuple):
    digest: bytes
    data: bytes
    text: str  # These three are as in `Prepared`.
    tokens: int
    columns: int
    cost: int  # As in `Picture`.


class UnusableImage(NamedTuple):
    # The model takes none, it is past a stated limit, it would need fetching, or it is unreadable.
    cause: Literal["model", "limit", "url", "file"]
    reason: str

    def refusal(self, number: int) -> RequestError:
        """`number` counts a request's images from 1."""
        if self.cause == "model":
            return _refusal(f"this model takes no images, since {self.reason}")
        return _refusal(f"image {number} cannot be used: {self.reason}")


class ImageReader:
    def __init__(self, folder: Path, most: int, why_none: str | None = None) -> None:
        self._folder, self._most, self._why_none = folder, most, why_none
        self._remembering = threading.Lock()
        self._processor: ImageProcessor | None = None
        self._known = OrderedDict[bytes, _Found | UnusableImage]()
        self._layout = lru_cache(_REMEMBERED)(self._layout_of)  # Screenshots share a size.

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image."""
        return self._loaded().placeholder

    def check(self, urls: list[str], context: int | None) -> Iterator[CheckedImage | UnusableImage]:
        """One for each URL. Too many images, for the limit or the context, are an error."""
        if self._why_none:
            yield from [UnusableImage("model", self._why_none)] * len(urls)
            return
        if len(urls) > self._most:
            raise _refusal(f"a request may have {self._most} images, not {len(urls)}")
        tokens = 0
        for url in urls:
            checkpoint()
            image = self._image_at(url)
            tokens += image.tokens if isinstance(image, CheckedImage) else 0
            if context and tokens > context:
                raise ContextLengthError.of(context, tokens, "at least {} tokens", "messages")
            yield image

    def place(self, images: list[CheckedImage], token_ids: list[int]) -> list[PromptImage]:
        marker = self._spec.config.image_token_id
        positions, placed = [at for at, token in enumerate(token_ids) if token == marker], []
        if len(positions) != sum(image.tokens for image in images):
            raise _refusal("the model's tokenizer and its image processor disagree")
        sees_all = self._spec.bidirectional != "none"
        for digest, data, _, tokens, columns, cost in images:
            own, positions = positions[:tokens], positions[tokens:]
            placed.append(PromptImage(digest, data, own, columns, cost, sees_all))
        return placed

    @property
    def token_id(self) -> int:
        self._loaded()
        return self._spec.config.image_token_id

    def _image_at(self, url: str) -> CheckedImage | UnusableImage:
        header, _, encoded = url.partition(",")
        if header[:5].lower() != "data:" or not header.lower().endswith(";base64"):
            problem = "this server fetches no URL, so send it as data:image/png;base64,..."
            return UnusableImage("url", problem)
        if len(encoded) * 3 // 4 > MOST_BYTES:
            return UnusableImage("limit", f"it has more than {MOST_BYTES} bytes")
        try:
            data = base64.b64decode(encoded)
        except ValueError as error:
            return UnusableImage("file", one_line(error))
        digest = hashlib.sha256(data).digest()
        found = self._known.get(digest) or self._examined(data)
        with self._remembering:
            self._known[digest] = found
            self._known.move_to_end(digest)
            if len(self._known) > _REMEMBERED:
                self._known.popitem(last=False)
        return found if isinstance(found, UnusableImage) else CheckedImage(digest, data, *found)

    def _examined(self, data: bytes) -> _Found | UnusableImage:
        """All of it is decoded, so that a broken file never reaches the first stage."""
        from cluster.model.pictures.picture import Picture

        try:
            picture = Picture(data)
            # A processor may enlarge the smallest image to millions of pixels.
            with costing(max(LARGE, picture.cost // _PIXELS_PER_CHARACTER)):
                size = picture.shown().size
                checkpoint()
                text, tokens, columns = self._layout(size)
        except ModelError as error:
            return UnusableImage("model", str(error))
        except RequestError as error:
            return UnusableImage("limit", str(error))
        except Exception as error:  # Pillow and the processors raise many kinds.
            return UnusableImage("file", f"{one_line(error):.300}")
        if not tokens:
            return UnusableImage("file", "it is too small")
        return text, tokens, columns, picture.cost

    def _layout_of(self, size: tuple[int, int]) -> tuple[str, int, int]:
        from PIL import Image

        return self._loaded().prepare(Image.new("RGB", size))[:3]

    def _loaded(self) -> "ImageProcessor":
        from cluster.model.hf.families import read_family
        from cluster.model.hf.image_processor import processor_for
        from cluster.model.hf.vision import VisionSpec

        if not self._processor:
            self._spec = VisionSpec.of(self._folder, read_family(self._folder))
            self._processor = processor_for(self._folder, self._spec.config)
        return self._processor


def _refusal(problem: str) -> RequestError:
    return RequestError(problem, "messages")
