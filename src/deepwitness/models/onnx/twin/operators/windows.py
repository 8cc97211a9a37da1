"""The geometry of a window that slides over a feature map, for convolutions and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Window:
    """A sliding window. Each field has one entry for each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]
    """`before` and `after` are the widths of the padding."""

    @classmethod
    def of(
        cls,
        sizes: Sequence[int],
        kernel: Sequence[int],
        strides: list[int] | None = None,
        dilations: list[int] | None = None,
        pads: list[int] | None = None,
        auto_pad: str = "NOTSET",
    ) -> Self:
        """Return the window that ONNX's attributes describe, on a map of these sizes."""
        rank = len(kernel)
        strides, dilations = strides or [1] * rank, dilations or [1] * rank
        pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
        if auto_pad.startswith("SAME"):
            totals = [
                max((size - 1) // stride * stride + (width - 1) * dilation + 1 - size, 0)
                for size, width, stride, dilation in zip(
                    sizes, kernel, strides, dilations, strict=True
                )
            ]
            pads = halves(totals, more_after=auto_pad == "SAME_UPPER")
        return cls(list(kernel), strides, dilations, pads[:rank], pads[rank:])

    @property
    def spans(self) -> list[int]:
        """Return how many positions the window reaches over, gaps included."""
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def overhang(self, sizes: Sequence[int]) -> list[int]:
        """Return how far past the padding the last window reaches, if its count is rounded up."""
        extra = []
        for axis, (size, span) in enumerate(zip(sizes, self.spans, strict=True)):
            room = size + self.before[axis] + self.after[axis] - span
            beyond = -room % self.strides[axis]
            starts_in_padding = room + beyond >= size + self.before[axis]
            extra.append(0 if starts_in_padding else beyond)
        return extra

    def views(self, padded: Tensor) -> Tensor:
        """Return the windows of a padded map, with their own axes after all others."""
        for axis, span in enumerate(self.spans):
            padded = padded.unfold(axis + 2, span, self.strides[axis])[..., :: self.dilations[axis]]
        return padded


def halves(totals: list[int], more_after: bool) -> list[int]:
    """Split each total into two pads, in ONNX's order: all before, then all after."""
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return smaller + larger if more_after else larger + smaller


def padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    """Pad the last axes of a tensor. A negative width crops it."""
    widths = [width for pair in reversed([*zip(before, after, strict=True)]) for width in pair]
    return functional.pad(x, widths, value=value) if any(widths) else x
