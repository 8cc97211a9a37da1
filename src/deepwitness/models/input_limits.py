"""Checking inputs against the limits in an `.nnet` file, to which the network clips them.

Inputs in other units than the file's, such as normalised ones, are clipped to a face or a corner
of the limits. The network then looks constant, and everything about it could be proved.
"""

import torch
from torch import Tensor

from deepwitness.core.errors import InputError
from deepwitness.graph.ops.activations import Activation
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.graph_model import GraphModel

SLACK = 1e-6
"""A value counts as inside if it exceeds a limit by less than this share of its size, because
limits such as pi are written with few digits."""


def require_box_within_limits(model: LoadedModel, lower: Tensor, upper: Tensor, name: str) -> None:
    """Refuse a box, given by its flattened bounds, of which any part is outside the limits."""
    corners = torch.stack([lower, upper]).reshape(2, *model.preprocessing.data_shape)
    _check(model, corners, name, every_row=False)


def require_data_within_limits(model: LoadedModel, inputs: Tensor, name: str) -> None:
    """Refuse data in which some feature is beyond the same limit in every row."""
    _check(model, inputs, name, every_row=True)


def _check(model: LoadedModel, inputs: Tensor, name: str, every_row: bool) -> None:
    if model.source.kind != "nnet" or not isinstance(model, GraphModel):
        return
    # The network's first activation is the one that clips.
    clip = next(node for node in model.graph.nodes if isinstance(node.op, Activation))
    values = model.graph.run(inputs.double(), clip.operands)[clip.operands[0]]
    # Clipping minus and plus infinity gives the limits.
    ends = (torch.full_like(values[:1], end) for end in (-torch.inf, torch.inf))
    least, most = (clip.op(end).flatten() for end in ends)
    values = values.flatten(1)
    slack = SLACK * values.abs()
    below, above = values < least - slack, values > most + slack
    outside = (below.all(0) | above.all(0)) if every_row else (below | above).any(0)
    if not outside.any():
        return
    index = int(outside.nonzero()[0])
    raise InputError(
        f"in {name}, input {index} runs from {values[:, index].min():.8g} to "
        f"{values[:, index].max():.8g}, but {model.source.name} clips it to its limits, "
        f"{least[index]:.8g} to {most[index]:.8g}.\nGive inputs in the file's raw units and within "
        "its limits. For normalised inputs, use the network's ONNX form."
    )
