"""Local robustness as a verification problem: no allowed input changes its seed's answer.

A *link* is the softmax or sigmoid that ends a model. Proofs work on the logits before it if they
can. A *clause* is one way to fail, such as one wrong class. A seed's *context* holds the model's
other inputs, such as a mask.
"""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.bounds.robustness import link_margin, takes_graph_logits, task_on_graph
from deepwitness.core.arrays import Array
from deepwitness.core.box import Box
from deepwitness.core.errors import InputError, first_line
from deepwitness.core.model import Access, require
from deepwitness.core.patches import PATCH
from deepwitness.core.pixel_task import PixelTask
from deepwitness.core.registry import short_name
from deepwitness.core.task import LinearTask
from deepwitness.graph.network import Graph
from deepwitness.graph.wiring import UnsupportedError
from deepwitness.models.source import MissingOperatorsError, ViewError
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.tasks.choice import describe_task
from deepwitness.verification.problem import Problem
from deepwitness.verification.seed_graphs import graph_in_context

NORMS = ("linf", "l2")
"""The norms in which proofs can be made."""


def provable(model: LoadedModel, method: str, norm: str = "linf") -> GraphModel:
    """Return the model as a graph, or refuse it in the name of `method` if it allows no proofs."""
    _require_provable_task(model, method)
    require(model, Access.GRAPH, method)
    assert isinstance(model, GraphModel)
    _require_supported(model, method, norm)
    return model


def require_seed_proofs(
    model: LoadedModel, method: str, norm: str, or_search: bool = False
) -> None:
    """Refuse a model whose seeds cannot be proved robust, each in its own context.

    With `or_search`, an operator without bounds is no reason, since failures can still be found.
    """
    if isinstance(model, GraphModel) or model.probes is None or model.source.variable_length:
        provable(model, method, norm)
        return
    _require_provable_task(model, method)
    try:
        graph = graph_in_context(model, model.probes[:1].context)
    except (ViewError, UnsupportedError) as error:
        if or_search and isinstance(error, MissingOperatorsError):
            _require_norm(method, norm)
            return
        raise InputError(
            f"{method} needs the model's graph, but the model {error}.\nUse `attack`."
        ) from None
    _require_supported(graph, method, norm)


def _require_provable_task(model: LoadedModel, method: str) -> None:
    if not isinstance(model.task, LinearTask | PixelTask):
        name = short_name(describe_task(model.task)["name"])
        raise InputError(
            f"{method} does not support this task: the failures of {name} are no linear conditions "
            "on the model's outputs.\nUse `attack`, which searches for failures and proves nothing."
        )
    if isinstance(model.task, PixelTask) and not model.task.has_logits:
        raise InputError(
            f"{method} needs each pixel's scores, and {model.source.name} gives only a mask.\n"
            "Make it return its logits, or use `attack`."
        )


def _require_supported(model: GraphModel, method: str, norm: str) -> None:
    if model.low_precision:
        raise InputError(
            f"{model.source.name} computes in {model.low_precision}, and proofs hold only for "
            "float32 and float64.\nConvert the model to float32, or use `attack`."
        )
    _require_norm(method, norm)
    if not model.task.has_classes:
        output_graph(model)


def _require_norm(method: str, norm: str) -> None:
    if norm not in (*NORMS, PATCH):
        raise InputError(f"{method} works with --norm linf or l2.\n`attack` also has l1 and l0.")


def obstacle_to_proofs(model: LoadedModel, norm: str) -> str | None:
    """Return why the model's robustness cannot be proved in this norm, or None if it can."""
    try:
        require_seed_proofs(model, "a proof", norm)
    except InputError as error:
        return first_line(error)
    return None


def output_graph(model: GraphModel) -> Graph:
    """Return the graph up to the model's own outputs, and refuse a link that cannot be bounded."""
    if model.graph_to_outputs is None:
        raise InputError(
            f"{model.source.name} ends in a {model.link}, whose values cannot be bounded.\n"
            "Verify it without that, or state only which of two outputs is larger."
        )
    return model.graph_to_outputs


def robustness(model: GraphModel, box: Box, expected: Array, target: int | None = None) -> Problem:
    """Pose the problem for one seed, with a clause for each wrong outcome or only for `target`."""
    task = cast(LinearTask, task_on_graph(model))  # `provable` has checked that, which is slow.
    margin = link_margin(model) if task.has_classes else 0.0

    def violations(_: Tensor, outputs: Tensor) -> Tensor:
        if task.has_classes and model.outputs == 1:
            # The one output is the score of class 1. It is a probability if the graph has the link.
            outputs = functional.pad(outputs - model.keeps_link / 2, (1, 0))
        return task.violations(outputs, expected, target) + margin

    # Several sigmoids may all round to 1, however far apart their logits are.
    may_saturate = model.link == "sigmoid" and model.outputs > 1
    on_logits = not may_saturate if task.has_classes else takes_graph_logits(model)
    graph = model.graph if on_logits else output_graph(model)
    count = violations(torch.zeros(0), torch.zeros(model.outputs, dtype=torch.float64)).shape[-1]
    return Problem(graph, box, violations, torch.arange(count)[:, None])
