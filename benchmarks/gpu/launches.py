"""Intercept Triton's launches, compiled or interpreted."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def name(self) -> str:
        function = self.kernel.fn
        return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"

    def run(self, only_compile: bool = False) -> Any:
        return self.kernel.run(*self.args, grid=self.grid, warmup=only_compile, **self.options)


@contextlib.contextmanager
def intercepted(on_launch: Callable[[Launch], object]) -> Iterator[None]:
    """No kernel runs unless `on_launch` runs it."""

    def launcher(kernel: Any, grid: tuple[int, ...]) -> Callable[..., object]:
        return lambda *args, **options: on_launch(Launch(kernel, grid, args, options))

    with (
        mock.patch.object(JITFunction, "__getitem__", launcher),
        mock.patch.object(InterpretedFunction, "__getitem__", launcher),
    ):
        yield
