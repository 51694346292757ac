"""The GPU path: on a GPU where there is one, and otherwise in Triton's interpreter."""

import dataclasses
import importlib
import os

import pytest
import torch

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda:0" if ON_GPU else "interpreter"  # The `device` argument of a stage.
TORCH_DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU, and torch sees none")

if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language

    # Triton reads that variable when it defines `tl.sum` and the like. Another test may already
    # have imported Triton through Transformers, so reload those definitions.
    importlib.reload(triton.language.standard)
    importlib.reload(triton.language)

    from triton.runtime.interpreter import interpreter_builder as builder

    # These checks take much of the interpreter's time, and it never looks at their results.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
