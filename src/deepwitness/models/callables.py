"""Any Python function of a batch, as a black box."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from deepwitness.core.arrays import Array, NamedArrays, shape_text
from deepwitness.core.errors import InputError
from deepwitness.models.inputs import context_text
from deepwitness.models.model_errors import ModelError, model_error
from deepwitness.models.outputs import OutputChoice, as_array, named_outputs, with_rows
from deepwitness.models.signatures import Signature
from deepwitness.models.source import Source


class FunctionSource(Source):
    """Wraps a function from a batch to its scores, labels or values.

    The function gets a NumPy array, or a tensor if it fails on that. A function of texts gets a
    list. Each further parameter is an input of its own, which the data gives under that name.
    Together those inputs are the `context`.
    """

    kind = "callable"
    runtime = "the model itself"
    takes_text: bool | None = None

    def __init__(self, function: Callable[[Any], Any], output: str | None = None) -> None:
        super().__init__()
        self._function = function
        self._choice = OutputChoice(output)
        self._signature = Signature.of(function)
        self.inputs = self._signature.inputs
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self._converters: list[Callable[[Array], Any]] = [np.array, torch.tensor]
        """The ways to pass a batch, which are tried in turn. Only the first that works is kept."""

    def _call(self, inputs: Array, context: NamedArrays) -> NamedArrays:
        result = self._call_function(inputs, context)
        if self.reader is not None and (outputs := named_outputs(result)):
            self.pick_output(self._choice, outputs)
            return with_rows({name: as_array(outputs[name]) for name in outputs}, len(inputs))
        if isinstance(result, list) and result and isinstance(result[0], dict):
            # A Hugging Face pipeline returns a dictionary for each input.
            result = [answer.get("label", answer.get("text")) for answer in result]
        outputs = {} if _is_batch(result, len(inputs)) else named_outputs(result)
        if outputs:
            self.pick_output(self._choice, outputs)
            result = outputs[self.output_name]
        try:
            array = as_array(result)
            usable = array.dtype.kind in "fiubUS" or isinstance(array.flat[0], str)
        except (ValueError, TypeError, IndexError):
            usable = False
        if not usable or not array.size or (len(inputs) > 1 and array.shape[:1] != (len(inputs),)):
            raise ModelError(
                f"{self.name} does not return scores or a label for each input.",
                "Make it take a batch, and return an array with a row for each input.",
            )
        arrays = {name: as_array(values) for name, values in outputs.items()}
        return with_rows(arrays | {self.output_name: array}, len(inputs))

    def _call_function(self, inputs: Array, context: NamedArrays) -> Any:
        errors: list[BaseException] = []
        for convert in [list] if self.takes_text else self._converters:
            convert_context = np.array if self.takes_text else convert
            tensors = {name: convert_context(values) for name, values in context.items()}
            try:
                with torch.no_grad():
                    result = self._apply({self.input_name: convert(inputs), **tensors})
            except InputError:
                raise
            except (Exception, SystemExit) as error:  # The user's code may raise anything.
                errors.append(error)
            else:
                self._converters = [convert]
                return result
        # A function of tensors fails on an array before it gets to its real fault.
        cause = errors[-1] if _wants_tensors(errors[0]) else errors[0]
        failure = f"{self.name} cannot run on a batch of shape {shape_text(inputs.shape)}"
        raise model_error(failure + context_text(context), cause, bool(context)) from cause

    def _apply(self, tensors: Mapping[Any, Any]) -> Any:
        return self._signature.call(self._function, tensors)


def _wants_tensors(error: BaseException) -> bool:
    return isinstance(error, TypeError | AttributeError) and "ndarray" in str(error)


def _is_batch(result: Any, inputs: int) -> bool:
    """Return whether a result is a plain list with an entry per input, and not several outputs."""
    if not isinstance(result, list) or len(result) != inputs:
        return False
    return all(len(getattr(entry, "shape", ())) < 2 for entry in result)
