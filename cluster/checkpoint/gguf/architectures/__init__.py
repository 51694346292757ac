"""One record for each architecture and model type. Each has passed the converter's sweep."""

from cluster.checkpoint.gguf.architectures.dense import DENSE
from cluster.checkpoint.gguf.architectures.experts import MIXTURES
from cluster.checkpoint.gguf.architectures.hybrid import HYBRIDS
from cluster.checkpoint.gguf.architectures.latent import LATENT
from cluster.checkpoint.gguf.architectures.layer_norm import LAYER_NORMED
from cluster.checkpoint.gguf.architectures.mamba import MAMBAS
from cluster.checkpoint.gguf.architectures.multimodal import MULTIMODAL
from cluster.checkpoint.gguf.architectures.streams import STREAMED
from cluster.checkpoint.gguf.architectures.windows import WINDOWED

# The first that fits a file is its own.
ARCHITECTURES = [
    *LATENT, *STREAMED, *HYBRIDS, *MAMBAS, *WINDOWED, *MIXTURES, *MULTIMODAL, *DENSE, *LAYER_NORMED
]  # fmt: skip
