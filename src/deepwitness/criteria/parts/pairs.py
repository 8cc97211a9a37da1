"""The four MC/DC criteria for networks (Sun et al., Testing Deep Neural Networks, 2018).

A requirement is a condition and a decision that it is connected to, and takes two tests. Between
them no other condition of that decision changes its sign.
"""

from functools import cached_property

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.criterion import CoverageState, Criterion
from deepwitness.core.goals import Goal, Inequalities
from deepwitness.core.model import Access, Model, require
from deepwitness.core.registry import require_parameter
from deepwitness.core.tolerances import MARGIN
from deepwitness.core.trace import Trace, gather
from deepwitness.criteria.parts.decisions import find_decisions
from deepwitness.criteria.parts.neurons import neuron_name
from deepwitness.criteria.parts.pivots import PairPivots
from deepwitness.criteria.parts.sampling import sample_of
from deepwitness.models.graph_model import GraphModel


class Pairs(Criterion):
    """Ids follow the decisions, and for each its conditions, both in the order of `nc`.

    The name's first letter says whether the condition changes its sign or its value, and the second
    the same of the decision. A value changes if it keeps its sign, and the larger magnitude is at
    least `ratio` times the smaller, at least `gap` above it, and above the margin.
    """

    takes_pairs = has_conjunctions = has_pivots = True

    def __init__(
        self, model: Model, name: str, decisions: int | None, ratio: float = 2.0, gap: float = 0.0
    ) -> None:
        super().__init__()
        require(model, Access.GRAPH, name)
        assert isinstance(model, GraphModel)
        require_parameter(
            decisions is None or decisions > 0, f"{name}:decisions", "above 0", decisions
        )
        changes = ratio >= 1 and gap >= 0 and (ratio > 1 or gap > 0)
        require_parameter(changes, f"{name}:ratio", "above 1, or 1 with a gap above 0", ratio)
        self.by_value = name[0] == "v", name[1] == "v"
        """For the condition, and for the decision."""
        self.change = np.array([ratio, gap, MARGIN])
        self.decisions = found = find_decisions(model, name, decisions)
        counts, sites = np.diff(found.first_ids), found.site_of(found.neurons)
        self.groups = {
            found.sites[i].layer.name: int(counts[sites == i].sum()) for i in np.unique(sites)
        }
        self._layers = model.layers
        self.sample = sample_of(counts, found.population)
        self.involved = np.unique(np.concatenate([found.neurons, *found.sets]))
        self.nodes = tuple(found.sites[i].node for i in np.unique(found.site_of(self.involved)))
        self.bytes_per_test = 64 * len(found.sets) + len(self.involved) // 4

    def new_coverage(self) -> CoverageState:
        from deepwitness.criteria.compiled.pair_ledger import PairLedger

        return PairLedger(self)

    def read(self, trace: Trace) -> Array:
        """The (inputs, involved) pre-activations."""
        parts = []
        for index, neurons in self._by_site:
            values = self.decisions.sites[index](trace)
            parts.append(
                values.flatten(1) if len(neurons) == values[0].numel() else gather(values, neurons)
            )
        return np.concatenate([part.numpy() for part in parts], axis=1)

    def goal(self, requirement: int, start: Trace) -> Goal:
        """To form a pair with the start."""
        decision, conditions, place = self._pair(requirement)
        neurons = np.append(conditions, decision)
        now = self.read(start)[0, np.searchsorted(self.involved, neurons)].astype(np.float64)
        signs, bounds = np.where(now > 0, 1.0, -1.0), np.zeros(len(now))
        ratio, gap, margin = self.change
        for index, by_value in zip((place, -1), self.by_value, strict=True):
            if by_value:
                bounds[index] = max(ratio * abs(now[index]), abs(now[index]) + gap, margin)
            else:
                signs[index] *= -1
        sites = self.decisions.site_of(neurons)
        return tuple(
            Inequalities(
                self.decisions.sites[index],
                neurons[sites == index, None] - self.decisions.starts[index],
                signs[sites == index, None],
                bounds[sites == index],
            )
            for index in np.unique(sites)
        )

    def pivots(self, requirements: Array) -> PairPivots:
        pairs = [self._pair(requirement) for requirement in requirements.tolist()]
        neurons = np.array([(conditions[place], decision) for decision, conditions, place in pairs])
        others = [np.delete(conditions, place) for _, conditions, place in pairs]
        deepest = self.decisions.sites[int(self.decisions.site_of(neurons.max()))].layer
        layer = self._layers.index(deepest)
        return PairPivots(self.decisions, layer, neurons, others, self.by_value, self.change)

    def describe(self, requirement: int) -> str:
        decision, conditions, place = self._pair(requirement)
        return f"{self._name(conditions[place])} deciding {self._name(decision)}"

    @cached_property
    def _by_site(self) -> list[tuple[int, Array]]:
        sites = self.decisions.site_of(self.involved)
        return [(i, self.involved[sites == i] - self.decisions.starts[i]) for i in np.unique(sites)]

    def _pair(self, requirement: int) -> tuple[int, Array, int]:
        """The decision, its conditions, and this one's place among them."""
        found = self.decisions
        index = int(np.searchsorted(found.first_ids, requirement, side="right")) - 1
        place = requirement - int(found.first_ids[index])
        return int(found.neurons[index]), found.sets[found.set_of[index]], place

    def _name(self, neuron: int) -> str:
        index = int(self.decisions.site_of(np.array(neuron)))
        return neuron_name(self.decisions.sites[index].layer, neuron - self.decisions.starts[index])
