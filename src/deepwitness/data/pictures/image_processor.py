"""The image processor that a model's configuration describes.

A processor, as in Hugging Face's libraries, resizes and normalises pictures for the model.
"""

from dataclasses import dataclass

from deepwitness.data.preprocessing import Normalisation


@dataclass(frozen=True)
class ImageProcessor:
    """What a processor does to RGB pixels from 0 to 1. A suite stores this."""

    channels: list[int]
    """The model gets red, green and blue in this order. A model of grey pictures has one entry."""
    mean: list[float]
    std: list[float]
    """Both have a value for each of the model's channels."""
    size: list[int]
    """Its pictures have this height and width."""
    border: list[int] | None
    """A picture of that size with this many pixels added at the top, bottom, left and right is only
    cropped back to itself. This is None if the processor resamples every picture."""


@dataclass(frozen=True)
class Configuration:
    """The preprocessing that comes with a model which does not apply it itself."""

    normalisation: Normalisation | None
    """Pixels from 0 to 1 need this, in the model's order of channels. It is None if the model
    scales its input in a way that the configuration does not explain."""
    files: dict[str, bytes]
    """These files, by name, give another ONNX file beside them the same preprocessing."""
    obstacle: str | None = None
    """Why the preprocessing cannot be followed. The model then needs `--mean` and `--std`."""
