"""Find a model's files, on disk or on the Hub; read and shard them a piece at a time.

Only `weights` and the modules that read or produce quantized weights (`quantized`,
`layouts`, `rounding`) import torch. The rest copy bytes unchanged.
"""
