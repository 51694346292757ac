"""The CPU's kernels for each kind of part. Importing a file registers its own."""

from cluster.model.fusion.cpu import attention, latent, layer, mlp, moe, recurrent

__all__ = ["attention", "latent", "layer", "mlp", "moe", "recurrent"]
