"""The keys of a GGUF file under one prefix. A key that nobody has read is a reason to refuse it."""

from collections.abc import Mapping
from typing import Annotated, TypeVar, overload

import msgspec

from cluster.errors import ModelError

T = TypeVar("T")
_LARGEST = 1 << 24  # Above the longest context of any model. Planning takes time in proportion.
Size = Annotated[int, msgspec.Meta(ge=1, le=_LARGEST)]
Count = Annotated[int, msgspec.Meta(ge=0, le=_LARGEST)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]


class Metadata:
    def __init__(self, file: str, values: Mapping[str, object], prefix: str) -> None:
        self.file, self._prefix = file, f"{prefix}."
        own = (key for key in values if key.startswith(self._prefix))
        self._values = {key.removeprefix(self._prefix): values[key] for key in own}
        self._unread = dict.fromkeys(self._values)

    @overload
    def get(self, key: str, kind: type[T]) -> T | None: ...
    @overload
    def get(self, key: str, kind: type[T], default: T) -> T: ...
    def get(self, key: str, kind: type[T], default: T | None = None) -> T | None:
        self.ignore(key)
        try:
            return msgspec.convert(self._values[key], kind) if key in self._values else default
        except msgspec.ValidationError as error:
            raise self.refusal(key, f"which cannot be right ({error})") from None

    def need(self, key: str, kind: type[T]) -> T:
        if (value := self.get(key, kind)) is None:
            raise ModelError(f"{self.file} does not state {self._prefix}{key}")
        return value

    def assume(self, defaults: Mapping[str, object]) -> None:
        self._values = {**defaults, **self._values}

    def has(self, key: str) -> bool:
        return key in self._values

    def names_under(self, key: str) -> list[str]:
        return [one.removeprefix(f"{key}.") for one in self._values if one.startswith(f"{key}.")]

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(key), list)

    def expect(self, key: str, *allowed: object) -> None:
        """The key may be absent, or have a value that asks for what we do anyway."""
        self.ignore(key)
        if key in self._values and self._values[key] not in allowed:
            raise self.refusal(key)

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self._unread.pop(key, None)

    def check_all_are_read(self, neutral: Mapping[str, tuple[object, ...]] | None = None) -> None:
        """`neutral` has the values that need no reading, since they change nothing."""
        for key in list(self._unread):
            self.expect(key, *(neutral or {}).get(key, ()))

    def refusal(self, key: str, why: str = "which Stagecoach cannot follow") -> ModelError:
        value = self._values.get(key)
        shown = repr(value[:8] if isinstance(value, list) else value)
        return ModelError(f"{self.file} has {self._prefix}{key:.100} = {shown:.100}, {why}")
