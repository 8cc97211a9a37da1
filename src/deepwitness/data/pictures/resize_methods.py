"""The ways to bring a picture to a size whose aspect ratio may differ from its own."""

from PIL import Image, ImageOps

METHODS = {
    "stretch": "stretched",
    "crop": "cropped at the centre",
    "pad": "padded with black",
}
"""These are the values of `--resize`, each with the words that a note uses for it."""
DEFAULT_METHOD = "crop"
"""Classifiers are usually evaluated on a centre crop, which keeps the shapes that they learned."""


def resized(image: Image.Image, size: tuple[int, int], method: str) -> Image.Image:
    """Return the image at `size`, a height and a width, with bilinear interpolation."""
    height, width = size
    if method == "stretch":
        return image.resize((width, height), Image.Resampling.BILINEAR)
    if method == "crop":
        return ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    # Pillow's own `pad` fails on a strip so thin that it rounds to no pixels.
    scale = min(width / image.width, height / image.height)
    inner = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    padded = Image.new(image.mode, (width, height))
    corner = (width - inner[0]) // 2, (height - inner[1]) // 2
    padded.paste(image.resize(inner, Image.Resampling.BILINEAR), corner)
    return padded
