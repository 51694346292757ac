"""MXFP4 as in gpt-oss's experts: two values per byte, and a power-of-two scale for every 32."""

from cluster.checkpoint.layouts import layout
from cluster.checkpoint.layouts.fp4 import MXFP4, paired_codes
from cluster.checkpoint.layouts.layout import Layout, Role
from cluster.checkpoint.layouts.matrix import StoredMatrix
from cluster.checkpoint.weights import Weights
from cluster.errors import ModelError
from cluster.quantization import Scheme


class Mxfp4(Layout):
    def scheme(self, module: str, role: Role, depth: int) -> Scheme | None:
        return MXFP4 if role == "expert" else None

    def find(self, weights: Weights) -> dict[str, list[str]]:
        stems = (n.removesuffix("_blocks") for n in weights.names() if n.endswith("_blocks"))
        return {stem: layout.beside(weights, stem, ["_blocks", "_scales"], []) for stem in stems}

    def open(self, weights: Weights, tensors: list[str], transposed: bool) -> StoredMatrix:
        blocks, exponents = map(weights.form, tensors)
        if len(exponents.shape) != 3 or blocks != ("U8", (*exponents.shape, 16)):
            raise ModelError(f"tensor {tensors[0]} is not MXFP4: it has {blocks} and {exponents}")
        return paired_codes(weights, tensors, transposed, MXFP4)
