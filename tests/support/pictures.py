"""Image files of every kind, each with the pixels that it should show on a white page."""

import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageCms, ImageOps

HEIGHT, WIDTH = 16, 24
WHITE = np.full((HEIGHT, WIDTH, 3), 255)
_DRAW = np.random.default_rng(0)
# In blocks of 8 by 8, which a JPEG keeps.
COLOURS = _DRAW.integers(256, size=(2, 3, 3)).repeat(8, 0).repeat(8, 1)
ALPHA = _DRAW.choice([0, 77, 200, 255], size=(HEIGHT, WIDTH, 1))
GREYS = COLOURS[..., :1]
_D50 = 0.9642, 1.0, 0.8249
_PRIMARIES = (0.43607, 0.22249, 0.01392), (0.38515, 0.71687, 0.09708), (0.14307, 0.06061, 0.7141)


def image_of(*channels, mode=None):
    samples = np.concatenate(channels, -1).astype(np.uint8)
    mode = mode or ["L", "LA", "RGB", "RGBA"][samples.shape[-1] - 1]
    return Image.frombytes(mode, samples.shape[1::-1], samples.tobytes())


def saved(image, kind="PNG", **options):
    best = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}
    image.save(file := io.BytesIO(), kind, **best.get(kind, {}) | options)
    return file.getvalue()


def chunk(kind, body):
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def _packed(samples, bits):
    each = samples.reshape(len(samples), -1, 1) >> np.arange(bits)[::-1] & 1
    rows = np.packbits(each.reshape(len(samples), -1), 1)
    return zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))


def png(samples, bits=8, before=b"", after=b"", colour_type=None):
    """Pillow cannot write every depth. `before` and `after` are chunks around the pixels."""
    height, width, channels = samples.shape
    colour_type = colour_type or [0, 4, 2, 6][channels - 1]
    header = chunk(b"IHDR", struct.pack(">IIBB3x", width, height, bits, colour_type))
    pixels = chunk(b"IDAT", _packed(samples, bits))
    return b"\x89PNG\r\n\x1a\n" + header + before + pixels + after + chunk(b"IEND", b"")


def segment(kind, body):
    return bytes([0xFF, kind]) + (len(body) + 2).to_bytes(2) + body


def jpeg(*segments, **options):
    plain = saved(image_of(COLOURS), "JPEG", **options)
    return plain[:2] + b"".join(segments) + plain[2:]


def exif(orientation):
    (tags := Image.Exif())[274] = orientation
    return tags.tobytes()


def profile(space, kind=b"mntr", connection=b"XYZ ", **tags):
    tags["wtpt"] = _xyz(_D50)
    start, table, bodies = 132 + 12 * len(tags), b"", b""
    for name, body in tags.items():
        table += name.encode() + struct.pack(">II", start + len(bodies), len(body))
        bodies += body + bytes(-len(body) % 4)
    names = kind, space, connection, b"acsp", _xyz(_D50)[8:], len(tags)
    header = struct.pack(">I4xI4s4s4s12x4s28x12s48xI", start + len(bodies), 0x2100000, *names)
    return header + table + bodies


def _xyz(values):
    return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(65536 * value) for value in values))


def _encoded(light):
    return 255 * np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def _on_white(colours, alpha):
    return (colours * alpha + WHITE * (255 - alpha)) / 255


def _profiles():
    linear = b"curv" + bytes(8)
    red, green, blue = map(_xyz, _PRIMARIES)
    # Its first channel is green and its second is red, and both count light.
    odd = profile(b"RGB ", rXYZ=green, gXYZ=red, bXYZ=blue, rTRC=linear, gTRC=linear, bTRC=linear)
    shown = _encoded(COLOURS[..., [1, 0, 2]] / 255)
    for kind in "PNG", "JPEG", "WEBP":
        yield f"{kind} with a profile", saved(image_of(COLOURS), kind, icc_profile=odd), shown
        yield f"{kind}, broken profile", saved(image_of(COLOURS), kind, icc_profile=b"?"), COLOURS
    yield "palette with a profile", saved(image_of(COLOURS).quantize(), icc_profile=odd), shown
    clear = saved(image_of(COLOURS, ALPHA), icc_profile=odd)
    yield "RGBA with a profile", clear, _on_white(shown, ALPHA)
    grey = profile(b"GRAY", kTRC=linear)
    yield "grey with a profile", saved(image_of(GREYS), icc_profile=grey), _encoded(GREYS / 255)
    yield "RGB with a grey's profile", saved(image_of(COLOURS), icc_profile=grey), COLOURS
    usual = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    yield "sRGB", saved(image_of(COLOURS), icc_profile=usual), COLOURS
    for gamma, shown in (100_000, _encoded(COLOURS / 255)), (45_455, COLOURS), (0, COLOURS):
        yield f"gamma {gamma}", png(COLOURS, before=chunk(b"gAMA", gamma.to_bytes(4))), shown

    inks = image_of(255 - COLOURS, 255 - GREYS, mode="CMYK")
    yield "CMYK", saved(inks, "JPEG"), COLOURS * GREYS / 255
    # A press on which only the black ink shows, as lightness in Lab.
    ramp, corners = bytes(range(256)), bytes([255, 128, 128, 0, 128, 128] * 8)
    matrix = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flat)
    table = b"mft1\0\0\0\0\4\3\2\0" + matrix + ramp * 4 + corners + ramp * 3
    press = profile(b"CMYK", b"prtr", b"Lab ", A2B0=table)
    light = ((100 * GREYS / 255 + 16) / 116) ** 3
    yield "CMYK with a profile", saved(inks, "JPEG", icc_profile=press), _encoded(light)


