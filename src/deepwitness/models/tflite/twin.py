"""Running a TFLite model as a copy in PyTorch, its *twin*, for its gradients and its neurons.

Floating-point arithmetic cannot follow an integer model: one value that rounds the other way
changes all that come after it. So LiteRT runs first, and wherever the model rounds, the twin goes
on with LiteRT's own values. The gradient passes straight through (BPDA; Athalye et al., 2018).
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, Shape, to_numpy
from deepwitness.models.onnx.twin.errors import TwinError
from deepwitness.models.onnx.twin.module import Twin
from deepwitness.models.source import ViewError
from deepwitness.models.tflite.reader import Network, TensorInfo
from deepwitness.models.tflite.session import Feed, Session
from deepwitness.models.tflite.translation import Step, translate

FLOAT_ERROR = 1e-3
"""How far an operator's result may be from LiteRT's, as a share of the largest value."""
ROUNDING_ERROR = 0.05
"""The same share for an operator that rounds."""
STEPS_OFF = 2
"""A quantised result may also be off by this many steps, since integer kernels round twice."""


class TfliteTwin:
    """A translation that has been checked against LiteRT, one operator at a time."""

    def __init__(
        self, network: Network, outputs: Sequence[int], shapes: Mapping[int, Shape]
    ) -> None:
        """`shapes` has the shape of each input. Raise `ViewError` if there can be no twin."""
        self._network = network
        feed = {index: _made_up(network.tensors[index], shapes[index]) for index in shapes}
        example = {index: values[0] for index, values in feed.items()}
        self.translation = translation = translate(network, outputs, example)
        self._rounding = [step for step in translation.steps if step.rounds]
        self._session = Session(network, [step.tensor for step in self._rounding])
        try:
            self._twin = Twin(translation.model)
            self.check(feed)
        except TwinError as error:
            raise ViewError(error.finding) from None

    @property
    def rounds(self) -> bool:
        return bool(self._rounding)

    def rounded_values(self, feed: Feed, device: torch.device) -> dict[str, Tensor]:
        """Run LiteRT, and return the result of each operator that rounds, by its ONNX name."""
        return self._values(self._session, self._rounding, feed, device)

    def __call__(
        self, inputs: Mapping[int, Tensor], rounded: Mapping[str, Tensor], path: list[str]
    ) -> dict[int, Tensor]:
        """Return the outputs for real `inputs`. Both have a first axis that counts the calls.

        `rounded` is the result of `rounded_values`. The last entry of `path` is kept set to the
        name of the running node.
        """

        def adjust(name: str, result: Tensor) -> Tensor:
            if name not in rounded:
                return result
            return result - result.detach() + rounded[name].reshape(result.shape)

        named = {self.translation.inputs[index]: values for index, values in inputs.items()}
        results = self._twin(named, adjust=adjust, path=path)
        return {index: results[name] for index, name in self.translation.outputs.items()}

    def check(self, feed: Feed) -> None:
        """Give each operator LiteRT's operands, and compare its result with LiteRT's.

        `feed` has the stored values of each input. Raise `ViewError` where the two differ.
        """
        steps = {step.value: step for step in self.translation.steps}
        session = Session(self._network, [step.tensor for step in steps.values()])
        expected = self._values(session, list(steps.values()), feed, torch.device("cpu"))

        def compare(name: str, result: Tensor) -> Tensor:
            if name not in steps:
                return result
            theirs = expected[name].reshape(result.shape).to(result.dtype)
            self._compare(steps[name], to_numpy(result.double()), to_numpy(theirs.double()))
            return theirs

        inputs = {
            self.translation.inputs[index]: torch.tensor(self._network.tensors[index].real(values))
            for index, values in feed.items()
        }
        with torch.no_grad():
            self._twin(inputs, adjust=compare)

    def _values(
        self, session: Session, steps: list[Step], feed: Feed, device: torch.device
    ) -> dict[str, Tensor]:
        values = {**session.run(feed, [s.tensor for s in steps if s.tensor not in feed]), **feed}
        return {step.value: torch.as_tensor(values[step.tensor], device=device) for step in steps}

    def _compare(self, step: Step, ours: Array, theirs: Array) -> None:
        tensor, finite = self._network.tensors[step.tensor], np.isfinite(theirs)
        largest = np.abs(theirs[finite] - tensor.zero_points[0]).max(initial=0)
        allowed = largest * (ROUNDING_ERROR if step.rounds else FLOAT_ERROR)
        allowed += STEPS_OFF if tensor.is_quantised else 1e-5
        difference = np.abs(ours[finite] - theirs[finite]).max(initial=0)
        if not difference <= allowed:
            raise ViewError(
                f"differs from LiteRT by {difference * (tensor.step or 1):.3g} at its "
                f"{step.operator} operator {tensor.name}, once that is translated"
            )


def _made_up(tensor: TensorInfo, shape: Shape) -> Array:
    """Return an input for two calls. Ids, masks and counts are 1, which all of them allow."""
    generator, size = np.random.default_rng(0), (2, *shape)
    assert tensor.dtype is not None
    if tensor.dtype.kind == "f":
        return generator.random(size).astype(tensor.dtype)
    if tensor.is_quantised:
        ends = np.iinfo(tensor.dtype)
        return generator.integers(ends.min, ends.max, size, tensor.dtype, endpoint=True)
    return np.ones(size, tensor.dtype)
