"""Turn a file's own colours into sRGB, which is what a model's encoder expects."""

import contextlib
import io

import numpy as np
from PIL import Image, ImageCms

_SRGB_GAMMA, _GAMMA_TOLERANCE = 1 / 2.2, 0.05
_LEVELS = np.arange(256, dtype=np.uint8)
_GREYS = Image.fromarray(_LEVELS[None])
_COLOURS = Image.fromarray(np.stack(np.meshgrid(*[_LEVELS[::15]] * 3), -1).reshape(1, -1, 3))


def in_srgb(image: Image.Image, profile: bytes, gamma: float) -> Image.Image:
    """`image` is L, RGB or CMYK. A profile that is broken, or for other channels, is ignored."""
    with contextlib.suppress(OSError, ImageCms.PyCMSError):
        if profile:
            return _by_profile(image, ImageCms.ImageCmsProfile(io.BytesIO(profile)))
    if gamma and abs(gamma / _SRGB_GAMMA - 1) > _GAMMA_TOLERANCE:
        light = (_LEVELS / 255) ** (1 / gamma)
        levels = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
        image = image.point(np.rint(255 * levels).astype(int).tolist() * len(image.mode))
    return _as_rgb(image)


def _by_profile(image: Image.Image, profile: ImageCms.ImageCmsProfile) -> Image.Image:
    if image.mode == "L" and profile.profile.xcolor_space != "GRAY":
        image = image.convert("RGB")
    mode = image.mode
    transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    # Most profiles are some maker's sRGB. Rounding through one would only add noise.
    if sample := {"L": _GREYS, "RGB": _COLOURS}.get(mode):
        change = np.asarray(transform.apply(sample), int) - np.asarray(sample.convert("RGB"))
        if abs(change).max() <= 2:
            return _as_rgb(image)
    return transform.apply(image)


def _as_rgb(image: Image.Image) -> Image.Image:
    return image if image.mode == "RGB" else image.convert("RGB")
