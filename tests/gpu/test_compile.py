"""The kernels compile for real GPUs, fit them and spill no register. Compiling needs no GPU."""

import pytest

from benchmarks.gpu.audit import compiled
from benchmarks.gpu.spills import ARCHITECTURES, CASES, EXTRAS

PRODUCTS = ".multiply", ".paged_attention"


def assert_suit_their_gpus(kernels):
    assert [kernel for kernel in kernels if kernel["spilled_bytes"]] == []
    assert all(kernel["shared_bytes"] <= 99 << 10 for kernel in kernels)  # A consumer GPU's limit.
    products = [kernel for kernel in kernels if kernel["kernel"].endswith(PRODUCTS)]
    assert products and all(k["tensor_cores"] and k["overlapped_loads"] for k in products)


def test_the_usual_kernels_on_the_oldest_architecture():
    assert_suit_their_gpus(compiled("--architectures=80"))


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel(architecture):
    kernels = compiled("all", f"--architectures={architecture}")
    assert {kernel["case"] for kernel in kernels} == set(CASES)
    assert_suit_their_gpus(kernels)


@pytest.mark.slow
def test_float32_and_turing_fit_in_shared_memory():
    assert all(
        k["shared_bytes"] <= 99 << 10 for k in compiled(*EXTRAS, "--architectures", "80", "90")
    )
    turing = compiled("matmul, AWQ", "experts, float16", "--architectures=75")
    assert all(kernel["shared_bytes"] <= 64 << 10 for kernel in turing)
