"""The settings that say which layers go where. Every list of split keys is derived here."""

from collections.abc import Collection
from enum import Enum, auto
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from cluster.validation import Count, Counts, Natural, Strict, Whole, listed

LANGUAGE_MODULE, VISION_MODULE = "language", "vision"
Mark = Literal["none", "selective", "full"]
Placement = Literal["interleaved", "v"]


def _explained(expected: str) -> Any:
    """One message for a union, in place of one for each of its members."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except pydantic.ValidationError:
            raise ValueError(f"should be {expected}") from None

    return pydantic.WrapValidator(validate)


def _names_mean_all(value: Any) -> Any:
    named = isinstance(value, list) and value and all(isinstance(item, str) for item in value)
    return True if named else value


_GRID = "a list with a number for each stage, or a list of such lists, one for each chunk"
Offsets = Annotated[
    tuple[Whole, ...] | tuple[tuple[Whole, ...], ...], BeforeValidator(listed), _explained(_GRID)
]
Degrees = Annotated[
    Literal["auto"] | Annotated[Counts, Field(min_length=1)],
    _explained("a number above 0, a list of them, or 'auto'"),
]
Marked = Annotated[
    pydantic.StrictBool | Natural | tuple[Natural, ...] | tuple[tuple[Natural, ...], ...],
    _explained(f"true, false, a count, {_GRID}"),
]


class RecomputeRange(Strict):
    first: Natural
    count: Count | None = None
    option: Mark


class Recompute(Strict):
    full: Marked = False
    selective: Annotated[Marked, BeforeValidator(_names_mean_all)] = False
    ranges: tuple[RecomputeRange, ...] | None = None


class _Role(Enum):
    """What a key decides."""

    CUTS = auto()  # It bears on where the model is cut.
    STAGES = auto()  # It gives the number of stages too.
    RANGES = auto()  # It gives every layer range outright.


class Partitioning(Strict):
    """How one module's layers are divided among the chunks of the stages."""

    offsets: Annotated[Offsets | None, _Role.STAGES] = Field(
        default=None, description="layers added to each stage's even share, such as 1,0,-1"
    )
    mtp_layers: Natural = 0
    count_mtp: Annotated[bool, _Role.CUTS] = False
    count_embedding: Annotated[bool, _Role.CUTS] = False
    count_output: Annotated[bool, _Role.CUTS] = False
    recompute: Recompute | None = None


class Module(Partitioning):
    name: str
    layers: Count | None = None


class SplitSettings(Partitioning):
    stages: Annotated[Count | None, _Role.STAGES] = Field(
        None, description="pipeline stages (default: planned)"
    )
    layers: Annotated[Counts | None, _Role.RANGES] = Field(
        None, description="layers on each stage, such as 10,12,10"
    )
    chunks: Annotated[Count | None, _Role.CUTS] = Field(
        None, description="layer ranges on each stage (default 1)"
    )
    placement: Annotated[Placement, _Role.CUTS] = Field(
        "interleaved", description="the order of a stage's ranges"
    )
    schedule: Annotated[dict[str, tuple[Whole, Whole]] | None, _Role.RANGES] = None
    modules: tuple[Module, ...] = ()
    tp: Degrees | None = Field(
        None, description="ranks in a stage: one number, one for each stage, or auto (default 1)"
    )
    nodes: Annotated[tuple[str, ...], BeforeValidator(listed)] = Field(
        (), description="nodes to use, by address, name, id or label=value (default: any)"
    )

    @property
    def chunk_count(self) -> int:
        if self.offsets and isinstance(self.offsets[0], tuple):
            return self.chunks or len(self.offsets)
        return self.chunks or (2 if self.placement == "v" else 1)

    @property
    def stage_count(self) -> int | None:
        """None leaves the number to the planner."""
        return next(iter(self._stage_counts().values()), None)

    @property
    def is_partitioned(self) -> bool:
        """Whether the cuts come from even shares and offsets, rather than from the planner."""
        counted = self.count_mtp or self.count_embedding or self.count_output
        return counted or self.offsets is not None or self.chunk_count > 1

    @property
    def has_cuts(self) -> bool:
        return bool(self.layers or self.schedule or self.is_partitioned)

    @property
    def degrees(self) -> tuple[int, ...]:
        """One for all stages, or one for each."""
        return self.tp if isinstance(self.tp, tuple) else (1,)

    @property
    def degree_of_each_stage(self) -> tuple[int, ...]:
        return self.degrees * ((self.stage_count or 1) // len(self.degrees))

    def _stage_counts(self) -> dict[str, int]:
        counts = {"stages": self.stages} if self.stages else {}
        offsets: Any = self.offsets
        if offsets and isinstance(offsets[0], tuple):
            offsets = offsets[0]
        lists = {"layers": self.layers, "offsets": offsets, "schedule": self.schedule}
        lists["tp"] = self.degrees if len(self.degrees) > 1 else None
        return counts | {key: len(value) for key, value in lists.items() if value is not None}

    @pydantic.model_validator(mode="after")
    def _split_is_consistent(self) -> Self:
        counts = self._stage_counts()
        if empty := [key for key, count in counts.items() if not count]:
            raise ValueError(f"{empty[0]} is empty")
        if len(set(counts.values())) > 1:
            said = " but ".join(f"{key} gives {count}" for key, count in counts.items())
            raise ValueError(f"the number of stages is unclear: {said}")
        ways = {
            "layers": self.layers,
            "schedule": self.schedule,
            "chunks, offsets or counted slots": self.is_partitioned,
        }
        if len(used := [name for name, value in ways.items() if value]) > 1:
            raise ValueError(f"give either {used[0]} or {used[1]}: each sets the split")
        if self.schedule and self.nodes:
            raise ValueError("give either schedule or nodes: each names the nodes")
        if self.placement == "v" and self.chunk_count != 2:
            raise ValueError(f"placement v needs 2 chunks, not {self.chunk_count}")
        return self

    @pydantic.model_validator(mode="after")
    def _modules_are_complete(self) -> Self:
        names = [module.name for module in self.modules]
        if names and (len(set(names)) < len(names) or LANGUAGE_MODULE not in names):
            raise ValueError(f"modules needs distinct names, one of them '{LANGUAGE_MODULE}'")
        for module in self.modules:
            if module.name != LANGUAGE_MODULE and not module.layers:
                raise ValueError(f"module '{module.name}' needs its number of layers")
            if module.name == LANGUAGE_MODULE and module != Module(name=LANGUAGE_MODULE):
                raise ValueError(f"module '{module.name}' takes its keys from the top level")
        return self


def _keys_with(*roles: _Role) -> set[str]:
    fields = SplitSettings.model_fields.items()
    return {key for key, field in fields if any(role in field.metadata for role in roles)}


# Settings that leave every cut to the planner.
NO_CUTS = {key: SplitSettings.model_fields[key].default for key in _keys_with(*_Role)}
# The keys that have a flag. They are also those that `repartition` can change.
SPLIT_FLAGS = tuple(key for key, field in SplitSettings.model_fields.items() if field.description)


def replaced_by(keys: Collection[str]) -> set[str]:
    """The keys of a stored split that no longer apply once `keys` are given."""
    if not _keys_with(_Role.RANGES).isdisjoint(keys):
        return set(NO_CUTS)
    counting = _keys_with(_Role.STAGES, _Role.RANGES)
    return set() if counting.isdisjoint(keys) else counting
