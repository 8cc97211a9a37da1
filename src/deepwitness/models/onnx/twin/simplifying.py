"""Making an ONNX graph cheaper to run, without changing what it computes.

A *body* is a graph inside a node, such as a branch of an `If`.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from deepwitness.models.onnx.twin.fusions import FUSIONS
from deepwitness.models.onnx.twin.fusions.matching import Matcher
from deepwitness.models.onnx.twin.graph import Graph, Node
from deepwitness.models.onnx.twin.operators.quantisation import ROUNDED_ACTIVATION
from deepwitness.models.onnx.twin.program import Run, Step


def simplify(graph: Graph, outer_constants: dict[str, Tensor] | None = None) -> None:
    """Drop identities, fold constants and fuse nodes, in the graph and in its bodies."""
    outer = {
        key: value for key, value in (outer_constants or {}).items() if key not in graph.inputs
    }
    _skip_identities(graph)
    # The fusions must still see which weights are quantised.
    _fold_constants(graph, outer, keep={"DequantizeLinear"})
    for fuse in FUSIONS:
        matcher = Matcher(graph, outer | graph.constants)
        graph.nodes = [new for node in graph.nodes for new in fuse(matcher, node) or [node]]
        graph.prune()
        _fold_constants(graph, outer, keep={"DequantizeLinear"})
    _fold_constants(graph, outer)
    for node in graph.nodes:
        if node.operator != ROUNDED_ACTIVATION:  # Its body would be fused into another.
            for body in node.bodies.values():
                simplify(body, outer | graph.constants)
    graph.prune()


def _skip_identities(graph: Graph) -> None:
    """Let each node read past the identities before it, which then have no readers."""
    originals: dict[str, str] = {}
    for node in graph.nodes:
        node.inputs = [originals.get(name, name) for name in node.inputs]
        if node.operator == "Identity":
            originals[node.outputs[0]] = node.inputs[0]
    graph.prune()


def _fold_constants(graph: Graph, outer: dict[str, Tensor], keep: Collection[str] = ()) -> None:
    constants = outer | graph.constants
    remaining = []
    for node in graph.nodes:
        is_constant = node.operator not in keep and all(name in constants for name in node.reads)
        if is_constant and (results := _constant_results(node, constants)):
            constants |= results
            graph.constants |= results
        else:
            remaining.append(node)
    graph.nodes = remaining


def _constant_results(node: Node, constants: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """Return the results of a node with constant operands, unless it must wait for a run."""
    results: dict[str, Tensor] = {}
    with torch.no_grad():
        Step(node, constants)(results, Run())
    results.pop("", None)
    return results if all(isinstance(value, Tensor) for value in results.values()) else None
