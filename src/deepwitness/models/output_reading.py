"""From a model's outputs by name to the one row per input that its task reads.

The *task*, such as classification, turns that row into an answer. Most tasks read one output, and
others, such as detection, make their row from several.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, NamedArrays, Shape, to_numpy
from deepwitness.core.box_task import SortedTask
from deepwitness.core.errors import InputError
from deepwitness.core.task import MultiOutputTask, Task
from deepwitness.models.model_errors import ModelError
from deepwitness.models.outputs import ONLY_OUTPUT, OutputChoice
from deepwitness.models.source_traits import SourceTraits

TASK_SCORES = "<scores>"
"""Among a model's outputs, this is the name of what a task has read from several of them."""


class OutputReading(SourceTraits):
    """The part of a `Source` that chooses, joins and reads its outputs."""

    output_name: str = ONLY_OUTPUT
    """The output that the task reads. Some models show their outputs only once they have run."""
    reader: MultiOutputTask | None = None
    """The task, if it reads several outputs."""
    output_shape: Shape = ()
    """The shape of one input's outputs before they are flattened, once the model has run."""
    keeps_label_output = False

    def read_with(self, task: Task) -> None:
        """Let the task read the outputs from now on, if it reads several."""
        self.reader = task if isinstance(task, MultiOutputTask) else None

    def keep_label_output(self) -> None:
        """Use a label that the model returns, even where it also returns that label's scores."""
        self.keeps_label_output = True

    def _with_task_scores(self, outputs: NamedArrays, count: int) -> NamedArrays:
        """Add what the task reads to the outputs of one call, which may have sizes of their own."""
        if self.reader is None:
            return outputs
        numbers = {name: array for name, array in outputs.items() if array.dtype.kind in "fiub"}
        with torch.no_grad():
            scores = self.read_outputs({name: torch.from_numpy(numbers[name]) for name in numbers})
        if len(scores) != count:
            raise ModelError(
                f"the task reads {len(scores)} rows from the outputs of {self.name} for {count} "
                "inputs.",
                "Export the model with a batch of 1, or with a batch axis in each output.",
            )
        return {**outputs, TASK_SCORES: to_numpy(scores)}

    def join_outputs(self, pieces: list[Any]) -> NamedArrays:
        """Return the outputs of several calls as one, without those whose size has changed."""
        joined = {}
        for name, first in pieces[0].items():
            parts = [piece[name] for piece in pieces if name in piece]
            if len(parts) == len(pieces) and all(part[0].size == first[0].size for part in parts):
                shape = first.shape[1:]
                joined[name] = np.concatenate([part.reshape(len(part), *shape) for part in parts])
        if TASK_SCORES in pieces[0] and TASK_SCORES not in joined:
            raise ModelError(
                f"the number of values that the task reads of {self.name} depends on the input.",
                "Return the same number for every input: all boxes, for example, however weak.",
            )
        if self.reader is None and self.output_name not in joined:
            raise ModelError(
                f"the size of the output {self.output_name} of {self.name} depends on the input.",
                "Name an output of a fixed size with --output.",
            )
        return joined

    def task_rows(self, outputs: NamedArrays) -> Array:
        """Return what the task reads of the named outputs, shape (N, outputs)."""
        if self.reader is not None and TASK_SCORES not in outputs:
            outputs = self._with_task_scores(outputs, len(outputs[self.output_name]))
        values = outputs[self.output_name if self.reader is None else TASK_SCORES]
        if len(values) > 1 or not self.output_shape:  # A model may squeeze a batch of one.
            self.output_shape = values.shape[1:]
        rows = values.reshape(len(values), -1)
        return rows.astype(np.float64) if rows.dtype.kind == "f" else rows

    def comparable(self, rows: Array) -> Array:
        """Return those values of what the task reads that must agree between two runtimes."""
        if not isinstance(self.reader, SortedTask) or rows.shape[1] != math.prod(self.output_shape):
            return rows
        return self.reader.invariants(rows.reshape(len(rows), *self.output_shape))

    def pick_output(self, choice: OutputChoice, outputs: dict[str, Any]) -> None:
        """Set `output_name`, for a model that shows its outputs only by running."""
        if self.reader is not None and outputs:
            # Any output with a row per input will do, and a loss is the usual one without.
            self.output_name = max(outputs, key=lambda name: len(outputs[name].shape) > 0)
            return
        self.output_name, notes = choice.pick(self.name, outputs, self.keeps_label_output)
        choice.check(self.name, outputs)
        if choice.stands_for_label:
            self.declared_task = "classification"
        self.notes += notes

    def read_outputs(self, outputs: Mapping[str, Tensor]) -> Tensor:
        """Return what the task reads of the named outputs, so that gradients flow through it.

        A task that reads several gets them in the model's order, but that of `--output` first.
        """
        if self.reader is None:
            return outputs[self.output_name]
        if (first := self.origin.output) in outputs:
            outputs = {str(first): outputs[str(first)], **outputs}
        try:
            return self.reader.read_outputs(outputs)
        except KeyError as error:
            raise InputError(
                f"the task reads the output {error.args[0]}, and {self.name} has only "
                f"{', '.join(outputs)}.\nUse those names in the task's read_outputs."
            ) from None
