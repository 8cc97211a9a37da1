"""Local robustness: no allowed input has another answer than its seed."""

import numpy as np
import torch
from torch import Tensor

from deepwitness.bounds.robustness import link_margin
from deepwitness.core.arrays import Array
from deepwitness.core.box import Box
from deepwitness.core.errors import InputError
from deepwitness.core.model import Access, require
from deepwitness.graph.network import Graph
from deepwitness.models.graph_model import GraphModel
from deepwitness.models.loaded import LoadedModel
from deepwitness.verification.problem import Problem

NORMS = ("linf", "l2")


def provable(model: LoadedModel, method: str, norm: str = "linf") -> GraphModel:
    require(model, Access.GRAPH, method)
    assert isinstance(model, GraphModel)
    if model.low_precision:
        raise InputError(
            f"{model.source.name} computes in {model.low_precision}, and proofs hold only for "
            "float32 and float64.\nConvert the model to float32, or use `attack`."
        )
    if norm not in NORMS:
        raise InputError(f"{method} works with --norm linf or l2.\n`attack` also has l1 and l0.")
    if model.task.tolerance is not None:
        output_graph(model)
    return model


def output_graph(model: GraphModel) -> Graph:
    if model.graph_to_outputs is None:
        raise InputError(
            f"{model.source.name} ends in a {model.link}, whose values cannot be bounded.\n"
            "Verify it without that, or state only which of two outputs is larger."
        )
    return model.graph_to_outputs


def robustness(model: GraphModel, box: Box, expected: Array, target: int | None = None) -> Problem:
    """A clause for each wrong outcome, or only for the `target`. `expected` is one answer."""
    if (tolerance := model.task.tolerance) is not None:
        values = torch.from_numpy(np.array(expected))

        def moves(_: Tensor, outputs: Tensor) -> Tensor:
            return torch.cat([outputs - values, values - outputs], -1) - tolerance

        return Problem(output_graph(model), box, moves, torch.arange(2 * len(values))[:, None])
    label = int(expected)
    rivals = [j for j in range(model.classes) if j != label and target in (None, j)]
    # Several sigmoids may all round to 1, however far apart their logits are.
    squashed = model.link == "sigmoid" and model.outputs > 1
    margin = link_margin(model)

    def leads(_: Tensor, outputs: Tensor) -> Tensor:
        if model.outputs == 1:
            return (outputs - model.keeps_link / 2) * (1 - 2 * label) + margin
        return outputs[..., rivals] - outputs[..., [label]] + margin

    graph = output_graph(model) if squashed else model.graph
    return Problem(graph, box, leads, torch.arange(len(rivals))[:, None])
