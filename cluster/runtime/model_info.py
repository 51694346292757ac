"""Find and describe a model, so that its faults show before any actor starts."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cluster.checkpoint.files import with_sound_parts
from cluster.checkpoint.meta import Topology, read_topology
from cluster.checkpoint.pinning import Report, pinned
from cluster.checkpoint.source import ModelSource
from cluster.config import PipelineSettings
from cluster.config.parts import MTP
from cluster.disk import digests
from cluster.errors import ConfigError, ModelError
from cluster.model.spec import activations_for
from cluster.plan.choosing.planner import check_settings
from cluster.plan.description import ModelDescription
from cluster.plan.splits.split import settings_for
from cluster.runtime import saved_trace
from cluster.runtime.draft_info import DraftInfo, inspect_draft
from cluster.runtime.inspection_cache import remembered
from cluster.runtime.transport.messages import SavedTrace

logger = logging.getLogger(__name__)

_MOST_TEMPLATE_CHARACTERS = 1 << 20
_SMALLER: dict[str | None, tuple[str, ...]] = {
    None: ("int8", "int4"),
    "int8": ("int4",),
    "int4": (),
}


class ModelInfo(NamedTuple):
    source: ModelSource
    description: ModelDescription
    shards: Topology | None = None
    draft: DraftInfo | None = None
    chat_template: str | None = None  # The text of the `chat_template` setting's file.
    rounded: Mapping[str, ModelDescription] = {}  # Under other values of `quantize`, if asked for.
    why_no_images: str = "it has no vision encoder"  # If its description has none.
    trace: SavedTrace | None = None

    @property
    def has_local_shards(self) -> bool:
        """Whether it is a shard folder, of which each node may have been given only a part."""
        return bool(self.shards and not self.source.commit)

    def kv_scope(self, settings: PipelineSettings) -> bytes:
        """For blocks' hashes: all that changes their KV, and that no recovery or move changes."""
        assert self.source.identity
        own = settings.model
        activations = activations_for(self.source, own.activations)
        how = own.dtype, own.quantize, activations, own.draft == MTP, settings.cache.kv_dtype
        return digests.of_values(self.source.identity.digest, how).encode()

    def with_stored_split(self, settings: PipelineSettings) -> PipelineSettings:
        """Shards are served as they were written, unless the settings ask for another split."""
        if not self.shards or settings.split.has_cuts:
            return settings
        if settings.split.stage_count not in (None, len(self.shards.degrees)):
            return settings
        degrees = self.shards.degrees if settings.split.tp in (None, "auto") else settings.split.tp
        return settings.updated(**settings_for(self.shards.ranges) | {"tp": degrees})


class _Asked(NamedTuple):
    """The settings on which a model's description depends."""

    dtype: str
    quantize: str | None
    kv_dtype: str
    degrees: tuple[int, ...]
    mtp: bool
    images: bool
    rounded: bool


class _Found(NamedTuple):
    description: ModelDescription
    rounded: dict[str, ModelDescription]
    why_no_images: str
    trace: SavedTrace | None


def inspect_model(
    settings: PipelineSettings,
    report: Report = lambda *_: None,
    with_rounded: bool = False,
) -> ModelInfo:
    """Refuses settings that cannot work with the config, and only then pins the model.

    `with_rounded` is for a plan, which starts no stage and so reads no weights.
    """
    chat_template = read_template(settings.model.chat_template)
    source = ModelSource.of(settings.model)
    source = source if with_rounded else with_sound_parts(source, report)
    return describe_model(source, None, chat_template, settings, report, with_rounded)


def describe_model(
    source: ModelSource,
    pinned_draft: ModelSource | None,
    chat_template: str | None,
    settings: PipelineSettings,
    report: Report = lambda *_: None,
    with_rounded: bool = False,
) -> ModelInfo:
    """Of sources that are pinned already, it reads only the small files."""
    report(f"reading the config of {settings.model.model}", 0, 0)
    chosen, folder = settings.model, source.folder()
    asked = _Asked(
        chosen.dtype,
        chosen.quantize,
        settings.cache.kv_dtype,
        tuple(sorted(settings.split.degrees)),
        chosen.draft == MTP,
        bool(chosen.max_images),
        with_rounded,
    )
    found = remembered(folder, asked, _Found, lambda: _trace(folder, asked))
    if chosen.activations == "int8" and not found.description.is_quantized:
        raise ConfigError("--activations int8 needs --quantize, or a quantized checkpoint")
    if found.description.encoder and (mmproj := source.mmproj()):
        logger.info("Images are read with %s", mmproj)
    shards = read_topology(folder)
    check_settings(found.description, settings)
    draft = inspect_draft(source, found.description, settings, pinned_draft)
    if not with_rounded:
        source = pinned(source, report)
        draft = draft and draft._replace(source=pinned(draft.source, report))
    draft_bytes = draft.memory_bytes if draft else 0
    activations = activations_for(source, chosen.activations)
    as_served = partial(replace, draft_bytes=draft_bytes, activations=activations)
    return ModelInfo(
        source,
        as_served(found.description),
        shards,
        draft,
        chat_template,
        {kind: as_served(description) for kind, description in found.rounded.items()},
        found.why_no_images,
        found.trace and found.trace._replace(quantize=chosen.quantize, source=source),
    )


def _trace(folder: Path, asked: _Asked) -> _Found:
    from cluster.model.hf.mtp import MtpModel
    from cluster.model.hf.traced_model import TracedModel
    from cluster.model.hf.vision import VisionModel, VisionSpec
    from cluster.model.loading import tensor_plan

    traced_model = TracedModel(folder, asked.quantize)
    trace = None if asked.rounded else saved_trace.save(traced_model)  # A plan starts no stage.
    degrees = {*tensor_plan.legal_degrees(traced_model), *asked.degrees} - {1}
    mtp = MtpModel(folder, traced_model, asked.quantize).describe_layer(0) if asked.mtp else None

    encoder, why_no_images = None, "the server was started with --max-images 0"
    try:
        if asked.images:
            vision = VisionSpec.of(folder, traced_model.family)
            encoder = VisionModel(vision, traced_model.stored_dtype).describe()
    except ModelError as error:
        why_no_images = str(error)

    def describe(traced: TracedModel) -> ModelDescription:
        split_layers = {n: tensor_plan.rank_layers(traced, n) for n in sorted(degrees)}
        return replace(
            traced.describe(asked.dtype),
            split_layers=split_layers,
            mtp=mtp,
            encoder=encoder,
            kv_dtype=asked.kv_dtype,
        )

    description = describe(traced_model)
    kinds = _SMALLER[asked.quantize] if not traced_model.family.quantization else ()
    rounded = {kind: describe(traced_model.quantized(kind)) for kind in kinds * asked.rounded}
    return _Found(description, rounded, why_no_images, trace)


def read_template(path: str | None) -> str | None:
    if not path:
        return None
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_TEMPLATE_CHARACTERS + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the chat template {path:.200}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"the chat template {path} is not UTF-8 text") from None
    if "messages" not in text or len(text) > _MOST_TEMPLATE_CHARACTERS:
        raise ConfigError(
            f"{path} should be a Jinja template that reads `messages`, "
            f"of at most {_MOST_TEMPLATE_CHARACTERS} characters"
        )
    return text
