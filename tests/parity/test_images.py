"""Images, from a data URL to logprobs, against Transformers' own processor and model."""

import base64
import json
import random
from pathlib import Path

import pytest
from PIL import Image, ImageOps

from cluster.config import load_settings
from cluster.plan.splits.split import LayerRange
from cluster.runtime.model_info import inspect_model
from cluster.training.recompute import partition_of
from serving.core import images
from tests.support import multimodal
from tests.support.inline import InlinePipeline, post
from tests.support.multimodal import asking, noise, url_of

CHAT = "/v1/chat/completions"
PARTS = ["What is ", noise(0), " or ", noise(1, 32, 48), "?"]
GREEDY = {"max_tokens": 5, "temperature": 0, "ignore_eos": True, "logprobs": True}
GREEDY["return_token_ids"] = True


def generator_for(model, **options):
    description = inspect_model(load_settings(model)).description
    cuts = 0, description.cuts[0], len(description.layers)
    return InlinePipeline(model, cuts, **options).generator()


def ask(generator, messages, **more):
    status, reply = post(generator, CHAT, messages=messages, **GREEDY | more)
    assert status == 200, reply
    return reply


def assert_as_transformers(reply, expected, tolerance=1e-3):
    for choice in reply["choices"]:
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert (choice["prompt_token_ids"], choice["token_ids"]) == expected[:2]
        assert logprobs == pytest.approx(expected[2], abs=tolerance)


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("family", multimodal.FAMILIES)
def test_in_chunks_beside_others_through_lost_stages_and_from_the_cache(tmp_path, family):
    generator = generator_for(model := multimodal.save(tmp_path, family))
    pipeline, expected = generator.engine, multimodal.oracle(model, PARTS, 5)
    pipeline.reset(budget=500)
    assert_as_transformers(ask(generator, asking(*PARTS)), expected)

    faults = iter([False] * 3 + [True] + [False] * 9 + [True])
    pipeline.reset(budget=23, fault=lambda: next(faults, False))
    assert_as_transformers(ask(generator, asking(*PARTS), n=2), expected)
    assert pipeline.losses == 2

    pipeline.reset(cached=64)
    ask(generator, asking(*PARTS))
    assert_as_transformers(again := ask(generator, asking(*PARTS)), expected)
    other = [*PARTS[:3], noise(2, 32, 48), "?"]  # The same tokens.
    assert_as_transformers(
        apart := ask(generator, asking(*other)), multimodal.oracle(model, other, 5)
    )
    assert cached(apart) < cached(again)
    for size in (1, 1), (3, 3), (40, 1), (40, 3), (1, 65_535), (65_535, 1):
        status, reply = post(generator, CHAT, messages=asking(noise(0, *size)), max_tokens=1)
        assert status == 200 or (status == 400 and max(size) > 200), (size, reply)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return multimodal.save(tmp_path_factory.mktemp("qwen"), "qwen3_vl")


@pytest.fixture(scope="module")
def generator(model):
    return generator_for(model)


def prompt_of(generator, messages):
    [choice] = ask(generator, messages, max_tokens=1)["choices"]
    return generator.tokenizer.decode_whole(choice["prompt_token_ids"])


def test_a_tool_s_image_reaches_a_template_that_takes_only_a_user_s(generator):
    [result] = asking("Shot:", noise(0, 16, 16))
    shown = prompt_of(generator, [{"role": "user", "content": "?"}, result | {"role": "tool"}])
    assert shown == f"[user]?[tool]Shot:\n({'<|image_pad|>' * 4})[assistant]"


def test_text_that_names_the_image_token_stays_text(generator):
    shown = prompt_of(generator, asking("<|image_pad|>", noise(0, 16, 16)))
    assert shown == f"[user]<\u200b|image_pad|>({'<|image_pad|>' * 4})[assistant]"


def test_a_file_as_a_camera_or_an_editor_saves_it(generator):
    def answer(url):
        content = [{"type": "image_url", "image_url": url}]
        return ask(generator, [{"role": "user", "content": content}])["choices"]

    picture, exif = noise(0).quantize(8), Image.Exif()
    exif[274] = 6  # Its orientation.
    plain = url_of(picture.convert("RGB"))
    encoded = plain.partition(",")[2]
    alike = [
        url_of(picture, "GIF"),
        url_of(picture.convert("RGBA")),
        url_of(picture.convert("RGB"), "WEBP", lossless=True),
        url_of(picture.convert("RGB").rotate(90, expand=True), exif=exif),
        f"DATA:image/jpeg;base64,{base64.encodebytes(base64.b64decode(encoded)).decode()}",
    ]
    assert [answer(url) for url in alike] == [answer(plain)] * len(alike)


