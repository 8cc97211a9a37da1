"""Imports a PyTorch module as a graph, shows the values of its neurons, and lends it for training.

A *tap* is one call of an activation function, and a *survey* lists the taps of one run. The
*context* is the inputs that no search varies.
"""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from deepwitness.core.batch import Batch, Context
from deepwitness.core.errors import InputError, first_line
from deepwitness.data.preprocessing import Preprocessing
from deepwitness.graph.builder import Builder
from deepwitness.graph.wiring import Value
from deepwitness.models.declared_detectors import DETECTOR, declare_transformers
from deepwitness.models.formats.stored_network import StoredNetwork
from deepwitness.models.model_errors import ModelError
from deepwitness.models.outputs import named_outputs
from deepwitness.models.pytorch.calls import submodule_stack
from deepwitness.models.pytorch.fused_encoder import zeroed_padding
from deepwitness.models.pytorch.importer import Importer, python_random_state
from deepwitness.models.pytorch.interpreter import ScriptCall
from deepwitness.models.pytorch.native_recurrent import WithGradients
from deepwitness.models.pytorch.nested import tensors_in
from deepwitness.models.pytorch.runner import ModuleRunner
from deepwitness.models.pytorch.surveyor import Surveyor
from deepwitness.models.pytorch.watcher import Watcher
from deepwitness.models.source import NO_ARRAYS, Source, ViewError
from deepwitness.models.views.taps import Survey, Visitor, read_nothing

PROBLEM_TYPES = {
    "single_label_classification": "classification",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}
"""The task for each `problem_type` of a Hugging Face configuration."""


