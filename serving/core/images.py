"""Check the images of a request, and find the tokens that each one takes in a prompt."""

import base64
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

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
    def __init__(self, model: ModelInfo, most: int) -> None:
        self._model, self._most, self._lock = model, most, threading.Lock()
        self._processor: ImageProcessor | None = None
        self._known = OrderedDict[bytes, tuple[str, int, int]]()

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image."""
        return self._loaded().placeholder

    def read(self, urls: list[str], context: int | None) -> list[CheckedImage]:
        images = []
        for number, image in enumerate(self.check(urls, context), 1):
            if isinstance(image, UnusableImage):
                raise image.refusal(number)
            images.append(image)
        return images

    def check(self, urls: list[str], context: int | None) -> Iterator[CheckedImage | UnusableImage]:
        """One for each URL. Too many images, for the limit or the context, are an error."""
        if not self._model.description.encoder:
            yield from [UnusableImage("model", self._model.why_no_images)] * len(urls)
            return
        if len(urls) > self._most:
            raise _refusal(f"a request may have {self._most} images, not {len(urls)}")
        tokens = 0
        for url in urls:
            image = self._image_at(url)
            tokens += image.tokens if isinstance(image, CheckedImage) else 0
            if context and tokens > context:
                raise ContextLengthError.of(context, tokens, "at least {} tokens", "messages")
            yield image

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

    def _image_at(self, url: str) -> CheckedImage | UnusableImage:
        header, _, encoded = url.partition(",")
        if header[:5].lower() != "data:" or not header.lower().endswith(";base64"):
            problem = "this server fetches no URL, so send it as data:image/png;base64,..."
            return UnusableImage("url", problem)
        if len(encoded) * 3 // 4 > MOST_BYTES:
            return UnusableImage("limit", f"it has more than {MOST_BYTES} bytes")
        try:
            return self._checked(base64.b64decode(encoded))
        except ModelError as error:
            return UnusableImage("model", str(error))
        except RequestError as error:
            return UnusableImage("limit", str(error))
        except Exception as error:  # Pillow and the processors raise many kinds.
            return UnusableImage("file", f"{one_line(error):.300}")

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


def _check_pixels(data: bytes) -> None:
    from PIL import Image

    from cluster.model.hf.image_processor import IMAGE_FORMATS, open_image

    try:
        width, height = open_image(data).size
    except Image.UnidentifiedImageError:
        raise ValueError(f"its format is not one of {', '.join(IMAGE_FORMATS)}") from None
    if width * height > MOST_PIXELS:
        raise RequestError(f"it has {width} by {height} pixels, which is more than {MOST_PIXELS}")


def _refusal(problem: str) -> RequestError:
    return RequestError(problem, "messages")
