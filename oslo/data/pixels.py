"""Brings an image of any mode to the 8-bit RGB that a viewer would show. It needs the `images` extra.

Pillow's own conversion drops transparency, whatever colour lies under it, and clips deeper values at 255.
"""

import numpy as np
from PIL import Image, ImageOps

_MOST_16_BITS = 65535
_UNMULTIPLIED = {"La": "LA", "RGBa": "RGBA"}


def as_shown(image: Image.Image) -> Image.Image:
    """Upright as its EXIF data says, and on white. Raises ValueError if its values have no known scale."""
    is_pgm = image.format == "PPM"  # which a copy forgets
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image, has_16_bits=image.mode.startswith("I;16") or (is_pgm and image.mode == "I"))
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert(_UNMULTIPLIED.get(image.mode, "RGBA")).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _in_8_bits(image: Image.Image, has_16_bits: bool) -> Image.Image:
    """For shades of grey. 32-bit modes state no white, so it is the least of the usual ones that no value exceeds."""
    values = np.asarray(image)
    whites = [1, 255] if image.mode == "F" else [255, _MOST_16_BITS]
    if has_16_bits:
        whites = [_MOST_16_BITS]
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= whites[-1]:
        raise ValueError(f"its values go from {low:g} to {high:g}, which is no scale of grey. Save it in 8 or 16 bits")
    white = next(white for white in whites if high <= white)
    grey = np.rint(values * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
