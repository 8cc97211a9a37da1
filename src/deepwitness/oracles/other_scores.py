"""Running a model of `--against` on the inputs that the tested model has just had."""

from torch import Tensor

from deepwitness.core.model import Access, Model
from deepwitness.core.trace import Trace


def scores_beside(other: Model, trace: Trace) -> Tensor:
    """Return another model's scores on a trace's inputs.

    If that model has no gradients, its scores borrow those of the trace's own scores.
    """
    batch, tested = trace.batch, trace.scores
    assert tested is not None
    gradients = tested.requires_grad and Access.GRADIENTS in other.access
    run = other.run_for_gradients if gradients else other.run
    if not gradients:
        batch = batch.with_inputs(batch.inputs.detach())
    scores = trace.cached(id(other), lambda: run(batch).scores)
    assert scores is not None
    if gradients or scores.shape != tested.shape:
        return scores
    return scores + (tested - tested.detach()).nan_to_num()
