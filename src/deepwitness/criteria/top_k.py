"""Top-k neuron coverage, and top-k neuron patterns (Ma et al., DeepGauge, 2018).

Both look at the `k` neurons of each layer with the largest activations. Ties go to the lower index.
A `Trace` holds the layers' values for a batch, and a *hit* is a row of it that meets an open
requirement. A *goal* states a requirement as inequalities, for a search to aim at.
"""

import numpy as np

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.bits import Bits
from deepwitness.core.criterion import Hits
from deepwitness.core.goals import Goal, Inequalities, Neurons
from deepwitness.core.model import Access, Model, require
from deepwitness.core.registry import require_parameter
from deepwitness.core.trace import Trace
from deepwitness.criteria import CRITERIA
from deepwitness.criteria.parts.counting import CountingCriterion
from deepwitness.criteria.parts.neurons import NeuronCriterion, top_neurons


@CRITERIA.register("tknc")
class TopNeurons(NeuronCriterion):
    """Each neuron is among the `k` most active of its layer in some test."""

    has_conjunctions = reads_activations = True
    reads_negatives = False

    def __init__(self, model: Model, *, k: int = 1) -> None:
        super().__init__(model, "tknc")
        require_parameter(k >= 1, "tknc:k", "at least 1", k)
        self._k = k

    def hits(self, trace: Trace, covered: Bits) -> Hits:
        layer_hits = []
        for index, top in enumerate(top_neurons(trace, self.layers, self._k)):
            rows, columns = np.nonzero(top >= 0)
            layer_hits.append(Hits(rows, self.starts[index] + top[rows, columns]))
        hits = Hits.join(layer_hits)
        return hits[~covered[hits.requirements]]

    def goal(self, requirement: int, start: Trace) -> Goal:
        """Require the neuron to exceed all others, except the `k - 1` that lead in `start`."""
        layer, neuron = self.locate(requirement)
        values = to_numpy(start.layer(layer, activated=True)[0].reshape(-1))
        order = np.argsort(-values, kind="stable") if self._k > 1 else np.arange(len(values))
        rivals = order[order != neuron][self._k - 1 :]
        pairs = np.column_stack([np.full_like(rivals, neuron), rivals])
        weights = np.tile([1.0, -1.0], (len(rivals), 1))
        return (Inequalities(Neurons(layer, True), pairs, weights, np.zeros(len(rivals))),)


@CRITERIA.register("tknp")
class TopPatterns(CountingCriterion):
    """Counts the distinct patterns among the tests, where a pattern is the `k` most active neurons
    of every layer."""

    reads_activations = True
    reads_negatives = False

    def __init__(self, model: Model, *, k: int = 1) -> None:
        super().__init__()
        require(model, Access.ACTIVATIONS, "tknp")
        require_parameter(k >= 1, "tknp:k", "at least 1", k)
        self._layers, self._k = model.layers, k
        self.bytes_per_test = 250 * len(model.layers)

    def layer_patterns(self, trace: Trace) -> list[Array]:
        return [np.sort(top) for top in top_neurons(trace, self._layers, self._k)]
