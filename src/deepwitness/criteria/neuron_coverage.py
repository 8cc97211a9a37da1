"""Neuron coverage (Pei et al., DeepXplore, 2017)."""

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.criterion import Hits
from deepwitness.core.goals import Goals
from deepwitness.core.model import Access, Model, Trace, require
from deepwitness.criteria import CRITERIA


@CRITERIA.register("nc")
class NeuronCoverage:
    """One requirement per neuron: some test has a pre-activation above the threshold.

    Ids follow the layers in execution order, each flattened in the model's own layout.
    """

    def __init__(self, model: Model, *, threshold: float = 0.0) -> None:
        require(model, Access.ACTIVATIONS, "nc")
        # Values are compared in float32, so proofs must use the threshold that those see.
        self.threshold = float(np.float32(threshold))
        self.groups = {layer.name: layer.size for layer in model.layers}
        self._starts = np.cumsum([0, *self.groups.values()])

    def hits(self, trace: Trace, wanted: Array) -> Hits:
        requirements, columns = [], []
        for layer, values in enumerate(trace.pre_activations):
            start, stop = self._starts[layer : layer + 2]
            neurons = np.flatnonzero(wanted[start:stop])
            if 16 * len(neurons) > stop - start:
                # One sweep over the layer is cheaper than gathering this many. NaN stays in.
                # NumPy follows the memory order, and is many times faster here than `amax`.
                neurons = neurons[~(values.numpy().max(0) <= self.threshold).ravel()[neurons]]
            above = (trace.values(layer, neurons) > self.threshold).numpy()
            hit = above.any(0)
            requirements.append(start + neurons[hit])
            columns.append(above[:, hit])
        return Hits(np.concatenate(requirements), np.concatenate(columns, axis=1))

    def goals(self) -> Goals:
        total = self._starts[-1]
        layer = np.repeat(np.arange(len(self.groups)), list(self.groups.values()))
        requirement = np.arange(total)
        neuron = requirement - self._starts[layer]
        return Goals(
            requirement, layer, neuron, np.full(total, self.threshold), np.full(total, np.inf)
        )
