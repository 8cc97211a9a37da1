"""The gradient that guides a search for failures: the model's own, or else a twin's."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.effort import PER_GRADIENT_STEP
from deepwitness.core.generator import Search, Setting
from deepwitness.core.model import Access, Model
from deepwitness.core.trace import Trace
from deepwitness.regions.rendered import Rendered


def is_guided(setting: Setting) -> bool:
    """Return whether the oracle's margin has a gradient to follow."""
    return setting.oracle.differentiable and (setting.gradients or _twin(setting) is not None)


def run_guided(search: Search, points: Tensor) -> Trace:
    """Run points for their gradients.

    A model without any, such as a quantised one, borrows those of a model of `--against`.
    """
    if search.gradients or (twin := _twin(search)) is None:
        return search.model.run_for_gradients(points)
    inputs = search.region.render(points)
    trace, theirs = search.oracle.model.run(inputs.detach()), twin.run_for_gradients(inputs).scores
    assert trace.scores is not None
    assert theirs is not None
    trace.cached(id(twin), lambda: theirs)  # The oracle need not run the twin again.
    slope = (theirs - theirs.detach()).nan_to_num()[:, : trace.scores.shape[1]]
    return replace(trace, scores=trace.scores + slope, inputs=inputs)


def count_gradient_step(effort: Array, rows: Array, gradient: Tensor) -> None:
    """Add a step to the effort of each row whose gradient is not zero."""
    sloped = np.asarray(gradient.nan_to_num().flatten(1).any(1))
    effort[rows[sloped]] += PER_GRADIENT_STEP


def _twin(setting: Setting) -> Model | None:
    if isinstance(setting.region, Rendered) and not setting.region.renderer.differentiable:
        return None
    for other in setting.oracle.against:
        if Access.GRADIENTS in other.access and other.classes >= setting.model.classes:
            return other
    return None
