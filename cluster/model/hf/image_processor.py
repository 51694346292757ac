"""From an image's pixels to the encoder's inputs and the prompt's text, as Transformers does it."""

import inspect
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from PIL import Image
from transformers import PreTrainedConfig

from cluster.errors import ModelError, one_line


class Prepared(NamedTuple):
    text: str  # What takes the place of the template's placeholder.
    tokens: int  # In that text, those that features replace.
    columns: int  # As in `PromptImage`.
    inputs: dict[str, Any]  # The encoder's.


def processor_for(folder: Path, config: PreTrainedConfig) -> "ImageProcessor":
    return (_Pixtral if config.model_type == "mistral3" else ImageProcessor)(folder, config)


class ImageProcessor:
    """Transformers' own, without its parts for video and audio, which need further packages."""

    def __init__(self, folder: Path, config: PreTrainedConfig) -> None:
        self._folder, self._config = folder, config

    @property
    def placeholder(self) -> str:
        return self._loaded.image_token

    def prepare(self, image: Image.Image) -> Prepared:
        """`image` is RGB. All but the `inputs` depends only on its size."""
        loaded, options = self._loaded, {"return_text_replacement_offsets": True, "padding": False}
        made = loaded(text=[self.placeholder], images=[[image]], **options)
        [[found]], grid = made.pop("text_replacement_offsets"), made.get("image_grid_thw")
        columns = 0 if grid is None else int(grid[0][2]) // loaded.image_processor.merge_size
        tokens = list(made["input_ids"][0]).count(self._config.image_token_id)
        return Prepared(found["replacement"], tokens, columns, dict(made))

    @cached_property
    def _loaded(self) -> Any:
        """At the first image, so that a model whose processor is broken still serves text."""
        try:
            stored = transformers.ProcessorMixin.get_processor_dict(self._folder)[0]
            load = transformers.AutoImageProcessor.from_pretrained
            return self._load(stored, load(self._folder, trust_remote_code=False))
        except Exception as error:
            raise ModelError(f"its processor does not load: {one_line(error)}") from error

    def _load(self, stored: dict[str, Any], for_images: Any) -> Any:
        # Here, so that a stage of text runs on a machine without the tokenizers' libraries.
        from cluster.checkpoint.tokenizer import open_tokenizer

        kind = transformers.PROCESSOR_MAPPING[type(self._config)]
        names = set(inspect.signature(kind.__init__).parameters) - {"chat_template"}
        given = {name: value for name, value in stored.items() if name in names}
        given |= dict.fromkeys(kind.get_attributes())
        tokenizer = open_tokenizer(self._folder)
        vars(tokenizer).update(stored.get("gguf_tokens", {}))  # Its vocabulary gives them no roles.
        tokenizer("")  # The first call changes its settings, which two threads may not do at once.
        given |= {"image_processor": for_images, "tokenizer": tokenizer}
        unchecked = {"check_argument_for_proper_class": lambda *_: None}
        return type(kind.__name__, (kind,), unchecked)(**given)


class _Pixtral(ImageProcessor):
    """Transformers' class for this needs torchvision, whose builds must match torch's."""

    placeholder = "[IMG]"

    def _load(self, stored: dict[str, Any], for_images: Any) -> Any:
        return for_images

    def prepare(self, image: Image.Image) -> Prepared:
        side = self._config.vision_config.patch_size * self._config.spatial_merge_size
        if max(image.size) <= side:  # Transformers' encoder fails on an image of one token.
            image = image.resize((2 * side, 2 * side))
        made = self._loaded([image], patch_size=side)
        rows, columns = (int(pixels) // side for pixels in made["image_sizes"][0])
        text = "[IMG_BREAK]".join([self.placeholder * columns] * rows) + "[IMG_END]"
        return Prepared(text, rows * columns, 0, dict(made))
