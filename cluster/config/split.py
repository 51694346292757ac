"""The settings that say which layers go where. Every list of split keys is here."""

from collections.abc import Collection
from typing import Annotated, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from cluster.validation import Count, Counts, Natural, Strict, Whole, listed

LANGUAGE_MODULE = "language"
Mark = Literal["none", "selective", "full"]


def _explained(expected: str) -> pydantic.WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def validate(value: object, handler: pydantic.ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except pydantic.ValidationError:
            raise ValueError(f"should be {expected}") from None

    return pydantic.WrapValidator(validate)


def _names_mean_all(value: object) -> object:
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


class Partitioning(Strict):
    """How one module's layers are divided among the chunks of the stages."""

    offsets: Offsets | None = Field(
        default=None, description="layers added to each stage's even share, such as 1,0,-1"
    )
    mtp_layers: Natural = 0
    count_mtp: bool = False
    count_embedding: bool = False
    count_output: bool = False
    recompute: Recompute | None = None


class Module(Partitioning):
    name: str
    layers: Count | None = None


class SplitSettings(Partitioning):
    stages: Count | None = Field(None, description="pipeline stages (default: planned)")
    layers: Counts | None = Field(None, description="layers on each stage, such as 10,12,10")
    chunks: Count | None = Field(None, description="layer ranges on each stage (default 1)")
    placement: Literal["interleaved", "v"] = Field(
        "interleaved", description="the order of a stage's ranges"
    )
    schedule: dict[str, tuple[Whole, Whole]] | None = None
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
    def named_nodes(self) -> tuple[str, ...]:
        """A schedule's selectors, in the order of its layers, or else those of `nodes`."""
        schedule = self.schedule or {}
        return tuple(sorted(schedule, key=schedule.__getitem__)) or self.nodes

    @property
    def degrees(self) -> tuple[int, ...]:
        """One for all stages, or one for each."""
        return self.tp if isinstance(self.tp, tuple) else (1,)

    @property
    def degree_of_each_stage(self) -> tuple[int, ...]:
        return self.degrees * ((self.stage_count or 1) // len(self.degrees))

    def _stage_counts(self) -> dict[str, int]:
        counts = {"stages": self.stages} if self.stages else {}
        offsets = self.offsets
        if offsets and isinstance(first := offsets[0], tuple):
            offsets = first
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


# The keys that give every range outright, the number of stages, or anything about the cuts.
_RANGE_KEYS = {"layers", "schedule"}
_STAGE_KEYS = _RANGE_KEYS | {"stages", "offsets"}
_CUT_KEYS = _STAGE_KEYS | {"chunks", "placement", "count_mtp", "count_embedding", "count_output"}
# Settings that leave every cut to the planner.
NO_CUTS = {key: SplitSettings.model_fields[key].default for key in _CUT_KEYS}
# The keys that have a flag. They are also those that `repartition` can change.
SPLIT_FLAGS = tuple(key for key, field in SplitSettings.model_fields.items() if field.description)


def replaced_by(keys: Collection[str]) -> set[str]:
    """The keys of a stored split that no longer apply once `keys` are given."""
    if not _RANGE_KEYS.isdisjoint(keys):
        return _CUT_KEYS
    return set() if _STAGE_KEYS.isdisjoint(keys) else _STAGE_KEYS
