"""Check the images of a request, and find the tokens that each one takes in a prompt."""

import base64
import hashlib
import threading
from collections import OrderedDict
from typing import TYPE_CHECKING, NamedTuple

from cluster.engine.images import PromptImage, PromptImages
from cluster.errors import ContextLengthError, ModelError, RequestError, one_line
from cluster.runtime.model_info import ModelInfo

if TYPE_CHECKING:
    from cluster.model.hf.image_processor import ImageProcessor

MOST_BYTES, MOST_PIXELS = 20 << 20, 25_000_000
_REMEMBERED = 1024  # An agent sends all its screenshots again in every turn.


class CheckedImage(NamedTuple):
    digest: bytes
    data: bytes
    text: str  # These three are as in `Prepared`.
    tokens: int
    columns: int


class ImageReader:
    def __init__(self, model: ModelInfo, most: int) -> None:
        self._model, self._most, self._lock = model, most, threading.Lock()
        self._processor: ImageProcessor | None = None
        self._known = OrderedDict[bytes, tuple[str, int, int]]()

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image."""
        return self._loaded().placeholder

    def read(self, urls: list[str], context: int | None) -> list[CheckedImage]:
        if not self._model.description.encoder:
            raise _refusal(f"this model takes no images, since {self._model.why_no_images}")
        if len(urls) > self._most:
            raise _refusal(f"a request may have {self._most} images, not {len(urls)}")
        images, tokens = [], 0
        for number, url in enumerate(urls, 1):
            try:
                images.append(self._checked(_file_of(url)))
            except ModelError as error:
                raise _refusal(f"this model takes no images: {error}") from error
            except Exception as error:  # Pillow and the processors raise many kinds.
                raise _refusal(f"image {number} cannot be used: {one_line(error):.300}") from error
            if (tokens := tokens + images[-1].tokens) > (context or tokens):
                raise ContextLengthError.of(context or 0, tokens, "at least {} tokens", "messages")
        return images

    def place(self, images: list[CheckedImage], token_ids: list[int]) -> PromptImages:
        marker = self._spec.config.image_token_id
        positions, placed = [at for at, token in enumerate(token_ids) if token == marker], []
        if len(positions) != sum(image.tokens for image in images):
            raise _refusal("the model's tokenizer and its image processor disagree")
        for image in images:
            own, positions = positions[: image.tokens], positions[image.tokens :]
            placed.append(PromptImage(image.digest, image.data, own, image.columns))
        return PromptImages(placed, self._spec.bidirectional != "none")

    @property
    def token_id(self) -> int:
        self._loaded()
        return self._spec.config.image_token_id

    def _checked(self, data: bytes) -> CheckedImage:
        digest = hashlib.sha256(data).digest()
        if not (known := self._known.get(digest)):
            _check_pixels(data)
            processor = self._loaded()
            with self._lock:  # One at a time, which bounds the memory that pixels take.
                self._known[digest] = known = processor.prepare(data)[:3]
                if len(self._known) > _REMEMBERED:
                    self._known.popitem(last=False)
        if not known[1]:
            raise ValueError("it is too small")
        return CheckedImage(digest, data, *known)

    def _loaded(self) -> "ImageProcessor":
        from cluster.model.hf.families import read_family
        from cluster.model.hf.image_processor import processor_for
        from cluster.model.hf.vision import VisionSpec

        if not self._processor:
            self._spec = VisionSpec.of(folder := self._model.source.folder(), read_family(folder))
            self._processor = processor_for(folder, self._spec.config)
        return self._processor


def _file_of(url: str) -> bytes:
    header, _, encoded = url.partition(",")
    if header[:5].lower() != "data:" or not header.lower().endswith(";base64"):
        raise ValueError("this server fetches no URL, so send it as data:image/png;base64,...")
    if len(encoded) * 3 // 4 > MOST_BYTES:
        raise ValueError(f"it has more than {MOST_BYTES} bytes")
    return base64.b64decode(encoded)


def _check_pixels(data: bytes) -> None:
    from PIL import Image

    from cluster.model.hf.image_processor import IMAGE_FORMATS, open_image

    try:
        width, height = open_image(data).size
    except Image.UnidentifiedImageError:
        raise ValueError(f"its format is not one of {', '.join(IMAGE_FORMATS)}") from None
    if width * height > MOST_PIXELS:
        raise ValueError(f"it has {width} by {height} pixels, which is more than {MOST_PIXELS}")


def _refusal(problem: str) -> RequestError:
    return RequestError(problem, "messages")
