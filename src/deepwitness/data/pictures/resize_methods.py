"""The ways to bring a picture to a size whose aspect ratio may differ from its own.

A size is a height and a width.
"""

from PIL import Image, ImageColor, ImageOps

METHODS = {
    "stretch": "stretched",
    "crop": "cropped at the centre",
    "pad": "padded with black",
}
"""These are the values of `--resize`, each with the words that a note uses for it."""
DEFAULT_METHOD = "crop"
"""Classifiers are usually evaluated on a centre crop, which keeps the shapes that they learned."""
LETTERBOX_GREY = "rgb(114, 114, 114)"
"""YOLO models are trained on pictures that are padded with this colour."""


def resized(
    image: Image.Image, size: tuple[int, int], method: str, fill: str | None = None
) -> Image.Image:
    """Return the image at `size`, with bilinear interpolation. Padding is black, or the `fill`."""
    height, width = size
    if method == "stretch":
        return image.resize((width, height), Image.Resampling.BILINEAR)
    if method == "crop":
        return ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    # Pillow's own `pad` fails on a strip so thin that it rounds to no pixels.
    left, top, right, bottom = map(int, frame_within((image.height, image.width), size, method))
    colour = ImageColor.getcolor(fill, image.mode) if fill else 0
    padded = Image.new(image.mode, (width, height), colour)
    padded.paste(image.resize((right - left, bottom - top), Image.Resampling.BILINEAR), (left, top))
    return padded


def frame_within(
    own_size: tuple[int, int], size: tuple[int, int], method: str
) -> tuple[float, float, float, float]:
    """Return the left, top, right and bottom edge of a whole picture once it is `resized`."""
    (own_height, own_width), (height, width) = own_size, size
    if method == "stretch":
        return 0, 0, width, height
    if method == "crop":
        left = min(width - own_width * height / own_height, 0) / 2
        top = min(height - own_height * width / own_width, 0) / 2
        return left, top, width - left, height - top
    scale = min(width / own_width, height / own_height)
    inner_height, inner_width = (max(round(side * scale), 1) for side in own_size)
    left, top = (width - inner_width) // 2, (height - inner_height) // 2
    return left, top, left + inner_width, top + inner_height
