"""What a suite stores about the image processor of a Hugging Face model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ImageProcessor:
    """What a processor does to RGB pixels from 0 to 1."""

    channels: list[int]
    """The model gets red, green and blue in this order."""
    mean: list[float]
    std: list[float]
    """Both have a value for each of the model's channels."""
    size: list[int]
    """Its pictures have this height and width."""
    border: list[int] | None
    """A picture of that size with this many pixels added at the top, bottom, left and right is only
    cropped back to itself. This is None if the processor resamples every picture."""
