"""However a picture is stored, the model gets what a viewer shows on a white page."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from oslo.data.images import open_image
from oslo.training import DatasetWithImages
from tests.images.test_records import processor_for
from tests.support.chats import assistant, user

_RADIUS = np.hypot(*np.mgrid[-7:9, -9:15])  # off the centre, so that a turn or a flip shows
INK = np.where((_RADIUS > 3) & (_RADIUS < 6), 255, 0).astype(np.uint8)
INK[0] = 102  # a stripe that is partly transparent, or grey
SHOWN = 255 - INK
BLACK = np.zeros_like(INK)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def on_nothing():
    return Image.fromarray(np.dstack([BLACK, BLACK, BLACK, INK]))


def with_palette(colours):
    image = Image.fromarray(np.searchsorted([0, 102, 255], INK).astype(np.uint8))
    image.putpalette([shade for shade in colours for _ in range(3)])
    return image


def keyed(scale=1, dtype=np.uint8):
    """The background has the shade 1."""
    return Image.fromarray(np.where(INK == 0, 1, SHOWN.astype(dtype) * scale).astype(dtype))


def turned(kind, **options):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(on_nothing().transpose(Image.Transpose.ROTATE_90), kind, exif=exif, **options)


def deep(dtype=np.uint16):
    return Image.fromarray((SHOWN.astype(np.uint16) * 257).astype(dtype))


STORED = {
    "RGBA": lambda: saved(on_nothing()),
    "grey and alpha": lambda: saved(on_nothing().convert("LA")),
    "WebP": lambda: saved(on_nothing(), "WEBP", lossless=True),
    "a palette with alpha": lambda: saved(with_palette([0, 0, 0]), transparency=bytes([0, 102, 255])),
    "GIF": lambda: saved(with_palette([1, 153, 0]), "GIF", transparency=0),
    "a transparent shade": lambda: saved(keyed(), transparency=1),
    "a transparent colour": lambda: saved(keyed().convert("RGB"), transparency=(1, 1, 1)),
    "a transparent shade of 16 bits": lambda: saved(keyed(257, np.uint16), transparency=1),
    "premultiplied": lambda: on_nothing().convert("RGBa"),
    "premultiplied grey": lambda: on_nothing().convert("LA").convert("La"),
    "16 bits": lambda: saved(deep()),
    "16 bits, big-endian": lambda: saved(deep(">u2"), "TIFF"),
    "16 bits in PGM": lambda: saved(deep(), "PPM"),
    "16 bits in 32": lambda: deep(np.int32),
    "8 bits in 32": lambda: Image.fromarray(SHOWN.astype(np.int32)),
    "floats": lambda: saved(Image.fromarray(SHOWN.astype(np.float32) / 255), "TIFF"),
    "CMYK": lambda: saved(Image.fromarray(SHOWN).convert("CMYK"), "JPEG", quality=100),
    "turned PNG": lambda: turned("PNG"),
    "turned TIFF": lambda: turned("TIFF"),
    "turned WebP": lambda: turned("WEBP", lossless=True),
}


@pytest.mark.parametrize("name", STORED)
def test_a_black_ring_is_a_black_ring_on_white(name):
    image = open_image(STORED[name]())
    assert image.mode == "RGB" and np.abs(np.asarray(image, int) - SHOWN[..., None]).max() <= 1


def test_the_model_gets_the_ring_of_a_transparent_file(chatty):
    files = saved(on_nothing()), saved(Image.fromarray(SHOWN))
    records = [{"messages": [user("?"), assistant("A ring.")], "images": [file]} for file in files]
    transparent, opaque = DatasetWithImages(records, processor_for("gemma3", chatty))
    assert torch.equal(transparent["pixel_values"], opaque["pixel_values"])


@pytest.mark.parametrize("value", [-1.0, 300.0, np.nan])
def test_values_with_no_known_scale_are_refused(value):
    with pytest.raises(ValueError, match="no scale of grey"):
        open_image(Image.fromarray(np.full((2, 2), value, np.float32)))
