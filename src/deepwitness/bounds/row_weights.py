"""The weights of a batch of rows on one tensor of a network, and their way back through operators.

A *row* is an affine function of the network's values. One that stands for a neuron of a feature map
reads only a *window* of each earlier map, its receptive field. So only that window is stored, and a
convolution is never made dense. A *table* holds one number for each value of a tensor, in each box.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.bounds import windows
from deepwitness.bounds.windows import Window
from deepwitness.core.arrays import Shape
from deepwitness.graph.ops.base import Op
from deepwitness.graph.ops.joining import Add, Concatenate
from deepwitness.graph.ops.kernel import Kernel
from deepwitness.graph.ops.linear import Convolution, Dense, Scale
from deepwitness.graph.ops.pooling import AveragePool, Pad, Sliding
from deepwitness.graph.ops.shaping import Reshape, Select

MANY_CHANNELS = 32
"""From here on, one matrix product is faster than PyTorch's transposed convolution in float64."""


class Tap(Sliding):
    """Takes one value of each window, by a kernel of size 1 whose negative padding crops."""

    def __call__(self, *operands: Tensor) -> Tensor:
        down, across = self.kernel.stride
        return self.kernel.pad(operands[0])[..., ::down, ::across]


def as_table(values: Tensor) -> Tensor:
    """Lay a batch out as (boxes, positions + 1, channels). The last position is all zero, and
    stands for every place outside the map. A tensor that is no feature map has one position."""
    table = values.flatten(2).mT if values.dim() == 4 else values.reshape(len(values), 1, -1)
    return functional.pad(table, (0, 0, 0, 1)).contiguous()


def from_table_order(values: Tensor, shape: Shape) -> Tensor:
    """Give the last axis, which is in the order of a table, the tensor's own shape."""
    if len(shape) != 3:
        return values.reshape(*values.shape[:-1], *shape)
    return torch.unflatten(values, -1, (*shape[1:], shape[0])).movedim(-1, -3)


