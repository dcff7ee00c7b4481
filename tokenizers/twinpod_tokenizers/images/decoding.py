"""The one decoder: a file becomes upright 8-bit RGB, as a viewer shows it on white."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from twinpod_tokenizers.errors import ImageError, one_line

MAX_PIXELS = 120_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit is lower, and only warns.


def read_size(data: bytes) -> tuple[int, int]:
    """Width and height from the header alone. Turning the image upright can swap them."""
    with _opened(data) as image:
        return image.size


def decode(data: bytes) -> Image.Image:
    """Of an animation, or of several pages, the first."""
    with _opened(data) as image:
        image.load()
        upright = _in_eight_bits(ImageOps.exif_transpose(image))
        if not upright.has_transparency_data:
            return upright.convert("RGB")
        white = Image.new("RGBA", upright.size, "white")
        return Image.alpha_composite(white, upright.convert("RGBA")).convert("RGB")


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            width, height = image.size
            if width * height > MAX_PIXELS:
                raise ImageError(f"is {width}x{height}; the limit is {MAX_PIXELS:,} pixels")
            yield image
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise ImageError(f"is corrupt, or is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # each decoder reports damage in its own way
        raise ImageError(f"is corrupt: {one_line(error)}") from error


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deep greys to 255, where a viewer scales them."""
    if image.mode[0] not in "IF":
        return image
    values = np.asarray(image)
    scale = np.float32(255 if image.mode == "F" else 255 / 65535)
    greys = np.nan_to_num(values * scale).clip(0, 255).round().astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        greys[values == clear] = 255
    return Image.fromarray(greys)
