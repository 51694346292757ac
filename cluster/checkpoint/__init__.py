"""Find a model's files, on disk or on the Hub; read, shard and merge them a piece at a time.

Only `weights`, `quantized` and `distributed` import torch. The rest move bytes, and change no bit.
"""
