"""Pictures with a model's boxes or masks drawn on them, for the report's galleries."""

import base64
import io

from PIL import Image

from deepwitness.core.answers import STRUCTURED, Answer, Reference
from deepwitness.core.task import SpatialTask
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Case

LONGEST_SIDE = 384
"""A picture is brought to this size before it is drawn on, so that the names are legible."""


def drawings(
    suite: Suite, task: SpatialTask, case: Case, seed_picture: Image.Image, picture: Image.Image
) -> dict[str, str]:
    """Return by their captions the data URLs of a case's labels, and its answers before and after.

    `seed_picture` shows the case's seed, and `picture` the case itself.
    """
    seed, views = suite.cases[case.seed], dict[str, tuple[Image.Image, Answer]]()
    if isinstance(seed.expected, Reference) and seed.expected.label is not None:
        views["labels"] = seed_picture, seed.expected.label
    views["answer" if case is seed else "original"] = seed_picture, seed.observed
    if case is not seed:
        views["changed"] = picture, case.observed
    class_names, urls = suite.model.get("classes", []), {}
    for caption, (image, answer) in views.items():
        drawn = _resized(image.convert("RGB"))
        if isinstance(answer, STRUCTURED):  # Outputs that are not finite have nothing to draw.
            drawn = task.draw(drawn, answer, class_names)
        urls[caption] = _jpeg_url(drawn)
    return urls


def _resized(image: Image.Image) -> Image.Image:
    scale = LONGEST_SIDE / max(image.size)
    size = max(round(scale * image.width), 1), max(round(scale * image.height), 1)
    return image.resize(size, Image.Resampling.NEAREST if scale > 2 else Image.Resampling.BICUBIC)


def _jpeg_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
