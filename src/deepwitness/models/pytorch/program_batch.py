"""Lets a program that was exported for one batch size take any.

Export writes the batch size into the graph as a constant. This file guesses which constants those
are, and keeps the guess only if the program still gives the same results on random inputs. A
program is a *block* of *steps*, each of which is one call of an operator.
"""

import math
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from deepwitness.models.pytorch.interpreter import Block, Step, Variable, variables_in
from deepwitness.models.pytorch.nested import tensors_in
from deepwitness.models.pytorch.program_graph import ExportedModule, Program, ProgramInput

_RESHAPES = {"view", "reshape", "_unsafe_view"}
_SIZE_POSITION = {
    **dict.fromkeys(["zeros", "ones", "empty", "full"], 0),
    **dict.fromkeys(["expand", "repeat", "new_zeros", "new_ones", "new_empty", "new_full"], 1),
    **dict.fromkeys(_RESHAPES, 1),
}
"""For each operator that takes a list of sizes: the position of that argument."""
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_SCALES = (1.0, 0.2, 4.0, 100.0)
"""The test rows get these scales in turn, so that an operator that mixes the rows shows."""
_TOLERANCE = 1e-4


def free_batch(program: Program) -> Program | None:
    """Return the program for any batch size, or None if that would change a row's result."""
    inputs = [
        replace(entry, axes=[replace(entry.axes[0], free=True), *entry.axes[1:]])
        for entry in program.inputs
    ]
    try:
        block, batched = _resized(program.block, program.batch_axis.example)
        freed = replace(program, block=block, inputs=inputs)
        agrees = _agrees(ExportedModule(program), ExportedModule(freed), batched)
    except Exception:  # The new sizes are a guess, which any operator may reject.
        return None
    return freed if agrees else None


def _resized(block: Block, batch: int) -> tuple[Block, set[Variable]]:
    """Rewrite the sizes that seem to hold the batch size, so that they follow the input's.

    Return the new block, and the variables whose size should then grow with the batch.
    """
    batch_size = Variable()
    steps = [Step(torch.ops.aten.sym_size.int, (block.parameters[0], 0), batch_size)]
    batched = set(block.parameters)
    initial_states = set(variables_in([s.args[1] for s in block.steps if s.name in _RECURRENT]))
    for step in block.steps:
        is_batched = not batched.isdisjoint(step.reads)
        if step.name in _SIZE_POSITION:
            position = _SIZE_POSITION[step.name]
            sizes = step.args[position]
            # A recurrent layer's initial state has its batch axis second.
            axis = 1 if step.name not in _RESHAPES and step.results in initial_states else 0
            size = sizes[axis] if isinstance(sizes, list) and len(sizes) > axis else None
            if step.name in _RESHAPES:
                grows = is_batched and isinstance(size, int) and size > 0 and size % batch == 0
            else:
                grows = size == batch and not (is_batched and step.name == "repeat")
            if grows and size:
                new_size = Variable()
                steps.append(Step(operator.mul, (batch_size, size // batch), new_size))
                args = list(step.args)
                args[position] = [*sizes[:axis], new_size, *sizes[axis + 1 :]]
                step = replace(step, args=tuple(args))
                is_batched = True
        if is_batched:
            batched.update(variables_in(step.results))
        steps.append(step)
    return replace(block, steps=steps), batched


def _agrees(fixed: ExportedModule, freed: ExportedModule, batched: set[Variable]) -> bool:
    """Return whether `freed` gives the results of `fixed`, on one row and on a larger batch."""
    batch = fixed.inputs[0].axes[0].example
    count = max(batch + 1, len(_SCALES) + 1)
    total = math.ceil(count / batch) * batch
    generator = torch.Generator().manual_seed(0)
    rows = fixed.placed([_test_rows(entry, total, generator) for entry in fixed.inputs])
    chunks = zip(*(torch.split(tensor, batch) for tensor in rows), strict=True)
    runs = [_run(fixed, list(chunk), batched) for chunk in chunks]
    expected = [torch.cat(chunks) for chunks in zip(*(outputs for outputs, _ in runs), strict=True)]
    _, fixed_sizes = runs[0]
    # Outputs that ignore the input would agree whatever happened to the rows.
    if all(_close(output[:count], output[:1].expand_as(output[:count])) for output in expected):
        return False
    for length in (1, count):
        outputs, sizes = _run(freed, [tensor[:length] for tensor in rows], batched)
        # A tensor that does not grow with the batch, such as its maximum, mixes the rows.
        if [size * batch for size in sizes] != [size * length for size in fixed_sizes]:
            return False
        if not all(_close(a, b[:length]) for a, b in zip(outputs, expected, strict=True)):
            return False
    return all(len(output) == total for output in expected)


def _test_rows(entry: ProgramInput, count: int, generator: torch.Generator) -> Tensor:
    """Return rows that differ from each other. Those of ids or a mask hold zeros and ones."""
    rows = entry.example(count, generator)
    if not rows.is_floating_point():
        return torch.randint(2, rows.shape, generator=generator).to(rows)
    for index, row in enumerate(rows):
        row.sub_(index % 2 / 2).mul_(_SCALES[index % len(_SCALES)])
    return rows


def _run(
    module: ExportedModule, inputs: list[Tensor], batched: set[Variable]
) -> tuple[list[Tensor], list[int]]:
    """Return the outputs, and the size of each tensor that should grow with the batch."""
    sizes: list[int] = []

    def call(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = step.call(args, kwargs)
        if not batched.isdisjoint(variables_in(step.results)):
            sizes.extend(tensor.numel() for tensor in tensors_in(result))
        return result

    return tensors_in(module.run(inputs, call)), sizes


def _close(actual: Tensor, expected: Tensor) -> bool:
    """Compare each row relative to its largest value. NaN is close to nothing."""
    if actual.shape != expected.shape:
        return False
    actual, expected = (t.reshape(len(t), -1).double() for t in (actual, expected))
    allowed = _TOLERANCE * expected.abs().amax(1, keepdim=True)
    return bool(((actual - expected).abs() <= allowed).all())
