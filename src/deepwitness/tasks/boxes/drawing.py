"""Drawing boxes on a picture."""

from collections.abc import Sequence
from colorsys import hsv_to_rgb

from PIL import ImageDraw, ImageFont
from PIL.Image import Image

from deepwitness.core.class_names import class_name
from deepwitness.core.detections import Detections


def with_boxes(picture: Image, found: Detections, class_names: Sequence[str]) -> Image:
    """Return a copy with each box in its class's colour, under its name and any score below 1."""
    drawn = picture.convert("RGB")
    pen = ImageDraw.Draw(drawn)
    font = ImageFont.load_default(max(max(drawn.size) // 32, 10))
    line_width = max(max(drawn.size) // 192, 1)
    last = [drawn.width - 1, drawn.height - 1] * 2
    # The best box is drawn last, so that nothing covers its caption.
    for row in found.scores.argsort(kind="stable").tolist():
        left, top, right, bottom = (found.boxes[row].clip(0, 1) * last).round().tolist()
        if right < left or bottom < top:
            continue
        index, score = int(found.classes[row]), found.scores[row]
        colour = _colour(index)
        pen.rectangle((left, top, right, bottom), outline=colour, width=line_width)
        caption = " ".join(class_name(index, class_names).split())
        if found.ignored[row]:
            caption += " (ignored)"
        elif score < 1:
            caption += f" {score:.2f}"
        _, _, width, height = pen.textbbox((0, 0), caption, font)
        x, y = max(min(left, drawn.width - width - 3), 0), max(top - height - 1, 0)
        pen.rectangle((x, y, x + width + 2, y + height), fill=colour)
        pen.text((x + 1, y), caption, fill="black", font=font)
    return drawn


def _colour(index: int) -> tuple[int, ...]:
    """Return a light colour. Steps of the golden ratio keep the hues of nearby classes apart."""
    return tuple(round(255 * part) for part in hsv_to_rgb(index * 0.618034 % 1, 0.65, 1))