def _transparent():
    for kind in "PNG", "WEBP":
        yield f"RGBA {kind}", saved(image_of(COLOURS, ALPHA), kind), _on_white(COLOURS, ALPHA)
    for name, samples in ("grey", GREYS), ("RGB", COLOURS):
        for bits, scale in (8, 1), (16, 257):
            both = np.concatenate([samples, ALPHA], -1) * scale
            yield f"{name} and alpha, {bits} bits", png(both, bits), _on_white(samples, ALPHA)
    for channels, bits in (1, 1), (1, 2), (1, 4), (1, 8), (1, 16), (3, 8), (3, 16):
        samples = _DRAW.integers(1 << bits, size=(HEIGHT, WIDTH, channels))
        samples[0, 0] = key = np.full(channels, (1 << bits) // 3)
        samples[0, 1] = key ^ 1
        shown, name = samples * 255 / ((1 << bits) - 1), f"{channels} channels of {bits} bits"
        yield name, png(samples, bits), shown
        keyed = png(samples, bits, chunk(b"tRNS", key.astype(">u2").tobytes()))
        yield f"{name}, keyed", keyed, np.where((samples == key).all(-1)[..., None], 255, shown)
    indices, palette = ALPHA % 3, COLOURS[0, ::8]
    for alphas in [0], [255, 100, 0]:
        tables = chunk(b"PLTE", bytes(palette.flat)) + chunk(b"tRNS", bytes(alphas))
        shown = _on_white(palette[indices[..., 0]], np.array([*alphas, 255, 255])[indices])
        yield f"palette, {len(alphas)} alphas", png(indices, 2, tables, colour_type=3), shown
    (image := image_of(indices, mode="P")).putpalette(bytes(palette.flat))
    shown = np.where(indices == 2, 255, palette[indices[..., 0]])
    yield "transparent GIF", saved(image, "GIF", transparency=2, optimize=False), shown


def _animated():
    more = {"save_all": True, "append_images": [image_of(255 - COLOURS)]}
    for kind in "PNG", "WEBP", "GIF":
        yield f"animated {kind}", saved(image_of(COLOURS), kind, **more), COLOURS
    yield (
        "two JPEGs in one",
        saved(image_of(COLOURS), "MPO", quality=100, subsampling=0, **more),
        COLOURS,
    )
    small, page = saved(image_of(COLOURS[:8, :8]), "GIF"), WHITE.copy()
    page[:8, :8] = COLOURS[:8, :8]
    yield "a GIF's small frame", small[:6] + struct.pack("<HH", WIDTH, HEIGHT) + small[10:], page
    frame = chunk(b"fcTL", struct.pack(">5I2H2B", 0, 8, 8, 0, 0, 1, 1, 0, 1))
    rgba = np.concatenate([COLOURS, ALPHA], -1)
    frame += chunk(b"fdAT", (1).to_bytes(4) + _packed(rgba[:8, :8], 8))
    still = png(255 - rgba, 8, chunk(b"acTL", struct.pack(">II", 1, 0)), frame)
    (page := WHITE.copy())[:8, :8] = _on_white(COLOURS, ALPHA)[:8, :8]
    yield "a still before the frames", still, page


def _with_metadata():
    for turn in range(1, 9):
        (image := image_of(COLOURS)).getexif()[274] = turn
        shown = np.asarray(ImageOps.exif_transpose(image))
        for kind in ("JPEG", "PNG", "WEBP")[: 3 if turn == 6 else 1]:
            yield f"{kind} turned {turn}", saved(image_of(COLOURS), kind, exif=exif(turn)), shown
    segments = {
        "EXIF": segment(0xE1, b"Exif\0\0not a TIFF"),
        "short EXIF": segment(0xE1, exif(6)[:18]),
        "orientation": segment(0xE1, exif(9)),
        "JFIF": segment(0xE0, b"JFIF\0"),
        "ICC": segment(0xE2, b"ICC_PROFILE\0"),
        "MPF": segment(0xE2, b"MPF\0junk"),
        "Photoshop": segment(0xED, b"Photoshop 3.0\08BIM\x03\xed"),
        "Adobe": segment(0xEE, b"Adobe"),
        "XMP": segment(0xE1, b'http://ns.adobe.com/xap/1.0/\0<a tiff:Orientation="6"'),
    }
    for name, part in segments.items():
        yield f"JPEG with bad {name}", jpeg(part, dpi=(72, 72)), COLOURS
    yield "JPEG with a film after it", jpeg(progressive=True) + b"\xff\xda\0\2" * 200, COLOURS
    yield "JPEG with restarts", jpeg(restart_marker_blocks=1), COLOURS
    chunks = {
        "EXIF": chunk(b"eXIf", b"junk"),
        "checksum": chunk(b"tEXt", b"a\0b")[:-4] + bytes(4),
        "text": chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(2 << 20))),
        "profile": chunk(b"iCCP", b"a\0\7junk"),
        "density": chunk(b"pHYs", b"\0"),
        "key": chunk(b"tRNS", b"\0"),
        "animation": chunk(b"acTL", b"\0"),
    }
    for name, part in chunks.items():
        yield f"PNG with bad {name}", png(COLOURS, before=part), COLOURS
    yield "WEBP with bad EXIF", saved(image_of(COLOURS), "WEBP", exif=b"junk"), COLOURS


def samples():
    """By name: a file, and an array of what it shows."""
    kinds = _transparent, _profiles, _animated, _with_metadata
    return {name: (file, shown) for kind in kinds for name, file, shown in kind()}
