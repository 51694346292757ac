"""One record for each architecture and model type. Each has passed the converter's sweep."""

from cluster.checkpoint.gguf.architectures.dense import DENSE
from cluster.checkpoint.gguf.architectures.experts import MIXTURES
from cluster.checkpoint.gguf.architectures.hybrid import HYBRIDS

# The first that fits a file is its own.
ARCHITECTURES = [*HYBRIDS, *MIXTURES, *DENSE]
