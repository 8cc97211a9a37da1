"""Recognising and scaling *deep* images, which have more than 8 bits a value."""

import numpy as np
from PIL import Image

_TIFF_BITS_TAG = 258


def is_deep_grey(image: Image.Image) -> bool:
    """Return whether it is 16-bit grey, which Pillow widens to 32 bits for some formats."""
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))


def is_deep_colour(image: Image.Image) -> bool:
    """Return whether an undecoded file has 16-bit channels, of which Pillow keeps 8."""
    tiles = getattr(image, "tile", ())
    is_wide = image.format in ("PNG", "TIFF") and any(";16" in str(tile[3]) for tile in tiles[:1])
    return is_wide and not is_deep_grey(image)


def white_level(image: Image.Image) -> int:
    """Return the largest value that a deep grey image can hold. A TIFF may declare 12 bits."""
    bits: int = getattr(image, "tag_v2", {}).get(_TIFF_BITS_TAG, (16,))[0]
    return (1 << bits) - 1


def brightness(image: Image.Image) -> float:
    """Return the image's largest value, as a share of the largest that it can hold."""
    if is_deep_grey(image):
        return float(np.asarray(image).max() / white_level(image))
    return float(np.asarray(image.convert("RGB")).max() / 255)


def to_eight_bits(image: Image.Image) -> Image.Image:
    """Return a deep grey image scaled to 8 bits. Pillow's `convert` would clip it at 255."""
    white = white_level(image)
    scaled = (np.asarray(image, np.uint32) * 255 + white // 2) // white
    return Image.fromarray(scaled.astype(np.uint8))
