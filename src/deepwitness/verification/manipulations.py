"""Layer-by-layer search over discrete manipulations (Huang, Kwiatkowska, Wang and Wu, 2017).

In each layer it picks a few neurons, and finds an input for every combination of a few steps up or
down on them. Those inputs form the layer's *ladder*. Finding no failure on it proves nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.batch import Batch
from deepwitness.core.box import Box
from deepwitness.core.model import Model

NEURONS, STEPS = 4, 2
"""The number of neurons in a ladder, and of the steps that each takes in either direction."""
CORRECTIONS = 2
"""The Newton steps after the first, which bring an input nearer to its wanted neuron values."""


@dataclass(frozen=True)
class Ladder:
    """The inputs that step a few `neurons` of one layer up and down, in every combination."""

    layer: str
    neurons: list[int]
    points: Tensor
    """One input for each combination of steps."""
    reached: int
    """The number of inputs whose neurons come within half a step of their combination."""


def ladders(model: Model, seed: Batch, box: Box) -> Iterator[Ladder]:
    """Yield a ladder for the input and for each layer, on the neurons farthest from its mean.

    `seed` and `box` are batches of one.
    """
    for layer in range(-1, len(model.layers)):

        def values(points: Tensor, layer: int = layer) -> Tensor:
            if layer < 0:
                return points.flatten(1)
            batch = seed[np.zeros(len(points), dtype=int)].with_inputs(points)
            return model.run_for_gradients(batch, layer, leak=False).layer(layer, False).flatten(1)

        with torch.enable_grad():
            point = seed.inputs.clone().requires_grad_()
            start = values(point)[0]
            deviations = (start - start.mean()).abs().detach()
            deviations = deviations.where(box.width.ravel() > 0, -1) if layer < 0 else deviations
            chosen = deviations.topk(min(NEURONS, int((deviations >= 0).sum()))).indices
            if not len(chosen):
                return
            rows = [torch.autograd.grad(start[n], point, retain_graph=True)[0] for n in chosen]
        # In units of the box, so that the least change prefers the features with most room.
        half_widths = (box.width / 2).ravel()
        slopes = torch.stack(rows).flatten(1) * half_widths
        spans = slopes.abs().sum(1) / STEPS
        inverse = torch.linalg.pinv(slopes).T * half_widths
        steps = torch.cartesian_prod(*[torch.arange(-STEPS, STEPS + 1.0)] * len(chosen))
        wanted = start.detach()[chosen] + steps.view(-1, len(chosen)).to(spans) * spans
        batches, reached = [], 0
        for targets in wanted.split(model.batch_size):  # type: ignore[no-untyped-call]
            boxes = box[np.zeros(len(targets), dtype=int)]
            points, missing = seed.inputs.expand_as(boxes.lower), targets - start.detach()[chosen]
            for _ in range(1 if layer < 0 else 1 + CORRECTIONS):
                points = boxes.project(points + (missing @ inverse).view(points.shape))
                missing = targets - values(points)[:, chosen]
            batches.append(points)
            reached += int((missing.abs() <= spans / 2).all(1).sum())
        name = model.layers[layer].name if layer >= 0 else "input"
        yield Ladder(name, chosen.tolist(), torch.cat(batches), reached)
