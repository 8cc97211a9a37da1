"""Operators that decode, count or tabulate, so that no gradient passes through them.

They run on the CPU, in the reference implementation that the `onnx` package ships.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper
from torch import Tensor

from deepwitness.models.onnx.twin.element_types import as_tensor
from deepwitness.models.onnx.twin.registry import operator


def _by_reference(name: str) -> Callable[..., tuple[Tensor, ...]]:
    def run(*operands: Tensor, opset: int, outputs: int, **attributes: Any) -> tuple[Tensor, ...]:
        from onnx.reference import ReferenceEvaluator  # Slow to import, and seldom needed.

        feed = {f"x{i}": operand.detach().cpu().numpy() for i, operand in enumerate(operands)}
        node = helper.make_node(name, [*feed], [f"y{i}" for i in range(outputs)], **attributes)
        results = ReferenceEvaluator(node, opsets={"": opset}).run(None, feed)
        return tuple(as_tensor(np.asarray(result)).to(operands[0].device) for result in results)

    return run


for _name in ("DequantizePacked", "MelWeightMatrix", "TfIdfVectorizer", "Unique"):
    operator(_name)(_by_reference(_name))
