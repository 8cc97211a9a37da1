"""Opens a program that `torch.export` made, from a `.pt2` file or from an object."""

import logging
import math
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.export import ExportedProgram

from deepwitness.core import limits
from deepwitness.core.errors import InputError, first_line, untrusted
from deepwitness.models.formats.model_file import reading
from deepwitness.models.formats.stored_network import StoredNetwork
from deepwitness.models.inputs import ModelInput
from deepwitness.models.pytorch.archive import check_archive
from deepwitness.models.pytorch.interpreter import Step
from deepwitness.models.pytorch.nested import map_leaves, tensors_in
from deepwitness.models.pytorch.program_batch import free_batch
from deepwitness.models.pytorch.program_file import parse_program
from deepwitness.models.pytorch.program_graph import ExportedModule, Program, ProgramInput
from deepwitness.models.pytorch.program_object import translate_program
from deepwitness.models.pytorch.program_values import NeedsTrustError

_BATCH_VALUES = 8 * limits.VALUES
"""The most values in one tensor for a whole batch, since the file also chooses the batch size."""


def read_program(path: Path, trust: bool) -> StoredNetwork:
    """Read a `.pt2` file. Only with `trust` may PyTorch's own loader, which runs code, be used."""
    with reading(path):
        check_archive(path, "program")
        try:
            program = parse_program(path)
        except NeedsTrustError as reason:
            if not trust:
                remedy = "Give the module as file.py:factory with --weights"
                raise untrusted(path, str(reason), remedy) from None
            program = translate_program(path, _load_with_pytorch(path, str(reason)))
        return _network(path, program)


def from_exported(program: ExportedProgram) -> StoredNetwork:
    name = "the exported program"
    with warnings.catch_warnings(action="ignore"):
        return _network(name, translate_program(name, program))


def _load_with_pytorch(path: Path, reason: str) -> ExportedProgram:
    log = logging.getLogger("torch.export")  # It would print a traceback for each failure.
    disabled, log.disabled = log.disabled, True
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:  # The file's own code may raise anything.
        raise InputError(
            f"{path} {reason}, and PyTorch {torch.__version__} cannot load it "
            f"({first_line(error)}).\nSave it again with this version's torch.export.save, or "
            "give the module as file.py:factory with --weights."
        ) from error
    finally:
        log.disabled = disabled


def _network(name: object, program: Program) -> StoredNetwork:
    _check_inputs(name, program.inputs)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        _trial_run(name, program)
        if not program.batch_axis.free:
            program = free_batch(program) or program
    batch = None if program.batch_axis.free else program.batch_axis.example
    inputs = tuple(map(_model_input, program.inputs))
    shape = inputs[0].shape if len(inputs) == 1 else None
    return StoredNetwork(ExportedModule(program), shape, batch, program.notes, inputs=inputs)


def _model_input(entry: ProgramInput) -> ModelInput:
    dtype = torch.float32 if entry.dtype == torch.bfloat16 else entry.dtype  # NumPy lacks it.
    shape = tuple(None if axis.free else axis.example for axis in entry.axes[1:])
    return ModelInput(entry.name, np.dtype(str(dtype).removeprefix("torch.")), shape)


def _check_inputs(name: object, inputs: list[ProgramInput]) -> None:
    for entry in inputs:
        sizes = tuple(axis.example for axis in entry.axes)
        # One of several inputs may be a single number per row, and so have only the batch axis.
        has_axes = len(sizes) >= (2 if len(inputs) == 1 else 1)
        is_batch = has_axes and sizes[0] == inputs[0].axes[0].example
        if not is_batch or not all(type(size) is int and size > 0 for size in sizes):
            raise InputError(
                f"{name} takes {entry.name} as a tensor of shape {sizes}, which is not a batch of "
                "inputs.\nExport it with an example whose first axis counts the inputs."
            )
    if not any(entry.dtype.is_floating_point for entry in inputs):
        raise InputError(
            f"{name} takes {inputs[0].dtype}, and deepwitness gives a model real numbers.\n"
            "Export it with a floating-point example."
        )


def _trial_run(name: object, program: Program) -> None:
    """Run the program once, so that one that is broken or too large is refused here."""
    count = 2 if program.batch_axis.free else program.batch_axis.example
    shapes = [(count, *(axis.example for axis in entry.axes[1:])) for entry in program.inputs]

    def check(values: int) -> None:
        limits.check_values(name, values // count)
        if values > _BATCH_VALUES:
            raise InputError(
                f"{name} has a tensor of {values:,} values for its batch of {count:,}, and the "
                f"limit is {_BATCH_VALUES:,}.\nExport it with a smaller or a dynamic batch."
            )

    def call(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        check(_result_size(step, args, kwargs))
        return step.call(args, kwargs)

    check(sum(map(math.prod, shapes)))
    module = ExportedModule(program)
    generator = torch.Generator().manual_seed(0)
    inputs = module.placed([entry.example(count, generator) for entry in program.inputs])
    try:
        module.run(inputs, call)
    except InputError:
        raise
    except Exception as error:  # An operator may raise anything.
        raise InputError(
            f"{name} cannot run on an input of its own shape, {', '.join(map(str, shapes))} "
            f"({first_line(error)}).\nExport it again."
        ) from error


def _result_size(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Return the size of a step's largest result without allocating it, or 0 if it is unknown."""

    def to_meta(leaf: Any) -> Any:
        return leaf.to("meta") if isinstance(leaf, Tensor) else leaf

    if not isinstance(step.function, OpOverload):
        return 0
    if any(a.name == "device" and a.kwarg_only for a in step.function._schema.arguments):
        kwargs = kwargs | {"device": torch.device("meta")}
    with suppress(Exception):
        result = step.call(*map_leaves(to_meta, (args, kwargs)))
        return max(tensor.numel() for tensor in tensors_in(result))
    return 0
