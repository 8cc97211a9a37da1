"""Universal perturbations from a generative network (Hayes and Danezis, 2018).

The `job` holds the model and the seeds. A *trial* runs the model on a *change*, or perturbation, to
each seed of a batch.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from deepwitness.attacks import attack
from deepwitness.attacks.parts.job import AttackJob, Counterexamples
from deepwitness.attacks.parts.losses import USUAL_LEAD
from deepwitness.attacks.parts.universal import TRAINING_SHARE, apply_to_all, training_job
from deepwitness.attacks.parts.updates import unit

NAME = "generative-universal"
LATENT, HIDDEN = 100, 64
"""The generator has this many inputs and hidden units."""
BATCH = 32
CONFIDENCE = USUAL_LEAD / 5
"""An input adds no more to the loss once a wrong class leads by this."""


@attack(NAME, norms=("linf", "l2"), whole=True, joint=True, etsi="4.4.2.2.3")
def generative_universal(
    job: AttackJob, *, steps: int = 300, rate: float = 0.003
) -> Iterator[Counterexamples]:
    """Trains a network that turns noise into a change for all inputs, and takes one of those."""
    training, unseen = training_job(job)
    first = training.trial(np.arange(1))  # Only its radius, norm and random numbers are used.
    rng, batch = job.target.rng, job.target.budget.fitting(BATCH)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(2**31)))
        layers = nn.Linear(LATENT, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, first.box.lower.shape[1])
    network = nn.Sequential(*layers).to(first.device)
    optimiser = torch.optim.Adam(network.parameters(), lr=rate, fused=True)

    def generate(count: int) -> Tensor:
        raw: Tensor = network(first.normal(count, LATENT))
        return first.radius * (raw.tanh() if first.space.norm == "linf" else unit(raw))

    with job.target.budget.share(TRAINING_SHARE):
        for _ in range(steps):
            if job.target.out_of_time():
                break
            trial = training.trial(rng.integers(len(training.open), size=batch))
            with torch.enable_grad():
                changes = trial.domain.clamp(generate(batch))
            result = trial.probe(changes.detach(), gradient=True)
            optimiser.zero_grad()
            counts = (result.value < CONFIDENCE) | trial.seeks_damage
            with torch.enable_grad():
                torch.autograd.backward(-(changes * result.gradient * counts[:, None]).sum())
            optimiser.step()
    yield from apply_to_all(job, NAME, generate(1)[0].detach(), unseen)
