"""The share of ONNX's own conformance cases that the PyTorch twin passes."""

import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from benchmarks.running import exit_if_wrong, paragraph, percent, row
from deepwitness.core.errors import InputError
from deepwitness.models.onnx.session import Session
from deepwitness.models.onnx.twin.element_types import as_tensor
from deepwitness.models.onnx.twin.errors import TwinError
from deepwitness.models.onnx.twin.module import Twin

PASSED, REFUSED, WRONG = "passed", "refused by name", "wrong"
ROUNDED_ALIKE = "off by rounding, as in ONNX Runtime"
ROUNDED = "off by rounding, in the twin alone"
LEFT_OUT = "Sequence", "Optional", "Random", "Bernoulli", "Multinomial"


@dataclass(frozen=True)
class Outcome:
    name: str
    verdict: str
    detail: str = ""


def conformance_cases():
    """Return the cases on tensors of numbers, except those of training, sequences and chance."""
    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases(None) if _is_in_scope(case)]


def _is_in_scope(case) -> bool:
    graph = case.model.graph
    element_types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    if element_types & {onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING}:
        return False
    operators = [node.op_type for node in graph.node]
    return not (
        "training" in case.name
        or any("training" in node.domain for node in graph.node)
        or any(word in name for word in LEFT_OUT for name in operators if name != "ReverseSequence")
    )


def run_case(case) -> Outcome:
    ((inputs, expected),) = case.data_sets
    inputs, expected = [*map(_array, inputs)], [*map(_array, expected)]
    names = [value.name for value in case.model.graph.input]
    feed = dict(zip(names, inputs, strict=True))
    try:
        results = Twin(case.model)({name: as_tensor(values) for name, values in feed.items()})
    except TwinError as error:
        if not error.finding.startswith("uses operators"):
            return Outcome(case.name, WRONG, error.finding)
        return Outcome(case.name, REFUSED, error.finding.partition(": ")[2])
    pairs = list(zip((tensor.numpy() for tensor in results.values()), expected, strict=True))
    if all(_agree(*pair, case.rtol, case.atol) for pair in pairs):
        return Outcome(case.name, PASSED)
    if not all(_agree(*pair, case.rtol, _rounding(inputs, pair[1])) for pair in pairs):
        return Outcome(case.name, WRONG, "gives other values")
    return Outcome(case.name, ROUNDED_ALIKE if _runtime_misses(case, feed, expected) else ROUNDED)


def _runtime_misses(case, feed, expected) -> bool:
    """Return whether ONNX Runtime runs a case, and misses its tolerance too."""
    session = Session(case.name, case.model.SerializeToString())
    try:
        results = session.run([value.name for value in case.model.graph.output], feed)
    except InputError:
        return False
    pairs = zip(results, expected, strict=True)
    return not all(_agree(*pair, case.rtol, case.atol) for pair in pairs)


def _array(value):
    is_stored = isinstance(value, onnx.TensorProto)
    return numpy_helper.to_array(value) if is_stored else np.asarray(value)


def _agree(ours, theirs, rtol: float, atol: float) -> bool:
    """Compare two arrays as ONNX's own test runner does, and integers exactly."""
    if ours.shape != theirs.shape:
        return False
    if "float" not in theirs.dtype.name:
        return ours.tolist() == theirs.tolist()
    if theirs.dtype.name == "bfloat16":
        rtol = max(rtol, 2**-6)
    with np.errstate(all="ignore"):
        rounded, theirs = ours.astype(theirs.dtype).astype(np.float64), theirs.astype(np.float64)
        return ours.dtype.kind == "f" and np.allclose(rounded, theirs, rtol, atol, equal_nan=True)


def _rounding(inputs, output) -> float:
    """Return the rounding error of the output's type at the size of the largest float input."""
    if output.dtype.name not in ("float16", "float32", "float64"):
        return 0.0
    floats = [x[np.isfinite(x)] for x in inputs if x.dtype == output.dtype]
    largest = max((float(np.abs(x).max(initial=0)) for x in floats), default=0)
    return largest * float(np.finfo(output.dtype).eps)


def main() -> None:
    outcomes = [run_case(case) for case in conformance_cases()]
    counts = Counter(outcome.verdict for outcome in outcomes)
    paragraph(f"These are {len(outcomes):,} cases of onnx {onnx.__version__}.")
    row("outcome", "cases", "share")
    for verdict in (PASSED, ROUNDED_ALIKE, ROUNDED, REFUSED, WRONG):
        row(verdict, f"{counts[verdict]:,}", percent(counts[verdict] / len(outcomes), 1))
    if rounded := [f"`{case.name}`" for case in outcomes if case.verdict == ROUNDED]:
        paragraph(f"Off in the twin alone: {', '.join(rounded)}.")
    if refused := sorted({outcome.detail for outcome in outcomes if outcome.verdict == REFUSED}):
        paragraph(f"Refused: {'; '.join(refused)}.")
    exit_if_wrong([f"{case.name} {case.detail}." for case in outcomes if case.verdict == WRONG])


if __name__ == "__main__":
    main()
