"""What failing disks, power cuts and careless copies do to a file. Its time stays as it was."""

import os
import random


def overwrite(path, data):
    before = path.stat()
    with path.open("r+b") as file:
        file.write(data)
        file.truncate()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip_a_bit(path, at, bit=0):
    data = bytearray(path.read_bytes())
    data[at] ^= 1 << bit
    overwrite(path, data)


def damage(path, seed):
    """Seeds take turns: a flipped bit, a lost end, zeros, nothing at all, and a longer file."""
    chance, data = random.Random(seed), path.read_bytes()
    at = chance.randrange(len(data))
    if seed % 5 == 0:
        return flip_a_bit(path, at, chance.randrange(8))
    return overwrite(path, [data[:at], bytes(len(data)), b"", data + b"\0"][seed % 5 - 1])
