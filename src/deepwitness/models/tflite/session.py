"""Running a TFLite model in LiteRT. The interpreter opens on first use, and raises our errors."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError, first_line
from deepwitness.models.tflite.reader import Network

Feed: TypeAlias = Mapping[int, Array]
"""The stored values of tensors by their indices, with a first axis that counts the calls."""


class Session:
    """Runs a model call by call, in the kernels that an interpreter uses by default.

    LiteRT's other kernels round differently, and give an integer model other answers.
    """

    def __init__(self, network: Network, watched: Sequence[int] = ()) -> None:
        """`watched` has the indices of the tensors to be read beside the model's outputs."""
        self._network, self._watched = network, watched
        self._interpreter: Any = None
        self._shapes: dict[int, tuple[int, ...]] = {}
        self._lock = threading.Lock()  # The threads of a worker share its model.

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self._network, self._watched)

    def run(self, feed: Feed, tensors: Sequence[int]) -> dict[int, Array]:
        """Make a call for each row of the feed, and return these tensors with a row per call."""
        calls = []
        with self._lock:
            try:
                for values in zip(*feed.values(), strict=True):
                    self._invoke(dict(zip(feed, map(np.asarray, values), strict=True)))
                    calls.append([self._interpreter.get_tensor(index) for index in tensors])
            except (RuntimeError, ValueError) as error:
                self._interpreter = None
                raise _cannot_run(self._network, error) from None
        columns = zip(tensors, zip(*calls, strict=True), strict=True)
        # A tensor whose shape depends on the input's values has no row per call.
        return {
            index: np.stack(rows) for index, rows in columns if len({r.shape for r in rows}) == 1
        }

    def _invoke(self, inputs: dict[int, Array]) -> None:
        from ai_edge_litert.interpreter import Interpreter

        shapes = {index: values.shape for index, values in inputs.items()}
        if self._interpreter is None or shapes != self._shapes or self._network.keeps_state:
            network = self._network
            content = network.with_outputs(self._watched) if self._watched else network.content
            self._interpreter = _allocated(Interpreter(model_content=content), network, inputs)
            self._shapes = shapes
        # A recurrent layer would otherwise start from the state of the input before.
        self._interpreter.reset_all_variables()
        for index, values in inputs.items():
            self._interpreter.set_tensor(index, values)
        self._interpreter.invoke()


def inner_tensors(
    network: Network, inputs: Mapping[int, Array], tensors: Sequence[int]
) -> dict[int, Array]:
    """Make one call that keeps every tensor, and return these.

    This shows each tensor's shape, and the values of those that do not depend on the input.
    """
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    try:
        interpreter = Interpreter(
            model_content=network.content,
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            experimental_preserve_all_tensors=True,
        )
        _allocated(interpreter, network, inputs)
        for index, values in inputs.items():
            interpreter.set_tensor(index, values)
        interpreter.invoke()
        return {index: interpreter.get_tensor(index) for index in tensors}
    except (RuntimeError, ValueError) as error:
        raise _cannot_run(network, error) from None


def _allocated(interpreter: Any, network: Network, inputs: Mapping[int, Array]) -> Any:
    for index, values in inputs.items():
        if values.shape != network.tensors[index].shape:
            interpreter.resize_tensor_input(index, values.shape, strict=True)
    interpreter.allocate_tensors()
    return interpreter


def _cannot_run(network: Network, error: Exception) -> InputError:
    custom_operators = [op.name for op in network.operators if op.name.startswith("the custom")]
    if custom_operators and ("custom op" in str(error) or "Flex" in str(error)):
        unknown = next(
            (name for name in custom_operators if name.split()[-1] in str(error)),
            custom_operators[0],
        )
        return InputError(
            f"{network.name} uses {unknown}, which LiteRT does not have.\nConvert the model with "
            "built-in operators only, or give a function that runs it in your own interpreter."
        )
    return InputError(
        f"LiteRT cannot run {network.name} ({first_line(error)}).\n"
        "Check the shapes of the data, or convert or copy the model again."
    )