def test_black_writing_on_a_clear_ground_is_seen_on_white(generator, model):
    ink = noise(0).convert("1")
    clear = Image.merge("LA", [Image.new("L", ink.size), ink.convert("L")])
    on_white = ImageOps.invert(ink).convert("RGB")
    assert_as_transformers(ask(generator, asking(clear)), multimodal.oracle(model, [on_white], 5))


def test_each_image_is_judged_by_itself_and_only_once(generator, monkeypatch):
    reader = images.ImageReader(generator.engine.model.source.folder(), 9)
    good, tall = url_of(noise(0)), url_of(Image.new("1", (1, 70_000)))
    urls = [good, good[:1002], "https://a.example/b.png", tall]
    first, *rest = found = list(reader.check(urls, None))
    assert first.tokens == 35 and [one.cause for one in rest] == ["file", "url", "limit"]
    monkeypatch.delattr(Image, "open")
    assert list(reader.check(urls, None)) == found


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("http://127.0.0.1:9/cat.png", "this server fetches no URL"),
        ("file:///cat.png", "this server fetches no URL"),
        ("data:image/png;base64,A", "image 1 cannot be used: Error: Invalid base64"),
        (url_of(noise(0), "BMP"), "not one of PNG, JPEG, WEBP, GIF"),
        (url_of(noise(0))[:1002], "truncated"),
        (url_of(Image.new("1", (5001, 5000))), "5001 by 5000 pixels"),
        (url_of(noise(0, 1, 900)), "aspect ratio"),
        ("data:;base64," + "A" * (2 * images.MOST_BYTES), "more than 20971520 bytes"),
    ],
    ids=range(8),
)
def test_a_bad_image_is_refused_with_its_cause(generator, url, words):
    content = [{"type": "image_url", "image_url": {"url": url}}]
    status, reply = post(generator, CHAT, messages=[{"role": "user", "content": content}])
    assert status == 400 and words in reply["error"]["message"]


def test_no_damaged_file_is_our_fault(generator):
    draw, whole = random.Random(0), bytearray(base64.b64decode(url_of(noise(0), "JPEG")[23:]))
    for _ in range(40):
        damaged = whole.copy()
        damaged[draw.randrange(700)] = draw.randrange(256)
        part = {
            "type": "image_url",
            "image_url": f"data:;base64,{base64.b64encode(damaged).decode()}",
        }
        messages = [{"role": "user", "content": [part]}]
        assert post(generator, CHAT, messages=messages, max_tokens=1)[0] in (200, 400)


def test_too_many_images_for_the_limit_or_the_context(generator):
    for count, words in (101, "100 images, not 101"), (20, "maximum context length"):
        status, reply = post(generator, CHAT, messages=asking(*[noise(0)] * count))
        assert status == 400 and words in reply["error"]["message"]


def test_the_encoder_is_planned_on_the_first_stage_unless_images_are_off(model):
    settings = load_settings(model)
    encoder = inspect_model(settings).description.encoder
    visual = multimodal.tiny.oracle(model).model.visual
    assert encoder.parameters == sum(parameter.numel() for parameter in visual.parameters())
    ranges = [LayerRange(0, 0, 2), LayerRange(1, 2, 4)]
    [first], [second] = partition_of(settings.split, ranges, encoder.layers)
    assert [e.number for e in first if (e.module, e.kind) == ("vision", "layer")] == [0, 1, 2]
    assert {entry.module for entry in second} == {"language"}

    status, reply = post(generator_for(model, max_images=0), CHAT, messages=asking(*PARTS))
    assert status == 400 and "--max-images 0" in reply["error"]["message"]


def test_a_type_whose_images_are_not_proven_refuses_them(tmp_path):
    model = multimodal.tiny.save_model(tmp_path, "llava")
    Path(model, "preprocessor_config.json").write_text(json.dumps({}))
    status, reply = post(generator_for(model), CHAT, messages=asking(*PARTS))
    assert status == 400 and "'llava' have not been shown to match" in reply["error"]["message"]
