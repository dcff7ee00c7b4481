"""Image files for tests."""

import io

import numpy as np
from PIL import Image


def noise(width, height, seed=0):
    values = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(values)


def saved(image, format="PNG", **settings):
    file = io.BytesIO()
    image.save(file, format, **settings)
    return file.getvalue()


def plain(colour, width=32, height=32):
    return saved(Image.new("RGB", (width, height), colour))
