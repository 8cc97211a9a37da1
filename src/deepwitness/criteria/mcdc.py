"""The four MC/DC criteria for networks (Sun et al., Testing Deep Neural Networks, 2018).

A requirement is a pair of connected neurons: a *decision*, and a *condition* that it is computed
from. It takes two tests, between which both neurons change and no other condition of that decision
changes its sign. The first letter of a criterion's name says whether the condition changes its sign
or its value, and the second says the same of the decision.

A pre-activation changes its *value* if it keeps its sign, and the larger magnitude is at least
`ratio` times the smaller, at least `gap` above it, and clear of rounding.

A `Trace` holds the layers' values for a batch, and a *site* is a layer with its nodes in the graph.
A *goal* states a requirement as inequalities, for a search to aim at. A *pivot* is an input at
which the condition and the decision are both zero.
"""

from functools import cached_property

import numpy as np

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.criterion import CoverageState, Criterion
from deepwitness.core.goals import Goal, Inequalities
from deepwitness.core.model import Access, Model, require
from deepwitness.core.registry import require_parameter
from deepwitness.core.tolerances import MARGIN
from deepwitness.core.trace import Trace, gather
from deepwitness.criteria import CRITERIA
from deepwitness.criteria.parts.decisions import find_decisions
from deepwitness.criteria.parts.neurons import neuron_name
from deepwitness.criteria.parts.pivots import PairPivots
from deepwitness.criteria.parts.sampling import describe_sample
from deepwitness.models.views.graph_model import GraphModel


class PairCriterion(Criterion):
    """Numbers the requirements by decision and then by condition, both in the order of `nc`."""

    name: str
    takes_pairs = has_conjunctions = has_pivots = True

    def __init__(
        self, model: Model, *, decisions: int | None = None, ratio: float = 2.0, gap: float = 0.0
    ) -> None:
        super().__init__()
        name = self.name
        require(model, Access.GRAPH, name)
        assert isinstance(model, GraphModel)
        if decisions is not None:
            require_parameter(decisions > 0, f"{name}:decisions", "above 0", decisions)
        is_change = ratio >= 1 and gap >= 0 and (ratio > 1 or gap > 0)
        require_parameter(is_change, f"{name}:ratio", "above 1, or 1 with a gap above 0", ratio)
        self.by_value = name[0] == "v", name[1] == "v"
        """Whether the condition, and whether the decision, changes its value and not its sign."""
        self.change = np.array([ratio, gap, MARGIN])
        """The least ratio, difference and magnitude that make a change of value."""
        self._layers = model.layers
        self.decisions = find_decisions(model, name, decisions)
        sites, condition_sets = self.decisions.sites, self.decisions.condition_sets
        counts = np.diff(self.decisions.first_ids)
        site_indices = self.decisions.site_of(self.decisions.neurons)
        self.groups = {
            sites[i].layer.name: int(counts[site_indices == i].sum())
            for i in np.unique(site_indices)
        }
        self.sample = describe_sample(counts, self.decisions.population)
        self.involved = np.unique(np.concatenate([self.decisions.neurons, *condition_sets]))
        """The neurons that are a decision or a condition."""
        self.nodes = tuple(sites[i].node for i in np.unique(self.decisions.site_of(self.involved)))
        self.bytes_per_test = 64 * len(condition_sets) + len(self.involved) // 4

    def new_coverage(self) -> CoverageState:
        from deepwitness.criteria.compiled.pair_coverage import PairCoverage

        return PairCoverage(self)

    def pre_activations(self, trace: Trace) -> Array:
        """Return the pre-activations of the involved neurons, shape (inputs, involved)."""
        columns = []
        for index, neurons in self._involved_by_site:
            values = self.decisions.sites[index](trace)
            is_whole_layer = len(neurons) == values[0].numel()
            columns.append(values.flatten(1) if is_whole_layer else gather(values, neurons))
        return np.concatenate([to_numpy(values) for values in columns], axis=1)

    def goal(self, requirement: int, start: Trace) -> Goal:
        """Return the inequalities under which an input forms this pair with `start`."""
        decision, conditions, position = self._pair(requirement)
        neurons = np.append(conditions, decision)
        columns = np.searchsorted(self.involved, neurons)
        values = self.pre_activations(start)[0, columns].astype(np.float64)
        signs, bounds = np.where(values > 0, 1.0, -1.0), np.zeros(len(values))
        ratio, gap, margin = self.change
        for index, by_value in zip((position, -1), self.by_value, strict=True):
            if by_value:
                bounds[index] = max(ratio * abs(values[index]), abs(values[index]) + gap, margin)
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
        neurons = np.array([(conditions[i], decision) for decision, conditions, i in pairs])
        others = [np.delete(conditions, i) for _, conditions, i in pairs]
        deepest = self.decisions.sites[int(self.decisions.site_of(neurons.max()))].layer
        layer = self._layers.index(deepest)
        return PairPivots(self.decisions, layer, neurons, others, self.by_value, self.change)

    def describe(self, requirement: int) -> str:
        decision, conditions, position = self._pair(requirement)
        return f"{self._neuron_name(conditions[position])} deciding {self._neuron_name(decision)}"

    @cached_property
    def _involved_by_site(self) -> list[tuple[int, Array]]:
        sites = self.decisions.site_of(self.involved)
        return [(i, self.involved[sites == i] - self.decisions.starts[i]) for i in np.unique(sites)]

    def _pair(self, requirement: int) -> tuple[int, Array, int]:
        """Return a requirement's decision, that one's conditions, and which of them must change."""
        index = int(np.searchsorted(self.decisions.first_ids, requirement, side="right")) - 1
        position = requirement - int(self.decisions.first_ids[index])
        return int(self.decisions.neurons[index]), self.decisions.conditions_of(index), position

    def _neuron_name(self, neuron: int) -> str:
        index = int(self.decisions.site_of(np.array(neuron)))
        return neuron_name(self.decisions.sites[index].layer, neuron - self.decisions.starts[index])


@CRITERIA.register("ssc")
class SignSign(PairCriterion):
    """For each neuron and each neuron that feeds it, two tests show that a change of the feeding
    neuron's sign alone changes its sign."""

    name = "ssc"

    def __init__(self, model: Model, *, decisions: int | None = None) -> None:
        super().__init__(model, decisions=decisions)


@CRITERIA.register("svc")
class SignValue(PairCriterion):
    """For each neuron and each neuron that feeds it, two tests show that a change of the feeding
    neuron's sign alone changes its value."""

    name = "svc"


@CRITERIA.register("vsc")
class ValueSign(PairCriterion):
    """For each neuron and each neuron that feeds it, two tests change the feeding neuron's value
    and its own sign, while all that feed it keep their signs."""

    name = "vsc"


@CRITERIA.register("vvc")
class ValueValue(PairCriterion):
    """For each neuron and each neuron that feeds it, two tests change the values of both, while all
    that feed it keep their signs."""

    name = "vvc"
