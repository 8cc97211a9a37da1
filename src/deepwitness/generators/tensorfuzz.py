"""TensorFuzz (Odena et al., 2019): an input is new if its activations lie far from all before."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.errors import unknown_name
from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.model import Access
from deepwitness.core.registry import require_parameter
from deepwitness.core.trace import Trace
from deepwitness.generators import GENERATORS
from deepwitness.generators.parts.steps import Steps

NAME = "tensorfuzz"
RECENT = 5
MOST_KEPT = 4096
MOST_VALUES = 2**25


@GENERATORS.register(NAME)
def tensorfuzz(
    setting: Setting,
    *,
    threshold: float | None = None,
    noise: float = 0.2,
    layer: str | None = None,
) -> Generator:
    """Adds white noise, and keeps a mutant whose logits, or `layer`, have no neighbour within the
    `threshold`. By default that is the median of such distances in the first batch."""
    require_parameter(noise > 0, f"{NAME}:noise", "above 0", noise)
    require_parameter(threshold is None or threshold > 0, f"{NAME}:threshold", "above 0", threshold)
    setting.require(Access.SCORES in setting.model.access, "a model that gives scores")
    names = [counted.name for counted in setting.model.layers]
    if layer not in (None, *names):
        raise unknown_name("layer that counts", str(layer), names)

    def vectors(trace: Trace) -> Tensor:
        assert trace.scores is not None
        values = trace.scores if layer is None else trace.layer(names.index(layer), activated=True)
        return values.flatten(1).double().nan_to_num(0, 1e30, -1e30)

    def loop(search: Search) -> Iterator[Proposal]:
        rng, size, bound = search.rng, search.model.batch_size, threshold
        seeds, points = np.arange(len(search.corpus.expected)), search.region.centres
        known = torch.cat([vectors(search.run(part)) for part in torch.split(points, size)])
        first = len(seeds)
        room = first + min(
            MOST_KEPT, max(MOST_VALUES // (points[0].numel() + known.shape[1]), size)
        )
        while True:
            # The paper's choice: the few newest, and a few of all.
            newest = len(seeds) - 1 - rng.integers(min(RECENT, len(seeds)), size=size)
            chosen = np.where(rng.random(size) < 0.5, newest, rng.integers(len(seeds), size=size))
            own, box = seeds[chosen], search.region.box(seeds[chosen])
            mutants = box.project(
                points[chosen] + noise * box.width * search.normal(*box.lower.shape)
            )
            found = vectors(trace := search.run(mutants))
            distances = torch.cdist(found, known).amin(1)
            bound = bound or float(distances.median())
            new = _apart(found, (distances > bound).numpy(), bound)
            failing = search.oracle.margin(trace, own).numpy() > search.oracle.tie_margins(own)
            shown = new | failing if (new | failing).any() else np.arange(size) == 0
            yield Proposal(NAME, mutants[shown], search.corpus.seed_tests[own[shown]], effort=1)
            new &= ~failing
            kept = np.r_[:first, max(first, len(seeds) + new.sum() - room + first) : len(seeds)]
            seeds = np.concatenate([seeds[kept], own[new]])
            points, known = (
                torch.cat([points[kept], mutants[new]]),
                torch.cat([known[kept], found[new]]),
            )

    return Steps(loop)


def _apart(vectors: Tensor, new: np.ndarray, bound: float) -> np.ndarray:
    """Those that are also far from the new ones before them in the batch."""
    near = (torch.cdist(vectors, vectors) <= bound).numpy()
    for row in np.flatnonzero(new):
        new[row] = not (near[row, :row] & new[:row]).any()
    return new
