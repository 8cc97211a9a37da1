"""`Source`: the user's original model in its own runtime, such as PyTorch or ONNX Runtime.

A *view* is a way to see inside that model: as deepwitness's own graph, by reading its neurons while
it runs, or not at all. A *tap* is one call of an activation function, whose operand holds neurons,
and a *survey* lists the taps of one run. The *context* is the inputs that no search varies. The
*task*, such as classification, turns the model's outputs into answers.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, NamedArrays, Shape, to_numpy
from deepwitness.core.batch import Batch, Context
from deepwitness.core.errors import InputError
from deepwitness.core.text import AUDIO, TEXT, decode
from deepwitness.data.preprocessing import Colours, Preprocessing
from deepwitness.graph.builder import Builder
from deepwitness.graph.wiring import Value
from deepwitness.models.inputs import ModelInput, missing_inputs, split_inputs
from deepwitness.models.layout import find_reading
from deepwitness.models.output_reading import OutputReading
from deepwitness.models.views.taps import Survey, Visitor

NEURON_RULES = 2
"""The current version of the rules that say what a neuron is. Older suites use version 1, in which
an activation that is written out in several calls counts by its parts, a channel is active above 0
whatever its activation function is, and nothing counts behind a slice of a mask."""
NO_ARRAYS: Mapping[str, Any] = MappingProxyType({})


class ViewError(Exception):
    """A view does not fit the model. The message completes the sentence "The model ..."."""


class MissingOperatorsError(ViewError):
    """The graph lacks the `operators`, each of which is a name and perhaps a form."""

    operators: tuple[str, ...] = ()


class Source(OutputReading, ABC):
    """The base class for each runtime.

    A subclass must implement `_call`, which makes the model a black box. `survey` and `tap` give
    access to its neurons, and `build` imports it into the graph, which allows proofs.
    """

    input_name: str | None = None
    """The input that a search varies, once `choose_input` has run, if the model names it."""
    context_names: tuple[str, ...] = ()
    """The other inputs that each call needs, once `choose_input` has run."""
    neuron_rules = NEURON_RULES
    """The version of the rules by which neurons are found. A stored suite keeps its own."""

    def for_input(self, name: str | None) -> "Source":
        """Return the form of the model that has this input, such as the one without a tokenizer."""
        return self

    def choose_input(
        self, wanted: str | None = None, arrays: Mapping[str, np.dtype[Any]] = NO_ARRAYS
    ) -> None:
        """Set `input_name` and `context_names`, and `shape` if the model declares it.

        `wanted` comes from `--input`. `arrays` has the type of each named array in the data, but
        not of the labels.
        """
        if not self.inputs:
            if wanted is not None:
                raise InputError(f"{self.name} does not name its inputs.\nLeave --input out.")
            return
        self.input_name, self.context_names = split_inputs(self.name, self.inputs, wanted, arrays)
        if self.varied_input.shape is not None:
            self.shape = self.varied_input.shape

    @property
    def varied_input(self) -> ModelInput:
        """Return what the model declares about the input that `choose_input` has chosen."""
        return next(entry for entry in self.inputs if entry.name == self.input_name)

    def checked_context(self, context: NamedArrays | Context) -> dict[str, Array]:
        """Return the inputs in `context_names` on the host, each in its declared shape and type."""
        entries = self._context_inputs(context)
        return {
            entry.name: entry.conform(self.name, _on_host(context[entry.name])) for entry in entries
        }

    def context_tensors(self, context: Context, device: torch.device) -> dict[str, Tensor]:
        """Return the inputs in `context_names` on a device, each in its declared shape and type."""
        return {
            entry.name: entry.conform_tensor(self.name, context[entry.name]).to(device)
            for entry in self._context_inputs(context)
        }

    def _context_inputs(self, context: Mapping[str, Any]) -> list[ModelInput]:
        """Return the inputs that make up the context, or refuse a context that lacks one."""
        if self.input_name is None and self.inputs:
            self.choose_input()
        if missing := [name for name in self.context_names if name not in context]:
            raise missing_inputs(self.name, [str(self.input_name), *self.context_names], missing)
        return [entry for entry in self.inputs if entry.name in self.context_names]

    @abstractmethod
    def _call(self, inputs: Array, context: NamedArrays) -> NamedArrays:
        """Run one batch of a size that the model accepts, in a context that has been checked.

        Return every output that has a row per input, in the shape (N, ...). One of them is called
        `output_name`.
        """

    def run(self, inputs: Array, context: NamedArrays | Context = NO_ARRAYS) -> Array:
        """Return what the task reads, shape (N, outputs), for a batch in the model's layout."""
        return self.task_rows(self.run_named(inputs, context))

    def run_named(self, inputs: Array, context: NamedArrays | Context = NO_ARRAYS) -> NamedArrays:
        """Return the outputs by name, each of shape (N, ...), for a batch of any size."""
        checked = self.checked_context(context)
        if self.takes_text:
            inputs = np.array(decode(inputs), dtype=object)
        try:
            return self._run_calls(inputs, checked)
        except InputError:
            if self.reader is None or self.batch is not None or len(inputs) == 1:
                raise
        # Outputs such as a list of boxes have no batch axis, and tell only of a single input.
        self.batch = 1
        return self._run_calls(inputs, checked)

    def _run_calls(self, inputs: Array, context: NamedArrays) -> NamedArrays:
        pieces = []
        for rows, count in self.calls(len(inputs)):
            call = inputs[rows]
            outputs = self._call(call, {name: context[name][rows] for name in context})
            outputs = self._with_task_scores(outputs, len(call))
            pieces.append({name: values[:count] for name, values in outputs.items()})
        return self.join_outputs(pieces)

    def calls(self, inputs: int) -> list[tuple[Any, int]]:
        """Split a batch into calls of a size that the model accepts.

        Return each call's rows, and how many of them are real. The others repeat a row to fill the
        call.
        """
        if self.needs_pairs and inputs == 1:
            return [(np.zeros(2, dtype=np.int64), 1)]
        if self.batch is None:
            return [(slice(None), inputs)]
        rows = np.arange(0, inputs, self.batch)[:, None] + np.arange(self.batch)
        counts = (rows < inputs).sum(1).tolist()
        return list(zip(rows.clip(max=inputs - 1), counts, strict=True))

    def expect(self, medium: str | None) -> None:
        """Record whether the data is `text`, `audio` or neither, or refuse it."""
        if self.takes_text is not None and self.takes_text != (medium == TEXT):
            raise InputError(
                f"{self.name} takes {'texts' if self.takes_text else 'numbers'}, and the data has "
                "none.\nA model of texts is a Hugging Face name, or a function of a list of them."
            )
        if self.rate and medium != AUDIO:
            raise InputError(f"{self.name} takes audio.\nGive a WAV file, or a folder of them.")
        self.takes_text = medium == TEXT

    def arrange_as(self, preprocessing: Mapping[str, Any]) -> None:
        """Take the order of axes and of colours from the description of a preprocessing."""
        self.axis_order, self.colours = tuple(preprocessing["order"]), Colours.stored(preprocessing)

    def in_training_form(self, inputs: Array) -> Any:
        """Return a batch in the form on which a model like this one is trained."""
        return inputs

    def prepare(self, preprocessing: Preprocessing) -> None:
        """Adapt to the preprocessing that inputs get before they arrive."""

    def build(self, builder: Builder, value: Value, context: Context) -> Value:
        """Add what the model does to one input, `value`, to a graph, and return the output.

        `context` has one row of each of `context_names`, and becomes a part of the graph.
        """
        raise ViewError("is a black box")

    def prepare_taps(self, probes: Batch, stored: dict[str, Any] | None) -> list[str]:
        """Get ready for `survey` and `tap`, given a few inputs in the model's layout.

        `stored` is a suite's description of the model. Return the reasons why the taps are limited,
        each of which completes the sentence "The model ...".
        """
        return []

    def survey(self, batch: Batch) -> Survey:
        """Run one batch in the model's own runtime, and list its activation calls."""
        raise ViewError("is a black box")

    def tap(self, batch: Batch, visit: Visitor, leak: bool) -> Tensor:
        """Run one batch, show what enters each activation to `visit`, and return the outputs.

        The outputs are what the task reads, in the shape (N, outputs). With `leak`, a little
        gradient passes inactive neurons. The batch may be on any device.
        """
        raise ViewError("is a black box")

    def on(self, place: torch.device) -> "Source":
        """Return a copy whose `tap` runs on this device, if its runtime is PyTorch."""
        return self

    def unsteered(self) -> "Source":
        """Return a copy whose `tap` takes no values from the model's own runtime.

        So a change to one of its PyTorch calls carries through to the outputs.
        """
        return self

    def fit(self, data_shape: Shape | None, samples: Batch | None = None) -> Preprocessing:
        """Return the preprocessing that brings inputs of this shape into the model's layout.

        Without a shape, the inputs have the one that the model declares.
        """
        if self.input_name is None:
            self.choose_input()
        return find_reading(self, data_shape, samples)


def _on_host(values: Array | Tensor) -> Array:
    return to_numpy(values) if isinstance(values, Tensor) else values


def lacking(operators: dict[str, Any]) -> ViewError:
    """Return the error for operators that the graph does not support."""
    names = ", ".join(operators)
    error = MissingOperatorsError(f"uses operators that deepwitness's graph lacks: {names}")
    error.operators = tuple(operators)
    return error
