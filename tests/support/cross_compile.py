"""Print the CPU kernels' assembly for aarch64: `python -m tests.support.cross_compile`.

Numba compiles only for its own machine. So the kernels are made to emit what they would on Arm, and
the IR that Numba lowers them to goes through LLVM's AArch64 backend.
"""

import os
import re
import tempfile

import numba
from llvmlite import binding
from numba.core import codegen

from cluster.codecs.floats import E2M1, E4M3, E5M2
from cluster.codecs.integers import INT4, INT8

TRIPLE, FEATURES = "aarch64-unknown-linux-gnu", "+neon,+fp-armv8"


def lowered_kernels():
    modules, add = [], codegen.CPUCodeLibrary.add_ir_module

    def recording(library, module):
        modules.append(str(module))
        add(library, module)

    codegen.CPUCodeLibrary.add_ir_module = recording
    numba.njit(lambda: 0)()  # Numba has now chosen this machine's own features.
    numba.config.CPU_FEATURES = FEATURES
    from cluster.kernels.cpu.base import simd, tile
    from cluster.kernels.cpu.dense import matmul
    from cluster.kernels.cpu.quantized import matrix as quantized
    from cluster.kernels.cpu.quantized import rounded
    from cluster.kernels.cpu.quantized.factors import NESTED
    from cluster.kernels.cpu.quantized.forms import Form
    from tests.support.kernels import compile_general_routines

    assert simd.NAME == "NEON"
    compile_general_routines()
    for kind in matmul.KINDS.values():
        matmul.routine(kind)
    k_quant = Form(INT4, min(NESTED), has_mins=True)
    for form in [*map(Form, (INT8, E4M3, E5M2, E2M1)), Form(INT4, has_zeros=True), k_quant]:
        quantized.routine(form, False)
    for form in [*(Form(c, tile.BFLOAT16, c == INT4) for c in (INT8, INT4, E2M1)), k_quant]:
        rounded.fields(form, 256)
    return modules


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["NUMBA_CACHE_DIR"]:
        texts = lowered_kernels()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(TRIPLE).create_target_machine(features=FEATURES, opt=1)
    for text in texts:
        assert "llvm.x86" not in text
        module = binding.parse_assembly(re.sub(r"(?m)^target .*", "", text))
        module.triple, module.data_layout = TRIPLE, str(machine.target_data)
        print(machine.emit_assembly(module))
