"""The decisions and conditions of the MC/DC criteria, as found in the model's graph.

A *decision* is a neuron of a counted layer. Its *conditions* are the neurons that it is computed
from, in the activation layers just before it, whether those count or not. A *site* is an activation
layer together with its nodes in the graph. Neurons are numbered through all sites, in order.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.criteria.parts import sampling
from deepwitness.graph.connections import Connections, Sources
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.models.views.sites import OUTPUT, Site

MOST_PAIRS, MOST_SETS = 2**24, 4096
"""With more pairs, or more distinct sets of conditions, only a sample of the decisions counts."""


@dataclass(frozen=True)
class Decisions:
    """The decisions that count, each with its conditions."""

    sites: tuple[Site, ...]
    neurons: Array
    """The neurons that are decisions, in order."""
    condition_sets: list[Array]
    """The distinct sets of conditions, each sorted. The channels of one position share a set."""
    set_indices: Array
    """Each decision's index into `condition_sets`."""
    population: int
    """The number of decisions before any sampling."""

    @cached_property
    def starts(self) -> Array:
        """Return the number of each site's first neuron, followed by the total."""
        return np.cumsum([0, *(site.layer.size for site in self.sites)])

    @cached_property
    def first_ids(self) -> Array:
        """Return the id of each decision's first requirement, followed by the total."""
        sizes = np.array([len(conditions) for conditions in self.condition_sets])
        return np.cumsum([0, *sizes[self.set_indices]])

    def conditions_of(self, index: int) -> Array:
        conditions: Array = self.condition_sets[self.set_indices[index]]
        return conditions

    def site_of(self, neurons: Array) -> Array:
        """Return the index of the site that each neuron belongs to."""
        return np.searchsorted(self.starts, neurons, side="right") - 1


def find_decisions(model: GraphModel, criterion: str, count: int | None) -> Decisions:
    """Return `count` of the decisions. By default return all, or a sample if they are too many."""
    finder = _DecisionFinder(model)
    if not finder.decision_sites:
        raise InputError(
            f"{criterion} needs a layer that follows another one, but of those that count none "
            f"does.\nName a later layer with --layers; `{OUTPUT}` makes the outputs decisions."
        )
    decisions = finder.collect(count) or finder.collect(sampling.DEFAULT_SIZE)
    assert decisions is not None
    return decisions


class _DecisionFinder:
    def __init__(self, model: GraphModel) -> None:
        self._sites, self._graph = model.all_sites, model.graph
        self._connections = Connections(model.graph)
        self._starts = np.cumsum([0, *(site.layer.size for site in self._sites)])
        self._site_at = {
            site.activation: i for i, site in enumerate(self._sites) if site.layer.name != OUTPUT
        }
        """Maps the node of each hidden activation to the index of its site."""
        counted = {layer.name for layer in model.layers}
        self.decision_sites = [
            index
            for index, site in enumerate(self._sites)
            if site.layer.name in counted
            and not self._site_at.keys().isdisjoint(self._graph.ancestors([site.entering]))
        ]

    def collect(self, count: int | None) -> Decisions | None:
        """Return `count` of the decisions. Without a count, return all, or None if too many."""
        sizes = [self._sites[index].layer.size for index in self.decision_sites]
        set_index_of: dict[bytes, int] = {}
        # Decisions share objects of sources. Holding each one keeps its id from being reused.
        seen: dict[int, tuple[Sources, int, int]] = {}
        neurons, set_indices, pairs = [], [], 0
        for index, drawn in zip(self.decision_sites, sampling.draw(sizes, count), strict=True):
            site = self._sites[index]
            for neuron in drawn.tolist():
                values = site.node_indices_of(neuron, self._graph.nodes[site.entering].shape)
                sources = self._connections.sources(site.entering, values, self._site_at)
                if id(sources) not in seen:
                    conditions = self._conditions(sources)
                    set_index = set_index_of.setdefault(conditions.tobytes(), len(set_index_of))
                    seen[id(sources)] = sources, set_index, len(conditions)
                _, set_index, size = seen[id(sources)]
                neurons.append(self._starts[index] + neuron)
                set_indices.append(set_index)
                pairs += size
                if count is None and (pairs > MOST_PAIRS or len(set_index_of) > MOST_SETS):
                    return None
        sets = [np.frombuffer(key, np.int64) for key in set_index_of]
        return Decisions(self._sites, np.array(neurons), sets, np.array(set_indices), sum(sizes))

    def _conditions(self, sources: Sources) -> Array:
        conditions = [np.zeros(0, dtype=np.int64)]
        for node, values in sources.items():
            index = self._site_at[node]
            neurons = self._sites[index].neurons_at(values, self._graph.nodes[node].shape)
            conditions.append(self._starts[index] + neurons)
        return np.unique(np.concatenate(conditions))
