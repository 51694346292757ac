"""Any file is seen as a browser shows it on a white page, and none costs more than its pixels."""

import random
import struct
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from cluster.errors import RequestError
from cluster.model.pictures.picture import Picture
from tests.support.pictures import COLOURS, chunk, image_of, jpeg, png, samples, saved

SAMPLES = samples()


@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_shows_what_it_should(name):
    file, expected = SAMPLES[name]
    image = Picture(file).shown()
    assert (image.mode, image.size) == ("RGB", expected.shape[1::-1])
    assert abs(np.asarray(image, int) - expected).max() <= (4 if file[:2] == b"\xff\xd8" else 1)


def test_a_plain_file_and_one_in_srgb_are_not_rounded():
    for file in saved(image_of(COLOURS)), SAMPLES["sRGB"][0], SAMPLES["gamma 45455"][0]:
        assert (np.asarray(Picture(file).shown()) == COLOURS).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_no_damage_to_exif_or_a_profile_makes_a_file_unreadable(kind):
    draw, tags = random.Random(0), Image.Exif()
    tags.update({274: 3, 282: 72.0, 296: 2, 271: "A maker"})
    profile = Picture(SAMPLES["PNG with a profile"][0])._parts.profile

    def damaged(whole, spared):
        data = bytearray(whole[: draw.choice([None, draw.randrange(spared + 1, len(whole))])])
        for _ in range(3):
            data[draw.randrange(spared, len(data))] = draw.randrange(256)
        return bytes(data)

    for _ in range(100):
        metadata = {"exif": damaged(tags.tobytes(), 6), "icc_profile": damaged(profile, 0)}
        assert sorted(Picture(saved(image_of(COLOURS), kind, **metadata)).shown().size) == [16, 24]


def test_exif_whose_tags_overlap_takes_no_more_memory_than_its_file():
    tags = b"".join(struct.pack("<HHII", 1000 + tag, 7, 50_000, 8) for tag in range(5000))
    file = png(COLOURS, before=chunk(b"eXIf", b"II*\0" + struct.pack("<IH", 8, 5000) + tags))
    Picture(png(COLOURS)).shown()
    tracemalloc.start()
    try:
        Picture(file).shown()
        assert tracemalloc.get_traced_memory()[1] < 10 * len(file)
    finally:
        tracemalloc.stop()


def claiming(width, height):
    header = chunk(b"IHDR", struct.pack(">IIB4x", width, height, 1))
    return png(COLOURS)[:8] + header + chunk(b"IDAT", b"x")


def with_scans(count):
    whole = jpeg(progressive=True)
    return whole[:-2] + whole[whole.rindex(b"\xff\xda") : -2] * (count - 10) + whole[-2:]


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (claiming(1, 25_000_000), "a side may have 65535"),
        (claiming(65_536, 1), "a side may have 65535"),
        (claiming(5000, 5001), "5000 by 5001 pixels"),
        (claiming(60_000, 60_000), "more than 25000000 pixels"),
        (with_scans(101), "101 scans"),
    ],
    ids=range(5),
)
def test_a_limit_is_found_before_any_pixel_is_read(file, words):
    with pytest.raises(RequestError, match=words):
        Picture(file)


def test_the_cost_is_by_pixels_and_not_by_bytes():
    assert Picture(claiming(5000, 5000)).cost == 25_000_000
