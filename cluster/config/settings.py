"""Read flat keys from flags, keyword arguments or a YAML file, and group them into parts."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, get_type_hints

from cluster.config.parts import (
    KEY_VARIABLE,
    MTP,
    NGRAM,
    CacheSettings,
    ClusterSettings,
    ModelSettings,
    SchedulerSettings,
    ServerSettings,
)
from cluster.config.split import SplitSettings, replaced_by
from cluster.validation import read_yaml, validated


@dataclasses.dataclass(frozen=True)
class PipelineSettings:
    model: ModelSettings
    split: SplitSettings
    cache: CacheSettings
    scheduler: SchedulerSettings
    cluster: ClusterSettings

    def updated(self, **changes: object) -> Self:
        """A copy with these flat keys changed. The values are not validated."""
        parts = {name: getattr(self, name) for name in map(_PART_OF.__getitem__, changes)}
        for key, value in changes.items():
            parts[_PART_OF[key]] = parts[_PART_OF[key]].model_copy(update={key: value})
        return dataclasses.replace(self, **parts)


@dataclasses.dataclass(frozen=True)
class Settings(PipelineSettings):
    server: ServerSettings

    @property
    def pipeline(self) -> PipelineSettings:
        """Everything but the server's part, which has the API key."""
        return PipelineSettings(self.model, self.split, self.cache, self.scheduler, self.cluster)


class _AllKeys(
    ServerSettings, ClusterSettings, SchedulerSettings, CacheSettings, SplitSettings, ModelSettings
):
    """Validates all parts at once, so that one error names every bad key."""


FIELDS = _AllKeys.model_fields
RETIRED_KEYS = frozenset({"share_head"})  # Stored files may have these, which mean nothing now.
_PARTS = get_type_hints(Settings)
_PART_OF = {key: name for name, kind in _PARTS.items() for key in kind.model_fields}


def load_settings(model: str | os.PathLike[str], **overrides: object) -> Settings:
    """`model` is a Hub id, a folder, GGUF or YAML. Overrides that are None are ignored."""
    model = os.fspath(model)
    given = {key: value for key, value in overrides.items() if value is not None}
    if key := os.environ.get(KEY_VARIABLE):  # Read here, since a replica may not inherit it.
        given.setdefault("api_key", key)
    if not model.lower().endswith((".yaml", ".yml")) or os.path.isdir(model):
        return _grouped({"model": model, **given})
    ignored = {*replaced_by(given), *RETIRED_KEYS}
    stored = {k: v for k, v in read_yaml(model).items() if v is not None and k not in ignored}
    for key in ("model", "draft"):
        if isinstance(name := stored.get(key), str) and not _is_model(Path(name)):
            beside = Path(model).parent / name
            if name and name not in (NGRAM, MTP) and _is_model(beside):
                stored[key] = str(beside)
    for key in ("chat_template", "mmproj"):
        if isinstance(name := stored.get(key), str) and not os.path.isfile(name):
            beside = Path(model).parent / name
            stored[key] = str(beside) if os.path.isfile(beside) else name
    return _grouped(stored | given, origin=model)


def as_stored(settings: Settings) -> dict[str, Any]:
    """The keys that were given, as JSON's types. The API key is among them."""
    parts = (getattr(settings, name) for name in _PARTS)
    values = {k: v for p in parts for k, v in p.model_dump(mode="json", exclude_unset=True).items()}
    key = settings.server.api_key
    return values | ({"api_key": key.get_secret_value()} if key else {})


def from_stored(values: Mapping[str, object]) -> Settings:
    return _grouped({key: value for key, value in values.items() if key not in RETIRED_KEYS})


def _is_model(path: Path) -> bool:
    return os.path.isdir(path) or (path.suffix.lower() == ".gguf" and os.path.isfile(path))


def _grouped(values: Mapping[str, object], origin: str | None = None) -> Settings:
    checked = validated(_AllKeys, values, origin)
    parts = {
        name: kind.model_construct(
            **{k: getattr(checked, k) for k in values if _PART_OF[k] == name}
        )
        for name, kind in _PARTS.items()
    }
    return Settings(**parts)
