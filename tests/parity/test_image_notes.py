"""In a tool's result, a model of images sees those that can be used, and notes for the rest."""

from PIL import Image

from tests.parity.test_images import CHAT, generator_for, prompt_of
from tests.support import multimodal
from tests.support.dialects import say
from tests.support.inline import post
from tests.support.multimodal import noise, url_of


def result_with(*urls):
    parts = [{"type": "image_url", "image_url": url} for url in urls]
    return [say("user", "?"), say("tool", parts)]


def test_good_images_keep_their_places_among_bad_ones(tmp_path):
    generator = generator_for(multimodal.save(tmp_path, "qwen3_vl"))
    small, large = url_of(noise(0, 16, 16)), url_of(noise(1, 16, 32))
    bad = "http://127.0.0.1:9/a.png", url_of(noise(0))[:1002], url_of(noise(0), "BMP")
    lines = prompt_of(generator, result_with(bad[0], small, *bad[1:], large)).split("\n")
    assert [line.count("<|image_pad|>") for line in lines] == [0, 4, 0, 0, 8]
    assert ["[An image was left out here: " in line for line in lines] == [1, 0, 1, 1, 0]

    too_large = result_with(url_of(Image.new("1", (5001, 5000))))
    status, reply = post(generator, CHAT, messages=too_large)
    assert status == 400 and "5001 by 5000 pixels" in reply["error"]["message"]
