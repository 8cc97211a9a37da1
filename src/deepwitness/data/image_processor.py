"""What a suite keeps of a model's own image processor."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ImageProcessor:
    """The steps that a processor applies to RGB pixels from 0 to 1."""

    channels: list[int]
    """The order in which the model gets red, green and blue."""
    mean: list[float]
    std: list[float]
    """Both have a value for each of the model's channels."""
    size: list[int]
    """The height and width of the pictures that it makes."""
    border: list[int] | None
    """The pixels at the top, bottom, left and right that a picture of that size needs around it,
    so that the processor only crops them off again. None if it resamples every picture."""
