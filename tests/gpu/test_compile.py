"""The kernels compile for real GPUs. Compiling needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def compiled(name):
    script = Path(__file__).with_name("compile_kernel.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(script.parents[2])}
    result = subprocess.run([sys.executable, script, name], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", ["usual", pytest.param("products", marks=pytest.mark.slow)])
def test_attention_and_products_suit_ampere_and_hopper(name):
    kernels = compiled(name)
    assert {kernel["architecture"] for kernel in kernels} == {80, 90}
    for kernel in kernels:
        assert kernel["binary_bytes"] and kernel["tensor_cores"] and kernel["overlapped_loads"]
        assert kernel["shared_bytes"] <= 99 << 10  # The limit on a consumer GPU.


@pytest.mark.slow
def test_lookups_sums_float32_and_turing():
    kernels = compiled("others")
    assert {kernel["architecture"] for kernel in kernels} == {75, 80, 90}
    for kernel in kernels:
        limit = 64 << 10 if kernel["architecture"] == 75 else 99 << 10
        assert kernel["binary_bytes"] and kernel["shared_bytes"] <= limit
