"""A session of ONNX Runtime that opens on first use, and raises deepwitness's errors."""

import threading
from typing import Any

import onnxruntime
import torch

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError, first_line

FIRST_RUN_SECONDS = 60
"""The time limit of the first run. A loop in the graph could otherwise run for ever."""


class Session:
    def __init__(self, name: str, model: str | bytes) -> None:
        """`model` is a path, or a serialised model."""
        self._name, self._model = name, model
        self._session: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self._name, self._model)

    def run(self, outputs: list[str], feed: dict[str, Array]) -> list[Any]:
        options = onnxruntime.RunOptions()
        timer = threading.Timer(FIRST_RUN_SECONDS, setattr, (options, "terminate", True))
        try:
            if self._session is None:
                self._session = self._open()
                timer.start()
            return list(self._session.run(outputs, feed, options))
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            timed_out = options.terminate
            cause = f"it took over {FIRST_RUN_SECONDS} s" if timed_out else first_line(error)
            raise InputError(f"ONNX Runtime cannot run {self._name} ({cause}).") from None
        finally:
            timer.cancel()

    def _open(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = torch.get_num_threads()
        # Its idle threads would otherwise spin, and take the cores from PyTorch.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return onnxruntime.InferenceSession(
            self._model, options, ["CPUExecutionProvider"], enable_fallback=False
        )
