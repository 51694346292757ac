"""Find a model's files, on disk or on the Hub; read, shard and merge them a piece at a time.

Only `weights`, `distributed` and the modules that read or produce quantized weights (`quantized`,
`layouts`, `rounding`) import torch. The rest copy bytes unchanged.
"""
