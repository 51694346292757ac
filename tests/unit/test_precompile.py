"""A worker's kernels are compiled in child processes, once, when they are first asked for."""

import ctypes
import json
from concurrent.futures import ThreadPoolExecutor

import numba
import psutil
import pytest
from numba.core import event

from cluster.kernels.cpu import precompile
from cluster.kernels.cpu.base import jit


@jit.compiled_once
def adder(term):
    number = len(term)

    def add(x):
        return x + number

    add.__qualname__ = f"add_{number}"
    with jit.cached():
        return numba.cfunc("int64(int64)", cache=True)(add)


def call(routine, x):
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(routine.address)(x)


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """One for each time that a child was given work. The cache begins empty."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    for name in "_delegate", "_turns":
        monkeypatch.setattr(jit, name, getattr(jit, name))
    monkeypatch.setattr(precompile, "_IDLE_S", 1)
    jit.cache_folder.cache_clear()
    seen, before = [], set(psutil.Process().children())
    precompile.use_children(1, lambda: seen.append(True))
    yield seen
    jit.cache_folder.cache_clear()
    assert not psutil.wait_procs(set(psutil.Process().children()) - before, 60)[1]


def test_a_child_compiles_each_once_and_then_ends(requests):
    with event.install_recorder("numba:run_pass") as passes:
        with jit.ahead():
            assert adder("a").address == adder("a").address == 0
        with ThreadPoolExecutor(4) as threads:
            found = list(threads.map(adder, ["a", "bb", "a", "bb"]))
        assert [call(routine, 10) for routine in found] == [11, 12, 11, 12]
    assert len(requests) == 2 and not passes.buffer


def test_a_child_is_told_of_exactly_the_same_codec():
    # Here, since the other tests' children import this file, and are quicker without torch.
    from cluster.checkpoint.gguf.blocks import TYPES
    from cluster.kernels.cpu.quantized.forms import Form

    for form in (Form(kind.scheme.codec, has_mins=True) for kind in TYPES.values()):
        found = precompile._from_data(json.loads(json.dumps(precompile._as_data(form))))
        assert found == form and found.register() == form.register()


def test_what_a_child_cannot_compile_is_compiled_here(requests, monkeypatch):
    monkeypatch.setattr(precompile.sys, "executable", "/bin/false")
    assert call(adder("three"), 1) == 6
    monkeypatch.setattr(precompile.sys, "executable", "/no/such/python")
    assert call(adder("four"), 1) == 5
    assert len(requests) == 2
