"""The one interface through which a model and its mutants run, whichever view the model has."""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from torch import Tensor

from deepwitness.core.batch import Batch
from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError
from deepwitness.core.results.mutation import NetworkMutant
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.models.views.tapped_model import TappedModel
from deepwitness.mutation.call_mutants import CallMutants
from deepwitness.mutation.graph_mutants import GraphMutants
from deepwitness.mutation.operators import MutableLayer

T = TypeVar("T")


class MutableNetwork(Protocol):
    @property
    def model(self) -> LoadedModel: ...

    @property
    def layers(self) -> Mapping[str, MutableLayer]:
        """Return the layers that can be mutated, by name."""

    @property
    def roundoff(self) -> float:
        """Return the relative error of one rounding if it is coarser than float32's, or else 0."""

    def run(self, batch: Batch) -> tuple[Tensor, Callable[[NetworkMutant], Tensor]]:
        """Return the model's scores, and a function that gives a mutant's for the same batch.

        That function reuses what the model has computed before the mutated layer. Scores are on
        the host, and have a gradient if the inputs require one.
        """


def mutable_network(model: LoadedModel) -> MutableNetwork:
    """Return the model in a form that can be mutated, or refuse it."""
    name = model.source.name
    if model.noise:
        raise InputError(
            f"{name} gives random outputs, so another answer would not show a mutant's fault.\n"
            "Turn its dropout or sampling off."
        )
    if isinstance(model, GraphModel):
        return _with_layers(GraphMutants(model))
    if isinstance(model, TappedModel):
        return _with_layers(CallMutants(model))
    raise InputError(
        f"`mutate` changes a network's weights and neurons, and {name} is a black box.\n"
        f"{_REMEDY} {model.limitation}".strip()
    )


def with_halving(work: Callable[[], T], network: MutableNetwork, budget: Budget) -> T:
    """Do some work, and do it again with halved batches whenever memory runs out."""
    device = network.model.device
    while True:
        try:
            return work()
        except Exception as error:
            device.halve_batches(error)
            budget.halvings = device.halvings


def _with_layers(network: MutableNetwork) -> MutableNetwork:
    if not network.layers:
        model = network.model
        raise InputError(
            f"{model.source.name} has no dense, convolutional or recurrent layer, and no hidden "
            f"activation, that deepwitness can change.\n{_REMEDY} {model.limitation}".strip()
        )
    return network


_REMEDY = "Give a neural network as an ONNX, TFLite or Keras file, or as a PyTorch module."