class TorchModule(ModuleRunner):
    """A model that runs in PyTorch: the user's own module, or one that was read from a file."""

    has_user_code = True
    """Whether the user has the module's code, as opposed to a file that it was translated from."""
    _low_precision: str | None = None
    """The type that a file's own runtime computes in, if that is coarser than float32."""

    def __init__(self, module: nn.Module, output: str | None = None) -> None:
        super().__init__(module, output)
        names = getattr(getattr(self._module, "config", None), "id2label", None)
        if isinstance(names, dict):
            self.class_names = tuple(str(names[index]) for index in sorted(names))
        for submodule in self._module.modules():
            problem_type = getattr(getattr(submodule, "config", None), "problem_type", None)
            if isinstance(problem_type, str):
                self.declared_task = PROBLEM_TYPES.get(problem_type)
        config: Any = getattr(self._module, "config", None)
        if self.name.endswith(DETECTOR) and hasattr(config, "to_dict"):
            declare_transformers(self, config.to_dict())

    @classmethod
    def of(cls, network: StoredNetwork, kind: str, name: str, output: str | None) -> Self:
        """Wrap the network that a file reader has returned."""
        source = cls(network.module.eval(), output and network.output_aliases.get(output, output))
        source._signature, source.inputs = None, network.inputs
        source.kind, source.name, source.has_user_code = kind, name, False
        source.shape, source.batch = network.shape, network.batch
        source.notes += network.notes
        source._original, source._low_precision = network.original, network.low_precision
        source.declared_task = network.task
        return source

    @cached_property
    def fingerprint(self) -> str:
        """Return the SHA-256 of the parameters and buffers, in order."""
        digest = hashlib.sha256()
        for tensor in tensors_in(dict(self._module.state_dict())):
            plain = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
            digest.update(plain.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def choose_input(
        self, wanted: str | None = None, arrays: Mapping[str, np.dtype[Any]] = NO_ARRAYS
    ) -> None:
        super().choose_input(wanted, arrays)
        self.integer_type = None
        dtype = self.varied_input.dtype if self.context_names else None
        if dtype is None or dtype.kind == "f":
            return
        if self.kind != "keras" or dtype.kind == "b":
            raise InputError(
                f"the input {self.input_name} of {self.name} takes {dtype.name}, and a search "
                "varies real numbers.\nName a floating-point input with --input."
            )
        self.integer_type = dtype

    def prepare(self, preprocessing: Preprocessing) -> None:
        takes_processed = getattr(self._module, "main_input_name", None) == "pixel_values"
        self.lacks_processor = takes_processed and not preprocessing.normalises

    def build(self, builder: Builder, value: Value, context: Context) -> Value:
        self._require_visible()
        zeros = Batch(self._like.new_zeros(value.shape), context)
        example = self._placed(zeros)
        builder.low_precision = self._low_precision
        with torch.no_grad(), submodule_stack(self._module) as paths:
            importer = Importer(builder, example, value, paths)
            try:
                state_before = python_random_state()
                outputs = self._forward(example, importer)
                state_after = python_random_state()
                # Another thread may have drawn a number, so a second run must draw one too.
                if state_after != state_before:
                    self._forward(self._placed(zeros), nullcontext())
                    if python_random_state() != state_after:
                        raise ViewError("draws random numbers in Python or NumPy")
                return importer.value_of(outputs)
            except ModelError as error:
                cause = first_line(error.__cause__ or error)
                raise ViewError(f"cannot be followed on a single input ({cause})") from None

    def survey(self, batch: Batch) -> Survey:
        self._require_visible()
        batch = self._placed(batch)
        with torch.no_grad(), submodule_stack(self._module) as paths, zeroed_padding(self._module):
            surveyor = Surveyor(paths, batch.inputs, batch.context.values(), self.neuron_rules)
            survey = surveyor.survey
            if any(isinstance(m, torch.jit.ScriptModule) for m in self._module.modules()):
                survey.lost = True
                survey.warnings.append(
                    "Warning: the neurons inside the module's TorchScript parts are not counted."
                )
            outputs = self._forward(batch, surveyor)
        if flow := surveyor.flow_of(outputs):
            survey.flow = flow
        else:
            survey.lost = True
        survey.outputs = _rows(outputs, len(batch)).cpu()
        # A lone maximum may be a pooled logit. Beside its index, it is the top score of a label.
        if outputs.numel() > len(batch) or len(self._output_names) > 1:
            self.output_is_sorted = survey.flow.ranked
        return survey

    def tap(self, batch: Batch, visit: Visitor, leak: bool) -> Tensor:
        if visit is read_nothing:
            with zeroed_padding(self._module):
                return _rows(self._forward(self._placed(batch), nullcontext()), len(batch))
        with submodule_stack(self._module) as paths, zeroed_padding(self._module):
            outputs = self._forward(self._placed(batch), Watcher(paths, visit, leak))
        return _rows(outputs, len(batch))

    def trainable_copy(self, device: torch.device) -> tuple[Self, list[Tensor]]:
        """Return a copy and its parameters to train: the unfrozen ones, or all if there is none."""
        clone = self.on(device)
        clone._set_mode(False)
        vars(clone).pop("fingerprint", None)
        floats = [p for p in clone._module.parameters() if p.is_floating_point()]
        trainable = [p for p in floats if p.requires_grad] or floats
        return clone, [p.requires_grad_() for p in trainable]

    def differentiable(self, batch: Batch | Tensor) -> Tensor:
        """Return the outputs with their gradients, shape (N, outputs), on the batch's device."""
        batch = Batch.of(batch)
        rows = Batch.join([batch, batch]) if self.needs_pairs and len(batch) == 1 else batch
        mode = nullcontext() if self._like.is_cpu else WithGradients()
        outputs = self._forward(self._placed(rows), mode)
        return _rows(outputs, len(rows))[: len(batch)].to(batch.inputs.device)

    def for_export(self, batch: Batch) -> tuple[nn.Module, Callable[[Batch], Any], Batch]:
        """Return a copy of the module in eval mode, a call of it that gives the chosen output, and
        the batch in the types that it takes."""
        clone = self.on(torch.device("cpu"))
        clone._set_mode(False)

        def call(inputs: Batch) -> Any:
            return named_outputs(clone._apply(clone._module, inputs))[self.output_name]

        return clone._module, call, clone._placed(batch)

    def save(self, folder: Path) -> tuple[Path, Source]:
        """Write the state dict. Return the file, and this model with the weights read back."""
        file, state = folder / "weights.safetensors", self._module.state_dict()
        # The format takes neither shared nor strided tensors, so they are copied.
        save_file({key: tensor.contiguous().clone() for key, tensor in state.items()}, file)
        self._module.load_state_dict(load_file(file))
        self.origin = replace(self.origin, weights=str(file.resolve()))
        return file, self

    def _require_visible(self) -> None:
        if isinstance(self._module, ScriptCall | torch.jit.ScriptModule):
            raise ViewError("is TorchScript whose operations cannot be followed")


def _rows(outputs: Tensor, count: int) -> Tensor:
    rows = outputs.reshape(count, -1)
    return rows.float() if rows.is_floating_point() else rows
