"""DLFuzz (Guo et al., 2018): gradient mutations towards other labels and chosen neurons."""

from collections import deque
from collections.abc import Iterator
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.effort import PER_GRADIENT_STEP
from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.registry import require_parameter
from deepwitness.generators import GENERATORS
from deepwitness.generators.parts.ascent import BACKWARD, gradient_of, nudge
from deepwitness.generators.parts.steps import Steps

NAME = "dlfuzz"
STRATEGIES = ("often", "rarely", "near")
MOST_ROWS = 64


@GENERATORS.register(NAME)
def dlfuzz(
    setting: Setting,
    *,
    strategy: str = "rarely",
    k: int = 4,
    neurons: int = 10,
    weight: float = 0.5,
    step: float = 0.1,
    steps: int = 5,
) -> Generator:
    """Raises the `k` likeliest other labels, and `neurons` that were active `often` or `rarely` or
    are `near` their threshold. Mutants that add coverage are mutated further."""
    require_parameter(strategy in STRATEGIES, f"{NAME}:strategy", " or ".join(STRATEGIES), strategy)
    for name, value in {"k": k, "neurons": neurons, "step": step, "steps": steps}.items():
        require_parameter(value > 0, f"{NAME}:{name}", "above 0", value)
    setting.require_gradients()
    setting.require(setting.model.layers, "a model with neurons")

    def loop(search: Search) -> Iterator[Proposal]:
        corpus, model = search.corpus, search.model
        counts = torch.zeros(sum(layer.size for layer in model.layers))
        size, fresh, waiting = (
            min(model.batch_size, MOST_ROWS),
            cycle(corpus.seed_tests),
            deque[int](),
        )
        while True:
            # Half of each batch is seeds, or a few seeds' mutants would crowd the others out.
            mutants = [waiting.popleft() for _ in range(min(len(waiting), size // 2))]
            parents = np.array([*mutants, *islice(fresh, size - len(mutants))])
            seeds, points, made, chosen = corpus.seed_of[parents], corpus.points(parents), [], None
            box = search.region.box(seeds)
            for _ in range(steps):
                with torch.enable_grad():
                    trace = model.run_for_gradients(current := points.clone().requires_grad_())
                    assert trace.scores is not None
                    values = torch.cat([u.flatten(1) for u in trace.pre_activations], dim=1)
                    counts += (values > 0).sum(0)
                    if chosen is None:
                        chosen = _choose(search, strategy, counts, values.detach(), neurons)
                    scores, passing = model.task.outcome_scores(
                        trace.scores, corpus.expected[seeds]
                    )
                    others = scores.scatter(1, passing[:, None], -torch.inf)
                    rivals = others.topk(
                        1 if not model.task.has_classes else min(k, scores.shape[1] - 1)
                    )
                    lost = rivals.values.mean(1) - scores.gather(1, passing[:, None])[:, 0]
                    gradient = gradient_of(lost + weight * values.gather(1, chosen).sum(1), current)
                search.budget.spend(BACKWARD * model.cost().of(size))
                made.append(box.snap(points := nudge(box, points, gradient, step)))
                if search.budget.expired:
                    break
            proposal = Proposal(
                NAME, torch.cat(made), np.tile(parents, len(made)), effort=PER_GRADIENT_STEP
            )
            yield proposal
            waiting.extend(proposal.kept[proposal.kept >= 0].tolist())

    return Steps(loop)


def _choose(search: Search, strategy: str, counts: Tensor, values: Tensor, number: int) -> Tensor:
    """(rows, number) neurons. Each row draws its own from the best hundred times as many."""
    ranks = {"often": counts, "rarely": -counts}.get(strategy, -values.abs().nan_to_num(torch.inf))
    best = ranks.topk(min(100 * number, max(len(counts) // 4, 1))).indices.expand(len(values), -1)
    return best.gather(
        1, torch.from_numpy(search.rng.integers(best.shape[1], size=(len(values), number)))
    )