@dataclass(frozen=True)
class RowWeights:
    """The weights on a tensor of this `shape`: on a window of it for each row, or on all of it."""

    values: Tensor
    """Their shape is (boxes, rows, height, width, channels) on a feature map, and otherwise
    (boxes, rows, 1, 1, values)."""
    shape: Shape
    window: Window | None = None

    @classmethod
    def whole(cls, values: Tensor, shape: Shape) -> "RowWeights":
        """Take weights of the shape (boxes, rows, ...), in the tensor's own order."""
        if len(shape) == 3:
            return cls(values.reshape(*values.shape[:2], *shape).movedim(2, -1).contiguous(), shape)
        return cls(values.reshape(*values.shape[:2], 1, 1, -1), shape)

    @classmethod
    def of_neurons(cls, neurons: Tensor, signs: Tensor, shape: Shape) -> "RowWeights":
        """Return rows that each read one value, by its flat index, with the weight 1 or -1."""
        channels, window = math.prod(shape), None
        if len(shape) == 3:
            channels, height, width = shape
            window = Window(torch.stack([neurons // width % height, neurons % width], -1))
            neurons = neurons // (height * width)
        values = signs.new_zeros(*neurons.shape, channels)
        values.scatter_(2, neurons[..., None], signs[..., None])
        return cls(values[:, :, None, None], shape, window)

    @property
    def flat(self) -> Tensor:
        """The weights as (boxes, rows, values), in the order of `read`."""
        return self.values.flatten(2)

    def read(self, table: Tensor) -> Tensor:
        """Return a table's number for each weight. Rows without windows share theirs."""
        if self.window is None:
            return table[:, :-1].reshape(len(table), 1, -1)
        first = table.shape[1] * torch.arange(len(table), device=table.device)
        chosen = table.flatten(0, 1).index_select(0, (self._places + first[:, None, None]).ravel())
        return chosen.view(*self.values.shape[:2], -1)

    def scaled(self, flat: Tensor) -> "RowWeights":
        """Return other weights in the same places, which are products with a table."""
        window = self.window and replace(self.window, is_masked=True)
        return RowWeights(flat.view(self.values.shape), self.shape, window)

    def without_window(self) -> "RowWeights":
        if self.window is None:
            return self
        (boxes, rows), (channels, height, width) = self.values.shape[:2], self.shape
        size = height * width
        first = size * torch.arange(boxes * rows, device=self.values.device).view(boxes, rows, 1)
        places = (self._places + first).masked_fill_(self._places == size, boxes * rows * size)
        maps = self.values.new_zeros(boxes * rows * size + 1, channels)
        maps.index_copy_(0, places.ravel(), self.values.reshape(-1, channels))
        return RowWeights(maps[:-1].view(boxes, rows, height, width, channels), self.shape)

    def in_own_order(self) -> Tensor:
        """Return all weights, in the shape (boxes, rows, *shape)."""
        return from_table_order(self.without_window().flat, self.shape)

    def on(self, indices: Tensor) -> Tensor:
        """Return the weights on some values, by their flat indices, as (boxes, rows, indices)."""
        if len(self.shape) == 3:
            positions = self.shape[1] * self.shape[2]
            indices = indices % positions * self.shape[0] + indices // positions
        flat = self.without_window().flat
        return flat.gather(2, indices.expand(*flat.shape[:2], -1))

    def __add__(self, other: "RowWeights") -> "RowWeights":
        a, b = self.window, other.window
        if a is None or b is None or a.stride != b.stride or a.positions is not b.positions:
            if (
                a
                and b
                and (both := windows.summed((self.values, a), (other.values, b), self.shape))
            ):
                return RowWeights(both[0], self.shape, both[1])
            values = self.without_window().values + other.without_window().values
            return RowWeights(values, self.shape)
        parts = (self.values, a.shift), (other.values, b.shift)
        top, left = (min(shift[axis] for _, shift in parts) for axis in (0, 1))
        bottom, right = (max(s[axis] + v.shape[2 + axis] for v, s in parts) for axis in (0, 1))
        first, second = (
            _padded(v, y - top, bottom - y - v.shape[2], x - left, right - x - v.shape[3])
            for v, (y, x) in parts
        )
        window = replace(a, shift=(top, left), is_masked=a.is_masked and b.is_masked)
        return RowWeights(first + second, self.shape, window)

    def narrowed(self) -> "RowWeights":
        """Return the same weights, on windows if they have none and are zero outside small ones."""
        found = None if self.window else windows.narrowed(self.values, self.shape)
        return self if found is None else RowWeights(found[0], self.shape, found[1])

    def through(self, op: Op, shapes: list[Shape]) -> list["RowWeights"]:
        """Return the weights on the operands, of these shapes, of an affine operator."""
        keeps_shape = all(shape == self.shape for shape in shapes)
        if keeps_shape and isinstance(op, Add | Reshape):
            return [self] * len(shapes)
        if keeps_shape and isinstance(op, Scale):
            table = as_table(op.weight.to(self.values).expand(1, *self.shape))
            return [self.scaled(self.flat * self.read(table.expand(len(self.values), -1, -1)))]
        if isinstance(op, Concatenate) and op.axis == 0 and len(self.shape) == 3:
            parts = self.values.split_with_sizes([shape[0] for shape in shapes], -1)
            return [
                RowWeights(part.contiguous(), shape, self.window)
                for part, shape in zip(parts, shapes, strict=True)
            ]
        if isinstance(op, Convolution):
            return [self._through_convolution(op, shapes[0])]
        if self.window is not None and isinstance(op, AveragePool | Pad | Tap):
            return [self._through_pool(op, shapes[0])]
        if isinstance(op, Select) and (selected := self._through_selection(op, shapes[0])):
            return [selected]
        values = self.in_own_order()
        if isinstance(op, Dense):
            return [RowWeights.whole(values @ op.weight.to(values), shapes[0])]
        if isinstance(op, Reshape):
            return [RowWeights.whole(values, shapes[0])]
        gradients = _transposed(op, values.flatten(0, 1), shapes)
        return [
            RowWeights.whole(torch.unflatten(gradient, 0, values.shape[:2]), shape)
            for gradient, shape in zip(gradients, shapes, strict=True)
        ]

    def _through_selection(self, op: Select, shape: Shape) -> "RowWeights | None":
        """Keep the windows if neighbours come from neighbours, as they do in upsampling."""
        if self.window is None or len(shape) != 3:
            return None
        table = as_table(1 + op.indices.to(self.values.device)[None])
        sources = self.read(table.expand(len(self.values), -1, -1)) - 1
        channel, place = sources // (shape[1] * shape[2]), sources % (shape[1] * shape[2])
        targets = torch.stack([channel, place // shape[2], place % shape[2]])
        found = windows.scattered(self._masked().flatten(2), targets, sources >= 0, shape)
        return found and RowWeights(found[0], shape, found[1])

    def _through_convolution(self, op: Convolution, shape: Shape) -> "RowWeights":
        is_wide = op.groups == 1 and min(op.weight.shape[:2]) >= MANY_CHANNELS
        if is_wide and self.window is not None and self.values.dtype == torch.float64:
            masked, weight = self._masked(), op.weight.to(self.values).movedim(1, -1)
            terms = torch.unflatten(masked @ weight.flatten(1), -1, weight.shape[1:])
            return self.spread(terms, op.kernel, shape)
        kernel, maps = op.kernel, self._masked().flatten(0, 1).movedim(-1, 1)
        is_padded_alike = self.window is None and kernel.before == kernel.after
        padding, unread = (0, 0), [0, 0]
        if is_padded_alike:
            padding = kernel.before
            room = [shape[1 + i] + 2 * padding[i] - kernel.extent(i) for i in (0, 1)]
            unread = [room[i] % kernel.stride[i] for i in (0, 1)]
        weight = op.weight.to(maps)
        maps = functional.conv_transpose2d(
            maps, weight, None, kernel.stride, padding, unread, op.groups, kernel.dilation
        )
        values = torch.unflatten(maps.movedim(1, -1), 0, self.values.shape[:2])
        if self.window is None and not is_padded_alike:
            top, left = kernel.before
            bottom, right = shape[1] + top - values.shape[2], shape[2] + left - values.shape[3]
            values = _padded(values, -top, bottom, -left, right)
        return self._before(values.contiguous(), kernel, shape)

    def _through_pool(self, op: Sliding, shape: Shape) -> "RowWeights":
        shares = (self._masked() / op.fan_in)[..., None, None, :]
        return self.spread(shares.expand(-1, -1, -1, -1, *op.kernel.size, -1), op.kernel, shape)

    def spread(self, terms: Tensor, kernel: Kernel, shape: Shape) -> "RowWeights":
        """Add up what each position passes to each member of the kernel, whose two axes come before
        that of the channels. Weights without a window need a kernel without padding."""
        (down, across), dilation = kernel.stride, kernel.dilation
        height, width = ((terms.shape[2 + i] - 1) * kernel.stride[i] + 1 for i in (0, 1))
        size = height + kernel.extent(0) - 1, width + kernel.extent(1) - 1
        values = terms.new_zeros(*terms.shape[:2], *size, shape[0])
        for y, x in itertools.product(*map(range, kernel.size)):
            top, left = y * dilation[0], x * dilation[1]
            part = values[:, :, top : top + height : down, left : left + width : across]
            part.add_(terms[..., y, x, :])
        if self.window is None:  # An unpadded kernel may leave the last rows and columns unread.
            values = _padded(values, 0, shape[1] - size[0], 0, shape[2] - size[1])
        return self._before(values, kernel, shape)

    def _before(self, values: Tensor, kernel: Kernel, shape: Shape) -> "RowWeights":
        """Place the weights that have passed a kernel. A window as large as the map is dropped."""
        weights = RowWeights(values, shape, self.window and self.window.before(kernel))
        is_large = windows.is_large(values.shape[2], values.shape[3], shape)
        return weights.without_window() if is_large else weights

    def _masked(self) -> Tensor:
        """Return the weights without those on the padding, which is constant."""
        if self.window is None or self.window.is_masked:
            return self.values
        is_inside = self._places < self.shape[1] * self.shape[2]
        return self.values * is_inside.view(*self.values.shape[:4], 1)

    @cached_property
    def _places(self) -> Tensor:
        """Each window's positions in a table, of the shape (boxes, rows, height * width)."""
        assert self.window is not None
        window, (_, height, width) = self.window, self.shape
        y, x = (
            window.positions[..., axis, None] * window.stride[axis]
            + torch.arange(self.values.shape[2 + axis], device=self.values.device)
            + window.shift[axis]
            for axis in (0, 1)
        )
        outside = height * width
        y = (y * width).masked_fill_((y < 0) | (y >= height), outside)
        x = x.masked_fill_((x < 0) | (x >= width), outside)
        return (y[..., None] + x[..., None, :]).clamp_(max=outside).flatten(2)


def _padded(values: Tensor, top: int, bottom: int, left: int, right: int) -> Tensor:
    if not (top or bottom or left or right):
        return values
    return functional.pad(values, (0, 0, left, right, top, bottom))


def _transposed(op: Op, weights: Tensor, shapes: list[Shape]) -> tuple[Tensor, ...]:
    """Apply the transpose of any affine operator, which is its gradient."""
    with torch.enable_grad():
        operands = [weights.new_zeros(len(weights), *shape).requires_grad_() for shape in shapes]
        # Given the weights as an argument, PyTorch would first import SymPy, which takes a second.
        total = (op(*operands) * weights).sum()
        return torch.autograd.grad(total, operands, create_graph=weights.requires_grad)
