"""Reading Stanford's `.nnet`: a fully connected ReLU network and its normalisation, as text."""

from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from deepwitness.core import limits
from deepwitness.core.errors import InputError
from deepwitness.models.formats.model_file import Line, read_lines, reading
from deepwitness.models.formats.stored_network import StoredNetwork


class _Dense(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, relu: bool) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.relu = relu

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = functional.linear(inputs, self.weight, self.bias)
        return functional.relu(outputs) if self.relu else outputs


class NNet(nn.Module):
    """An `.nnet` network, computed as by the format's own evaluator.

    It clips and normalises the inputs, runs the layers, and scales the outputs back.
    """

    minima: Tensor
    maxima: Tensor
    means: Tensor
    """The mean of each input, and then one for all outputs. `ranges` has the same layout."""
    ranges: Tensor

    def __init__(self, layers: list[_Dense], **header: Tensor) -> None:
        super().__init__()
        for name, values in header.items():
            self.register_buffer(name, values)
        self.layers = nn.Sequential(*layers)
        self.normalises = bool(self.means.any() or (self.ranges != 1).any())

    def forward(self, inputs: Tensor) -> Tensor:
        values = torch.clamp(inputs, self.minima, self.maxima)
        if self.normalises:
            values = (values - self.means[:-1]) / self.ranges[:-1]
        outputs: Tensor = self.layers(values)
        return outputs * self.ranges[-1] + self.means[-1] if self.normalises else outputs


class _LineReader:
    """Hands out the file's lines in turn, as numbers."""

    def __init__(self, path: Path) -> None:
        self.remaining = read_lines(path, comment="//")[::-1]
        self.line = Line(path, 1, "")

    def words(self, what: str, count: int | None = None) -> list[str]:
        """Return the next line's comma-separated words. `what` names them in an error."""
        if not self.remaining:
            raise self.line.error(f"the file ends before {what}", "Save or copy it again.")
        previous, self.line = self.line, self.remaining.pop()
        if not self.remaining and previous.text.endswith(",") and not self.line.text.endswith(","):
            # A number that is cut short is still a number.
            raise self.line.error(
                "the last line lacks its comma, so the file seems truncated",
                "Copy it again, or add the comma if the line is whole.",
            )
        words = [word.strip() for word in self.line.text.removesuffix(",").split(",")]
        if count is not None and len(words) != count:
            raise self.line.error(f"expected {count:,} for {what}, and found {len(words):,} values")
        return words

    def sizes(self, what: str, count: int) -> list[int]:
        sizes = [self.line.value(word) for word in self.words(what, count)]
        if not all(size.is_integer() and size > 0 for size in sizes):
            raise self.line.error(f"{what} must be positive whole numbers")
        return [int(size) for size in sizes]

    def values(self, what: str, count: int, infinite: bool = False) -> Tensor:
        values = [self.line.value(word, infinite) for word in self.words(what, count)]
        return torch.tensor(values, dtype=torch.float64)


def read_nnet(path: Path) -> StoredNetwork:
    with reading(path):
        reader = _LineReader(path)
        sizes = _sizes(reader)
        reader.words("the unused flag")
        header = _normalisation(reader, sizes[0])
        layers = [
            _layer(reader, number, *pair, relu=number < len(sizes) - 1)
            for number, pair in enumerate(pairwise(sizes), 1)
        ]
        if reader.remaining:
            raise reader.remaining[-1].error("the file goes on after the last layer's biases")
    module = NNet(layers, **header).eval()
    note = (
        f"{path.name} normalises its inputs and scales its outputs back, so data, radii and "
        "outputs are in raw units, not normalised ones."
    )
    return StoredNetwork(module, (sizes[0],), notes=[note] if module.normalises else [])


def _sizes(reader: _LineReader) -> list[int]:
    if not reader.remaining:
        raise InputError(f"{reader.line.path} holds no network.\nSave or copy it again.")
    layers, inputs, outputs, _ = reader.sizes("the counts of layers, inputs, outputs and units", 4)
    limits.check_nodes(reader.line.path, layers)
    sizes = reader.sizes("the layer sizes", layers + 1)
    if (sizes[0], sizes[-1]) != (inputs, outputs):
        raise reader.line.error(
            f"the layer sizes give {sizes[0]} inputs and {sizes[-1]} outputs, but the line before "
            f"gives {inputs} and {outputs}"
        )
    return sizes


def _normalisation(reader: _LineReader, inputs: int) -> dict[str, Tensor]:
    minima = reader.values("the inputs' minima", inputs, infinite=True)
    maxima = reader.values("the inputs' maxima", inputs, infinite=True)
    if ((minima > maxima) | minima.isposinf() | maxima.isneginf()).any():
        raise reader.line.error("an input has no value between its minimum and its maximum")
    means = reader.values("the means of the inputs and the output", inputs + 1)
    ranges = reader.values("the ranges of the inputs and the output", inputs + 1)
    if not ranges.all():
        raise reader.line.error("a range is zero")
    return {"minima": minima, "maxima": maxima, "means": means, "ranges": ranges}


def _layer(reader: _LineReader, number: int, inputs: int, units: int, relu: bool) -> _Dense:
    weights = [reader.values(f"a row of layer {number}'s weights", inputs) for _ in range(units)]
    biases = [reader.values(f"a bias of layer {number}", 1) for _ in range(units)]
    return _Dense(torch.stack(weights), torch.cat(biases), relu)
