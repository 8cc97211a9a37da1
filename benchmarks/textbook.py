"""The textbook concolic method (Sun et al., 2018): one LP per test, with a variable per neuron.

It is the baseline of the benchmark, and the reference for the lazy LP in the tests, so it shares
nothing with that LP but the imported graph. It is written to be as fast as the method allows: signs
are bounds and not rows, the target's layer has one row, and the layers' matrices are built once.
"""

import math
import time

import highspy
import numpy as np
import torch
from scipy import sparse
from torch.nn import functional

from deepwitness.core.tolerances import MARGIN
from deepwitness.graph.ops.activations import Clip, Relu
from deepwitness.graph.ops.linear import Convolution
from deepwitness.graph.ops.pooling import MaxPool


class Textbook:
    def __init__(self, graph, deepest):
        self.graph = graph
        self.maps = {
            index: _affine_map(graph, graph.nodes[index])
            for index in graph.ancestors([deepest])[1:]
            if not isinstance(graph.nodes[index].op, Relu | Clip | MaxPool)
        }

    def encode(self, start, target, neuron, lower, upper):
        """The LP for the nearest input in the box that keeps the pattern and activates the neuron.

        Columns: the distance, the inputs, then the neurons of each earlier layer.
        """
        order = self.graph.ancestors([target])
        values = self.graph.run(start.double()[None], order)
        x = start.double().reshape(-1).numpy()
        kinks = [i for i in order if isinstance(self.graph.nodes[i].op, Relu | Clip)]
        width = 1 + len(x) + sum(self.graph.nodes[i].size for i in kinks)
        lows, highs = [[0.0], lower.reshape(-1).numpy()], [[math.inf], upper.reshape(-1).numpy()]

        def columns(first, count):
            return sparse.eye_array(count, width, k=first, format="csr")

        inputs, distance = columns(1, len(x)), columns(0, 1)[np.zeros(len(x), dtype=int)]
        rows = [(inputs + distance, x, math.inf), (inputs - distance, -math.inf, x)]
        forms = {0: (inputs, np.zeros(len(x)))}  # Each node as (matrix, offset) over the columns.
        for index in order[1:]:
            node = self.graph.nodes[index]
            matrix, offset = forms[node.operands[0]]
            operand = values[node.operands[0]]
            if index in kinks:
                own = columns(sum(map(len, lows)), node.size)
                low, high, slope, shift = _piece(node.op, operand.reshape(-1).numpy())
                rows.append((own - matrix, offset, offset))
                lows.append(low)
                highs.append(high)
                forms[index] = (sparse.diags_array(slope) @ own, shift)
            elif isinstance(node.op, MaxPool):
                winners, ahead, behind = _winners(node.op.kernel, operand)
                rows.append(
                    (matrix[ahead] - matrix[behind], offset[behind] - offset[ahead], math.inf)
                )
                forms[index] = (matrix[winners], offset[winners])
            else:
                weights, bias = self.maps[index]
                if index == target:
                    weights, bias = weights[[neuron]], bias[[neuron]]
                matrices, offsets = zip(*(forms[operand] for operand in node.operands), strict=True)
                forms[index] = (
                    weights @ sparse.vstack(matrices),
                    weights @ np.concatenate(offsets) + bias,
                )
        matrix, offset = forms[target]
        row = [0] if target in self.maps else [neuron]
        rows.append((matrix[row], MARGIN - offset[row], math.inf))
        return _model(rows, np.concatenate(lows), np.concatenate(highs))


def solve(lp, seconds=math.inf):
    """The LP's columns, or None if it is infeasible or time runs out."""
    solver = highspy.Highs()
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("time_limit", max(seconds, 0.0))
    solver.passModel(lp)
    solver.run()
    optimal = solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return np.array(solver.getSolution().col_value) if optimal else None


