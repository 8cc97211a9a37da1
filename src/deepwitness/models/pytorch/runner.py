"""Calls a PyTorch module: in eval mode, on its device, and with inputs of the types that it takes.

The *context* is the inputs that no search varies. A module that was translated from another format
may have an *original* in that format's runtime, which then gives the outputs.
"""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from deepwitness.core.arrays import Array, NamedArrays, shape_text
from deepwitness.core.batch import Batch, Context
from deepwitness.core.errors import InputError, first_line
from deepwitness.core.precision import default_dtype
from deepwitness.models.inputs import context_text
from deepwitness.models.model_errors import ModelError, model_error
from deepwitness.models.outputs import OutputChoice, as_array, named_outputs, with_rows
from deepwitness.models.signatures import Signature
from deepwitness.models.source import Source

_SHORT_INTEGERS = torch.int8, torch.int16, torch.int32, torch.uint16, torch.uint32
"""These mean the same in int64. A uint8 does not, since PyTorch takes it for a mask in an index."""


class ModuleRunner(Source):
    """A PyTorch module as a black box. `TorchModule` adds the ways to see inside it."""

    kind = "pytorch"
    runtime = "PyTorch"
    _on_accelerator = False

    def __init__(self, module: nn.Module, output: str | None = None) -> None:
        super().__init__()
        # The wrapper that torch.compile returns would hide the calls.
        self._module: nn.Module = getattr(module, "_orig_mod", module)
        self.name = type(self._module).__name__
        self._choice = OutputChoice(output)
        self._output_names: list[str] = []
        self._casts: dict[str, torch.dtype] = {}
        """The type for each input of the context on which the module fails in the data's type."""
        self._original: Callable[[Any], Any] | None = None
        self._signature: Signature | None = Signature.of(self._module.forward)
        """None for a stored network, which takes its inputs as a list."""
        self.inputs = self._signature.inputs
        if any(m.training for m in self._module.modules()):
            self.notes.append("The module is in training mode; it is tested in eval mode.")
        tensors = (*self._module.parameters(), *self._module.buffers())
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        # A scalar does not decide the type of a result. JIT traces store Python numbers as float64.
        floats.sort(key=lambda tensor: tensor.dim() == 0)
        self._like = next(iter(floats), torch.zeros((), dtype=torch.float32)).new_zeros(())
        """A scalar with the module's dtype and device."""
        self.batch = _exported_batch(self._module)

    def on(self, device: torch.device) -> Self:
        clone = copy.copy(self)
        try:
            with warnings.catch_warnings(action="ignore"):  # Copying an exported module warns.
                clone._module = copy.deepcopy(self._module)
            clone.move(device)
        except Exception as error:  # The user's code may raise anything.
            raise InputError(
                f"{self.name} cannot be copied ({first_line(error)}).\nExport it to ONNX."
            ) from None
        return clone

    def move(self, device: torch.device) -> None:
        """Move the module in place, with the plain tensor attributes that `Module.to` skips."""
        for submodule in self._module.to(device).modules():
            attributes = vars(submodule)
            attributes |= {k: v.to(device) for k, v in attributes.items() if isinstance(v, Tensor)}
            if isinstance(submodule, torch.fx.GraphModule):  # An exported graph names devices.
                for node in submodule.graph.nodes:
                    node.args, node.kwargs = map_aggregate(
                        (node.args, node.kwargs),
                        lambda value: device if isinstance(value, torch.device) else value,
                    )
                submodule.recompile()
        self._like = self._like.to(device)
        self._on_accelerator = device.type != "cpu"

    def _call(self, inputs: Array, context: NamedArrays) -> NamedArrays:
        tensors = {name: torch.tensor(values) for name, values in context.items()}
        batch = Batch(torch.tensor(inputs), tensors)
        # Even with an original, the module must run once, so that an output is chosen.
        if self._original is None or not self._output_names:
            with torch.no_grad():
                outputs = self._outputs_in_a_fitting_type(batch)
        if self._original is not None:
            outputs = self._run_original(self._original, self._placed(batch))
        return {name: as_array(values) for name, values in with_rows(outputs, len(batch)).items()}

    def _outputs_in_a_fitting_type(self, batch: Batch) -> dict[str, Tensor]:
        """Run the module. If it fails on the context's types, cast those inputs from now on.

        The usual causes are NumPy's float64 and the int8 of pandas' category codes.
        """
        try:
            return self._outputs(self._placed(batch), nullcontext())
        except ModelError:
            casts = self._usual_types(batch.context)
            if self._casts or not casts:
                raise
        self._casts = casts
        try:
            self._outputs(self._placed(batch), nullcontext())
        except ModelError:
            self._casts = {}
            raise
        # An input that the module takes as it is, such as a time in float64, keeps its precision.
        for name in list(casts):
            dtype = casts.pop(name)
            try:
                self._outputs(self._placed(batch), nullcontext())
            except ModelError:
                casts[name] = dtype
        return self._outputs(self._placed(batch), nullcontext())

    def _usual_types(self, context: Context) -> dict[str, torch.dtype]:
        """Return the type that PyTorch's layers take, for each input that has another."""
        return {
            name: self._like.dtype if values.is_floating_point() else torch.int64
            for name, values in context.items()
            if values.dtype in _SHORT_INTEGERS
            or (values.is_floating_point() and values.dtype != self._like.dtype)
        }

    def _placed(self, batch: Batch) -> Batch:
        """Return a copy of a batch on the module's device, which the module may change in place."""
        context = {
            name: values.to(self._casts.get(name, values.dtype), copy=True)
            for name, values in self.context_tensors(batch.context, self._like.device).items()
        }
        return Batch(batch.inputs.to(self._like, copy=True), context)

    def _apply(self, function: Callable[..., Any], batch: Batch) -> Any:
        """Call the module, or its original, with each input in its place."""
        tensors: dict[Any, Tensor] = {self.input_name: batch.inputs, **batch.context}
        if self._signature is not None:
            return self._signature.call(function, tensors)
        if len(self.inputs) > 1:
            return function([tensors.get(name) for name in self.input_names])
        return function(batch.inputs)

    def _run_original(self, original: Callable[[Any], Any], batch: Batch) -> dict[str, Any]:
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                outputs = named_outputs(self._apply(original, batch))
        except (Exception, SystemExit) as error:  # Each runtime has errors of its own.
            failure = f"{self.runtime} cannot run {self.name}{context_text(batch.context)}"
            raise model_error(failure, error, bool(batch.context)) from error
        if set(outputs) != set(self._output_names):  # Their order then decides.
            outputs = dict(zip(self._output_names, outputs.values(), strict=False))
        return outputs

    def _forward(self, batch: Batch, mode: AbstractContextManager[Any]) -> Tensor:
        """Run the module under `mode`, which may watch its calls. Return what the task reads."""
        outputs = self._outputs(batch, mode)
        if self.reader is None:
            return outputs[self.output_name]
        with mode:
            return self.read_outputs(with_rows(outputs, len(batch)))

    def _outputs(self, batch: Batch, mode: AbstractContextManager[Any]) -> dict[str, Tensor]:
        """Run the module on a batch on its device. Return its outputs by name."""
        if self.input_name is None:
            self.choose_input()
        shape = shape_text(tuple(batch.inputs.shape[1:]))
        try:
            # A module in float64 may count on that being the default.
            dtype = torch.promote_types(self._like.dtype, torch.float32)
            with self._evaluating(), default_dtype(dtype), mode:
                result = self._apply(self._module, batch)
        except InputError:
            raise
        except (Exception, SystemExit) as error:  # The user's code may raise anything.
            raise self._explain(error, shape, batch.context) from error
        outputs = named_outputs(result)
        must_choose = self._choice.name is None and self._choice.wanted is None
        if must_choose and self.reader is None and len(outputs) > 1:
            # Gradients show which output is computed from which, if the module can have any.
            with suppress(Exception), self._evaluating(), torch.enable_grad():
                points = batch.with_inputs(batch.inputs.detach().requires_grad_().clone())
                outputs = named_outputs(self._apply(self._module, points))
        self.pick_output(self._choice, outputs)
        self._output_names = list(outputs)
        if self.output_name not in with_rows(outputs, len(batch)):
            raise ModelError(
                f"{self.name} does not return a row of scores for each input of shape {shape}"
                f"{context_text(batch.context)}."
            )
        return {
            name: torch.as_tensor(values)
            for name, values in outputs.items()
            if not isinstance(values, np.ndarray) or values.dtype.kind in "fiub"
        }

    def _explain(self, error: BaseException, shape: str, context: Context) -> InputError:
        """Return the error to show when the module's own code has raised one."""
        if not self._on_accelerator:
            failure = f"{self.name} cannot run on inputs of shape {shape}{context_text(context)}"
            return model_error(failure, error, bool(context))
        remedy = "It runs on the CPU: pass --device cpu."
        if "same device" in str(error):
            remedy = "Make its tensors on its input's device, or pass --device cpu."
        device = self._like.device.type
        return InputError(f"{self.name} fails on the {device} ({first_line(error)}).\n{remedy}")

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Put the module in eval mode, and afterwards restore the mode of each submodule."""
        if not any(m.training for m in self._module.modules()):
            yield
            return
        modes = [(m, m.training) for m in self._module.modules()]
        try:
            self._set_mode(False)
            yield
        finally:
            self._set_mode(modes[0][1])
            for submodule, mode in modes:
                submodule.training = mode

    def _set_mode(self, training: bool) -> None:
        with suppress(NotImplementedError):  # The modules that torch.export makes have no modes.
            self._module.train(training)


def _exported_batch(module: nn.Module) -> int | None:
    """Return the fixed batch size of a module that torch.export made, or else None."""
    nodes = module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()
    example = next((node.meta.get("val") for node in nodes if node.op == "placeholder"), None)
    size = example.shape[0] if isinstance(example, Tensor) and example.dim() else None
    return size if isinstance(size, int) else None
