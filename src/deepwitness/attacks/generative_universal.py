"""Universal perturbations from a generative network (Hayes and Danezis, 2018)."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from deepwitness.attacks import attack
from deepwitness.attacks.parts.contest import USUAL_LEAD
from deepwitness.attacks.parts.job import AttackJob, Counterexamples
from deepwitness.attacks.parts.moves import unit
from deepwitness.attacks.parts.universal import apply, examples

NAME = "generative-universal"
CODE, HIDDEN = 100, 64
BATCH = 32
CONFIDENCE = USUAL_LEAD / 5


@attack(NAME, norms=("linf", "l2"), whole=True, joint=True, etsi="4.4.2.2.3")
def generative_universal(
    job: AttackJob, *, steps: int = 300, rate: float = 0.003
) -> Iterator[Counterexamples]:
    """Trains a network that turns noise into a change for all inputs, and takes one of those."""
    rehearsal, unseen = examples(job)
    first, rng = rehearsal.trial(np.arange(1)), job.target.rng
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(rng.integers(2**31))
        layers = nn.Linear(CODE, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, first.box.lower.shape[1])
    network = nn.Sequential(*layers)
    optimiser = torch.optim.Adam(network.parameters(), lr=rate, fused=True)

    def changes(count: int) -> Tensor:
        made: Tensor = network(first.normal(count, CODE))
        return first.radius * (made.tanh() if first.space.norm == "linf" else unit(made))

    for _ in range(steps):
        if job.target.out_of_time():
            break
        trial = rehearsal.trial(rng.integers(len(rehearsal.open), size=BATCH))
        with torch.enable_grad():
            made = trial.domain.clamp(changes(BATCH))
        look = trial.probe(made.detach(), gradient=True)
        optimiser.zero_grad()
        made.backward(-look.gradient * (look.value < CONFIDENCE)[:, None])  # type: ignore[no-untyped-call]
        optimiser.step()
    yield from apply(job, NAME, changes(1)[0].detach(), unseen)
