"""A damaged length, count or offset in a GGUF file's header is refused at once."""

import os
import random
import struct

import gguf
import pytest

from cluster.checkpoint.gguf.container import Container
from cluster.checkpoint.gguf.header import Header, Part
from cluster.errors import ModelError
from tests.parity.gguf.samples import sample

WHOLE = sample("qwen3")


def places():
    """The offset of each 8-byte length, count, dimension and offset."""
    reader = gguf.GGUFReader(WHOLE)
    # The last tensor of a huge file has room to grow, which only the model's shapes can tell.
    for field in (*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:-1])):
        at = field.offset
        for part in field.parts[:12]:
            if part.dtype == "uint64":
                yield from range(at, at + part.nbytes, 8)
            at += part.nbytes


@pytest.mark.parametrize("size", [0, 40 << 30], ids=["small", "huge"])
def test_each_is_refused_after_little_reading(tmp_path, monkeypatch, size):
    """The huge file is a hole, in which any length fits and every string is empty."""
    data, draw, taken, take = WHOLE.read_bytes(), random.Random(0), [], Container._take

    def counted(self, length):
        taken.append(len(found := take(self, length)))
        return found

    monkeypatch.setattr(Container, "_take", counted)
    (path := tmp_path / "damaged.gguf").write_bytes(data)
    os.truncate(path, size or len(data))
    with path.open("r+b", buffering=0) as file:
        for at in places():
            [right] = struct.unpack_from("<Q", data, at)
            for wrong in (1 << 64) - 1, right | 1 << draw.randrange(40, 64), right + (1 << 31):
                os.pwrite(file.fileno(), struct.pack("<Q", wrong), at)
                taken.clear()
                with pytest.raises(ModelError, match=r"damaged\.gguf is truncated or damaged"):
                    Header({path.name: Part(path, None)})
                assert len(taken) < 2000 and sum(taken) < len(data)
            os.pwrite(file.fileno(), data[at : at + 8], at)


def test_a_flipped_bit_anywhere_in_the_header_raises_nothing_but_a_refusal(tmp_path):
    data, draw, refused = WHOLE.read_bytes(), random.Random(0), 0
    for at in draw.sample(range(gguf.GGUFReader(WHOLE).data_offset), 500):
        flipped = bytes([data[at] ^ 1 << draw.randrange(8)])
        (path := tmp_path / "flipped.gguf").write_bytes(data[:at] + flipped + data[at + 1 :])
        try:
            Header({path.name: Part(path, None)})
        except ModelError:
            refused += 1
    assert refused > 250  # The others are in a name or a value.


@pytest.mark.parametrize(("version", "words"), [(3 << 24, "big-endian"), (4, "GGUF version 4")])
def test_another_version_is_named(tmp_path, version, words):
    data = WHOLE.read_bytes()
    (path := tmp_path / "other.gguf").write_bytes(b"GGUF" + struct.pack("<I", version) + data[8:])
    with pytest.raises(ModelError, match=words):
        Header({path.name: Part(path, None)})
