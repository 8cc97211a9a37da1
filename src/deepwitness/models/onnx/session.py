"""A session of ONNX Runtime that opens on first use, and raises deepwitness's errors."""

import re
import threading
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import onnx
import onnxruntime
import torch

from deepwitness.core.arrays import Array, NamedArrays
from deepwitness.core.errors import InputError, first_line
from deepwitness.models.source import ViewError

FIRST_RUN_SECONDS = 60
"""The time limit of the first run. A loop in the graph could otherwise run for ever."""
_REMEDIES = (
    (
        "is not a registered function/op|No Op registered|NOT_IMPLEMENTED",
        "Export the model with standard operators that run on a CPU, at a recent opset. Or call it "
        "from a Python function that loads your operator library, and give that as "
        "file.py:function.",
    ),
    (
        "Current official support for domain|Unsupported model IR version",
        "Upgrade onnxruntime, or export the model at an older opset.",
    ),
)
"""What ONNX Runtime's message says, as a regular expression, and the remedy for it."""


class Session:
    def __init__(self, name: str, model: str | bytes, exact: bool = False) -> None:
        """`model` is a path, or a serialised model.

        On x86 processors without VNNI, sums of 8-bit products can overflow. An `exact` session has
        slower kernels that do not, so its answers may differ from the deployed model's.
        """
        self._name, self._model, self.exact = name, model, exact
        self._session: Any = None

    @classmethod
    def exposing(
        cls, name: str, model: onnx.ModelProto, values: Iterable[str], exact: bool = False
    ) -> Self:
        """Return a session that also has these inner values of the model as outputs."""
        declared = len(model.graph.output)
        extra = set(values) - {value.name for value in model.graph.output}
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, sorted(extra)))
        try:
            return cls(name, model.SerializeToString(), exact)
        except Exception:  # Protobuf's error for this differs between its versions.
            raise ViewError("is too large for its neurons to be tapped") from None
        finally:
            del model.graph.output[declared:]

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self._name, self._model, self.exact)

    def run(self, outputs: list[str], feed: dict[str, Array]) -> list[Any]:
        """Return these outputs, for a `feed` that has the model's inputs by name."""
        options = timer = None
        try:
            if self._session is None:
                self._session, options = self._open(), onnxruntime.RunOptions()
                timer = threading.Timer(FIRST_RUN_SECONDS, setattr, (options, "terminate", True))
                timer.start()
            return list(self._session.run(outputs, feed, options))
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            timed_out = options is not None and options.terminate
            cause = f"it took over {FIRST_RUN_SECONDS} s" if timed_out else _cause(error)
            remedies = [text for pattern, text in _REMEDIES if re.search(pattern, str(error))]
            remedy = "".join(f"\n{text}" for text in remedies)
            raise InputError(f"ONNX Runtime cannot run {self._name} ({cause}).{remedy}") from None
        finally:
            if timer is not None:
                timer.cancel()

    def named(self, outputs: list[str], feed: NamedArrays) -> dict[str, Array]:
        """Return the outputs that are tensors. A map of scores for each input becomes one too."""
        arrays = {}
        for name, values in zip(outputs, self.run(outputs, dict(feed)), strict=True):
            if isinstance(values, list) and values and isinstance(values[0], dict):
                values = np.array([list(scores.values()) for scores in values])
            if isinstance(values, np.ndarray):
                arrays[name] = values
        return arrays

    def _open(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Log only fatal errors, since `run` reports the others.
        options.intra_op_num_threads = torch.get_num_threads()
        # Its idle threads would otherwise spin, and take the cores from PyTorch.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if self.exact:
            options.add_session_config_entry("session.x64quantprecision", "1")
        return onnxruntime.InferenceSession(
            self._model, options, ["CPUExecutionProvider"], enable_fallback=False
        )


def _cause(error: Exception) -> str:
    """Return the start of ONNX Runtime's message, without the place in its own source code."""
    return first_line(RuntimeError(re.sub(r"/\S+\.(?:h|cc):\d+ .*?\) ", " ", str(error))))
