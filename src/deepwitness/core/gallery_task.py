"""The ability of a task whose answers have a meaning only among those for the other inputs.

The *gallery* holds one model's answers for all inputs of the data. An embedding is judged by the
entries that it lies near, so two models cannot share a gallery.
"""

from typing import Any, Protocol, Self, runtime_checkable

from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.task import ExportedTask, RelativeTask

GALLERY = "gallery"
"""The name of the task's parameter that holds the gallery. It is too large for a report."""


@runtime_checkable
class GalleryTask(RelativeTask, ExportedTask, Protocol):
    """A task that compares an answer with a gallery, which it keeps in the parameter `GALLERY`."""

    def gallery_size(self) -> int:
        """Return the number of inputs in the gallery."""

    def gallery_of(self, answers: Array) -> Any:
        """Return the parameter for another model, from its answers for the same inputs."""

    def are_alike(self, answers: Array, other_answers: Array) -> Array:
        """Return for each of a few inputs whether two models relate it alike to the rest."""

    def has_gallery_of(self, other: Self) -> bool:
        """Return whether two tasks have the same gallery, apart from rounding."""

    def departure(
        self, scores: Tensor, other: Self, other_scores: Tensor, expected: Array
    ) -> tuple[Tensor, Array]:
        """Compare two models, each of which has its own task and gallery.

        Return a margin per input that is positive where `scores` fail to decide as the other model
        does, and what is expected if the other model is right.
        """
