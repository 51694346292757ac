"""Take the metadata out of a PNG or a JPEG, and keep the little that changes how it looks.

Pillow refuses a whole file for metadata that it cannot read, which a browser would skip. And it
copies the value of every EXIF tag, so a small file whose tags overlap would take gigabytes.
"""

import contextlib
import re
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_KEY_BYTES = {0: 2, 2: 6}  # In the `tRNS` of greys and of colours. A palette's has any length.
_PALETTE = 3  # A type of colour.
_MOST_PROFILE_BYTES = 8 << 20

_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # Not a restart, which belongs to its scan.
_END, _SCAN, _APP0, _APP1, _APP2, _APP14 = 0xD9, 0xDA, 0xE0, 0xE1, 0xE2, 0xEE
_EXIF, _ICC = b"Exif\0\0", b"ICC_PROFILE\0"
# These say which colours the channels are. Each has its name and its least length.
_CHANNEL_SEGMENTS = {_APP0: (b"JFIF\0", 14), _APP14: (b"Adobe", 12)}
_ORIENTATION_TAG, _SHORT = 274, 3


class Parts(NamedTuple):
    file: bytes  # What Pillow should read.
    exif: bytes = b""
    profile: bytes = b""
    gamma: float = 0  # A PNG's, if nothing else gives its colours.
    bits: int = 8  # In each sample.
    scans: int = 1  # A progressive JPEG's passes over all of its pixels.
    # If `file` is an animation's first frame: the whole image's size, and the frame's corner in it.
    canvas: tuple[int, int] | None = None
    corner: tuple[int, int] = 0, 0


def parts_of(data: bytes) -> Parts:
    if data.startswith(_PNG):
        return _of_png(data)
    return _of_jpeg(data) if data.startswith(_JPEG) else Parts(data)


def orientation_in(exif: bytes) -> int:
    """From 1, which is upright, to 8."""
    tiff = exif.removeprefix(_EXIF)
    with contextlib.suppress(KeyError, struct.error):
        order = {b"II*\0": "<", b"MM\0*": ">"}[tiff[:4]]
        [start] = struct.unpack_from(f"{order}I", tiff, 4)
        [count] = struct.unpack_from(f"{order}H", tiff, start)
        for at in range(start + 2, start + 2 + 12 * count, 12):
            *entry, value = struct.unpack_from(f"{order}HHIH", tiff, at)
            if entry == [_ORIENTATION_TAG, _SHORT, 1] and 1 <= value <= 8:
                return value
    return 1


def _of_png(data: bytes) -> Parts:
    first, pixels, frame, frames = dict[bytes, bytes](), bytearray(), bytearray(), 0
    has_still = False  # One for viewers that cannot animate, which is not among the frames.
    for kind, body, is_sound in _chunks(data):
        if kind == b"IDAT":
            pixels += body
        elif kind == b"fdAT" and frames == 1:
            frame += body[4:]
        elif is_sound:
            first.setdefault(kind, body)
            frames += kind == b"fcTL"
            has_still |= kind == b"fcTL" and frames == 1 and bool(pixels) and b"acTL" in first
    header, control = first.get(b"IHDR", b"").ljust(13, b"\0"), first.get(b"fcTL", b"")
    if header[9] == _PALETTE and b"PLTE" not in first:
        raise ValueError("its palette is damaged")
    width, height, bits, colour_type = struct.unpack_from(">IIBB", header)
    gamma = 0 if b"sRGB" in first else int.from_bytes(first.get(b"gAMA", b"")[:4]) / 100_000
    parts = Parts(b"", first.get(b"eXIf", b""), _inflated(first.get(b"iCCP", b"")), gamma, bits)
    if has_still and frame:
        header, pixels = control[4:12] + header[8:], frame
        parts = parts._replace(canvas=(width, height), corner=struct.unpack(">II", control[12:20]))
    key = first.get(b"tRNS", b"")
    key *= len(key) == _KEY_BYTES.get(colour_type, len(key))
    kept = {b"IHDR": header, b"PLTE": first.get(b"PLTE"), b"tRNS": key, b"IDAT": bytes(pixels)}
    file = b"".join(_chunk(kind, body) for kind, body in kept.items() if body)
    return parts._replace(file=_PNG + file + _chunk(b"IEND", b""))


def _chunks(data: bytes) -> Iterator[tuple[bytes, bytes, bool]]:
    """Each one's kind, its body, and whether its checksum is right."""
    start, kind = len(_PNG), b""
    while start < len(data) and kind != b"IEND":
        end = start + 8 + int.from_bytes(data[start : start + 4])
        kind, body = data[start + 4 : start + 8], data[start + 8 : end]
        yield kind, body, zlib.crc32(kind + body).to_bytes(4) == data[end : end + 4]
        start = end + 4


def _chunk(kind: bytes, body: bytes) -> bytes:
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def _inflated(named_profile: bytes) -> bytes:
    try:
        packed = named_profile.partition(b"\0")[2][1:]
        return zlib.decompressobj().decompress(packed, _MOST_PROFILE_BYTES)
    except zlib.error:
        return b""


def _of_jpeg(data: bytes) -> Parts:
    kept, exif, profile, scans = bytearray(_JPEG), b"", dict[bytes, bytes](), 0
    end, kind = len(_JPEG), 0
    while found := _MARKER.search(data, end):
        start = found.start()
        kept += data[end:start] * (kind == _SCAN)
        if (kind := data[start + 1]) == _END:  # A phone may add further images, or a film.
            kept += found[0]
            break
        end = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4]))
        body, scans = data[start + 4 : end], scans + (kind == _SCAN)
        name, least = _CHANNEL_SEGMENTS.get(kind, (b"", 0))
        if kind < _APP0 or (name and body.startswith(name) and len(body) >= least):
            kept += data[start:end]
        elif kind == _APP1 and body.startswith(_EXIF):
            exif = exif or body
        elif kind == _APP2 and body.startswith(_ICC):
            profile[body[len(_ICC) :][:1]] = body[len(_ICC) + 2 :]
    else:
        kept += data[end:] * (kind == _SCAN)
    whole_profile = b"".join(profile[number] for number in sorted(profile))
    return Parts(bytes(kept), exif, whole_profile, scans=scans)
