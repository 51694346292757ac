"""Find a model's files, on disk or on the Hub; read, shard and merge them a piece at a time.

Only `weights`, `distributed` and the readers and makers of quantized weights (`quantized`,
`layouts`, `rounding`) import torch. The rest move bytes, and change no bit.
"""