def concolic_loop(model, seed, box, seconds):
    """Run, rank, solve and run again. Returns the covered share, the tests and the LPs tried."""
    textbook = Textbook(model.graph, model.sites[-1].node)
    deadline = time.perf_counter() + seconds

    def pre_activations(test):
        return [values.reshape(-1) for values in model.run(test[None]).pre_activations]

    first = pre_activations(seed)
    scale = torch.cat([values.abs().mean().expand(len(values)) for values in first])
    starts = np.cumsum([0, *map(len, first)])
    tests, ranks, tried = [seed], (torch.cat(first) / scale)[None], 0
    covered = ranks[0] > 0
    while time.perf_counter() < deadline and not covered.all():
        test, neuron = divmod(int(ranks.masked_fill(covered, -math.inf).argmax()), len(covered))
        ranks[test, neuron] = -math.inf
        layer = np.searchsorted(starts, neuron, side="right") - 1
        sides = box.lower[0], box.upper[0]
        lp = textbook.encode(tests[test], model.sites[layer].node, neuron - starts[layer], *sides)
        tried += 1
        if (columns := solve(lp, deadline - time.perf_counter())) is not None:
            tests.append(torch.tensor(columns[1 : 1 + seed.numel()]).float().reshape(seed.shape))
            ranks = torch.cat([ranks, (torch.cat(pre_activations(tests[-1])) / scale)[None]])
            covered |= ranks[-1] > 0
    return float(covered.double().mean()), len(tests), tried


def _piece(op, u):
    """For each neuron: the ends of the piece that it is on, and that piece's slope and shift."""
    if isinstance(op, Relu):
        on = u > 0
        return np.where(on, 0, -np.inf), np.where(on, np.inf, 0), np.where(on, 1, op.slope), 0 * u
    piece = (u > op.low).astype(int) + (u >= op.high)
    ends = np.array([-np.inf, op.low, op.high, np.inf])
    return ends[piece], ends[piece + 1], 1.0 * (piece == 1), np.array([op.low, 0, op.high])[piece]


def _patches(kernel, maps):
    """(channels, members, positions) of what a kernel reads."""
    unfolded = functional.unfold(kernel.pad(maps), kernel.size, kernel.dilation, 0, kernel.stride)
    return unfolded.reshape(maps.shape[1], math.prod(kernel.size), -1).numpy()


def _numbered(shape):
    """Counted from 1, so that padding stands out."""
    return torch.arange(1, 1 + math.prod(shape), dtype=torch.float64).reshape(1, *shape)


def _winners(kernel, operand):
    members = _patches(kernel, _numbered(operand.shape[1:])).clip(min=0).astype(int) - 1
    best = _patches(kernel, operand).argmax(1, keepdims=True)
    winners = np.take_along_axis(members, best, 1)
    rivals = (members >= 0) & (members != winners)
    return winners.ravel(), np.broadcast_to(winners, members.shape)[rivals], members[rivals]


def _affine_map(graph, node):
    """The sparse matrix, over all its operands, and the bias of an affine node."""
    operands = [graph.nodes[operand] for operand in node.operands]
    sizes = [operand.size for operand in operands]

    def apply(flat):
        parts = zip(flat.split(sizes, dim=1), operands, strict=True)
        return node.op(*(part.reshape(-1, *operand.shape) for part, operand in parts)).flatten(1)

    bias = apply(torch.zeros(1, sum(sizes), dtype=torch.float64))
    if isinstance(node.op, Convolution) and node.op.groups == 1:
        members = _patches(node.op.kernel, _numbered(operands[0].shape)).astype(int) - 1
        columns, weights, rows = np.broadcast_arrays(
            members.reshape(1, -1, members.shape[2]),
            node.op.weight.double().flatten(1).numpy()[..., None],
            np.arange(node.size).reshape(node.shape[0], 1, -1),
        )
        inside = columns >= 0
        entries = weights[inside], (rows[inside], columns[inside])
        return sparse.csr_array(entries, shape=(node.size, sizes[0])), bias[0].numpy()
    units = (functional.one_hot(part, sum(sizes)) for part in torch.arange(sum(sizes)).split(256))
    blocks = [sparse.csr_array((apply(unit.double()) - bias).numpy().T) for unit in units]
    return sparse.hstack(blocks, format="csr"), bias[0].numpy()


def _model(rows, lows, highs):
    matrix = sparse.vstack([matrix for matrix, _, _ in rows], format="csc")
    lp = highspy.HighsLp()
    lp.num_row_, lp.num_col_ = matrix.shape
    lp.col_cost_ = 1.0 * (np.arange(len(lows)) == 0)
    lp.col_lower_, lp.col_upper_ = lows, highs
    lp.row_lower_, lp.row_upper_ = (
        np.concatenate([np.broadcast_to(row[side], row[0].shape[0]) for row in rows])
        for side in (1, 2)
    )
    lp.a_matrix_.start_, lp.a_matrix_.index_, lp.a_matrix_.value_ = (
        matrix.indptr,
        matrix.indices,
        matrix.data,
    )
    return lp
