"""Lets a task work on logits, although its model gives the probabilities of a sigmoid.

A *link* is the function that ends a model. A saturated sigmoid passes no gradient, so a search that
followed the probabilities would stall on exactly the inputs of which the model is surest.
"""

from typing import Protocol, runtime_checkable

from deepwitness.core.task import LinearTask, Task


@runtime_checkable
class UnlinkingTask(LinearTask, Protocol):
    """A task that has a `task_link`, and whose proofs can also do without the logits."""

    def on_outputs(self) -> LinearTask:
        """Return a task whose violations are functions of the probabilities themselves."""


def task_link(task: Task) -> str | None:
    """Return `sigmoid` if the task wants each output turned from a probability into its logit.

    A task says so with an attribute `undoes_link`. Its scores are then logits in every view of the
    model, whether or not the sigmoid's call can be seen.
    """
    return getattr(task, "undoes_link", None)
