"""Check an image's header against the limits, and decode it as a browser would."""

import io

import numpy as np
from PIL import Image, ImageFile

from cluster.errors import RequestError
from cluster.model.pictures.colours import in_srgb
from cluster.model.pictures.metadata import orientation_in, parts_of

FORMATS = "PNG", "JPEG", "WEBP", "GIF"
# Decoding and resizing take time and memory for each row too, and hold the GIL meanwhile.
MOST_PIXELS, MOST_SIDE, MOST_SCANS = 25_000_000, 65_535, 100
_USUAL_SCANS, _PIXELS_PER_BYTE = 10, 4
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Picture:
    """Only its header is read until `shown`. A `RequestError` names a limit that it is past."""

    def __init__(self, data: bytes) -> None:
        self._parts = parts = parts_of(data)
        width, height = map(max, self._opened().size, parts.canvas or (0, 0))
        if (pixels := width * height) > MOST_PIXELS:
            raise RequestError(
                f"it has {width} by {height} pixels, which is more than {MOST_PIXELS}"
            )
        if max(width, height) > MOST_SIDE:
            raise RequestError(
                f"it has {width} by {height} pixels, and a side may have {MOST_SIDE} at most"
            )
        if parts.scans > MOST_SCANS:
            raise RequestError(f"it has {parts.scans} scans, which is more than {MOST_SCANS}")
        # The work of `shown`, in pixels of a usual file.
        self.cost = max(pixels, pixels * parts.scans // _USUAL_SCANS, _PIXELS_PER_BYTE * len(data))

    def shown(self) -> Image.Image:
        """Its first frame, upright, in sRGB and on white."""
        file, parts = self._opened(), self._parts
        frame = file.tile[0].extents if file.format == "GIF" else None  # It may not fill the image.
        colours, alpha = self._channels(file)
        image = in_srgb(colours, parts.profile or file.info.get("icc_profile", b""), parts.gamma)
        if alpha or parts.canvas or frame not in (None, (0, 0, *image.size)):
            page = Image.new("RGB", parts.canvas or image.size, "white")
            page.paste(image.crop(frame), frame or parts.corner, alpha and alpha.crop(frame))
            image = page
        turn = _TURNS.get(orientation_in(parts.exif or file.info.get("exif", b"")))
        return image if turn is None else image.transpose(turn)

    def _opened(self) -> ImageFile.ImageFile:
        try:
            return Image.open(io.BytesIO(self._parts.file), formats=FORMATS)
        except Image.UnidentifiedImageError:
            problem = f"its header is damaged, or its format is not one of {', '.join(FORMATS)}"
            raise ValueError(problem) from None
        except Image.DecompressionBombError:
            raise RequestError(f"it has more than {MOST_PIXELS} pixels") from None

    def _channels(self, file: ImageFile.ImageFile) -> tuple[Image.Image, Image.Image | None]:
        """Its colours as L, RGB or CMYK, and its alpha."""
        key, bits = file.info.get("transparency"), self._parts.bits
        if file.mode == "I;16":  # Pillow would clip these, and show nearly all as white.
            samples = np.asarray(file)
            alpha = None if key is None else Image.fromarray(samples != key)
            return Image.fromarray((samples >> 8).astype(np.uint8)), alpha
        if key is not None and bits == 16:
            return file, self._unlike(file, key)
        if key is not None and file.mode == "L":  # Pillow scales the samples, but not this.
            file.info["transparency"] = key * 255 // (2**bits - 1)
        mode = "CMYK" if file.mode == "CMYK" else "L" if file.mode in ("1", "L", "LA") else "RGB"
        if not file.has_transparency_data:
            return file.convert(mode), None
        image = file.convert(f"{mode}A")
        return image.convert(mode), image.getchannel("A")

    def _unlike(self, file: Image.Image, key: tuple[int, ...]) -> Image.Image:
        """The pixels that are not this 16-bit colour. Pillow reads only one byte of a sample."""
        low = self._opened()
        low.tile = [tile._replace(args="RGB;16L") for tile in low.tile]
        high_key, low_key = np.divmod(key, 256)
        differs = (np.asarray(file) != high_key) | (np.asarray(low) != low_key)
        return Image.fromarray(differs.any(-1))
