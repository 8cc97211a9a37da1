"""Transfer from a substitute that is trained on the model's labels (Papernot et al., 2017).

The `trial` runs the model on a *change*, or perturbation, to each seed of a batch. Its `domain`
holds the changes that keep within the data's range. `evaluate` records failures, and `probe` does
not.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from deepwitness.attacks import attack
from deepwitness.attacks.parts.losses import OutcomeScores
from deepwitness.attacks.parts.trial import Trial
from deepwitness.attacks.parts.updates import ascend
from deepwitness.core.model import Access

TRAINING_STEPS = 150
BATCH = 64
STEP = 0.1
"""A step of the attack is this share of the radius, or more if the steps would not reach it."""
Substitute = Callable[[Tensor], Tensor]


@attack(
    "surrogate",
    norms=("linf", "l2"),
    needs=Access.LABELS,
    regression=False,
    etsi="4.4.1",
    width=32,
    joint=True,
)
def surrogate(
    trial: Trial, *, rounds: int = 5, steps: int = 40, reach: float = 0.1, reservoir: int = 4096
) -> None:
    """Trains a substitute on the seeds, and in each of `rounds` adds points a step of `reach` along
    its gradients, from a sample of at most `reservoir` points. Then it attacks the substitute, and
    tries each step on the model."""
    state = trial.state(change=trial.zeros(), velocity=trial.zeros())
    state.examples = trial.zeros()[:, None]
    state.labels = trial.tensor(trial.target.expected[trial.seeds])[:, None]
    substitute = _train(trial, state.examples, state.labels)
    # Training must leave some queries for the attack itself.
    trial.reserved_queries = min(steps, trial.target.most_queries // 2)
    for round_ in range(rounds):
        known = state.labels.shape[1]
        count = min(known, max(reservoir // len(trial), 1))
        # A round counts as a step, and every row must have the queries.
        learner = trial.fork()
        if not list(learner.steps(1, cost=count)) or len(learner) < len(trial):
            break
        examples, labels = state.examples, state.labels
        if count < known:  # This is the paper's reservoir sampling: each has the same chance.
            chosen = trial.uniform(len(trial), known).topk(count).indices
            examples, labels = (
                examples.take_along_dim(chosen[..., None], 1),
                labels.gather(1, chosen),
            )
        # The paper's periodical step: away from each label, and towards it.
        signs = _gradients(trial, substitute, examples, labels, None).sign()
        more = trial.domain[:, None].clamp(examples + reach * (-1) ** (round_ // 3) * signs)
        labels = trial.probe(more, lambda outcomes: outcomes.scores.argmax(1)).value.long()
        state.examples = torch.cat([state.examples, more], 1)
        state.labels = torch.cat([state.labels, labels], 1)
        substitute = _train(trial, state.examples, state.labels)
    trial.reserved_queries = 0
    for _ in trial.steps(steps):
        changes, labels = state.change[:, None], state.labels[:, :1]
        gradient = _gradients(trial, substitute, changes, labels, trial.target_labels)[:, 0]
        l1_norm = gradient.abs().sum(1, keepdim=True).clamp(min=1e-37)
        state.velocity = state.velocity + gradient / l1_norm
        state.change = ascend(trial, state.change, state.velocity, max(STEP, 1 / steps))
        trial.evaluate(state.change)


def _normalise(trial: Trial, changes: Tensor) -> Tensor:
    """Return the inputs for (N, examples, features) changes, as rows scaled to -1..1."""
    lower, width = trial.domain.lower[:, None], trial.domain.width[:, None]
    return ((2 * (changes - lower) - width) / width.clamp(min=1e-12)).flatten(0, 1)


def _gradients(
    trial: Trial, substitute: Substitute, changes: Tensor, labels: Tensor, targets: Tensor | None
) -> Tensor:
    changes = changes.clone().requires_grad_()
    with torch.enable_grad():
        outcomes = OutcomeScores(substitute(_normalise(trial, changes)), labels.ravel(), targets)
        return torch.autograd.grad(outcomes.log_odds().sum(), changes)[0]


def _train(trial: Trial, changes: Tensor, labels: Tensor) -> Substitute:
    """Return a small new network that is trained to give these labels to the changed seeds."""
    inputs, labels, layout = _normalise(trial, changes), labels.ravel(), trial.target.pictures
    targets = [] if trial.target_labels is None else [int(trial.target_labels.max())]
    classes = 1 + max(1, int(labels.max()), *targets)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(trial.rng.integers(2**31)))
        body: list[nn.Module] = []
        if layout:
            pooled = tuple(min(math.ceil(side / 4), 8) for side in (layout.height, layout.width))
            body += [nn.Conv2d(layout.channels, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1)]
            body += [nn.ReLU(), nn.AdaptiveAvgPool2d(pooled)]
        network = nn.Sequential(
            *body, nn.Flatten(), nn.LazyLinear(64), nn.ReLU(), nn.Linear(64, classes)
        )

        def substitute(inputs: Tensor) -> Tensor:
            scores: Tensor = network(layout.to_maps(inputs) if layout else inputs)
            return scores

        substitute(torch.zeros(1, inputs.shape[1]))  # This gives the lazy layer its weights.
    network.to(trial.device)
    optimiser = torch.optim.Adam(network.parameters(), lr=3e-3, fused=True)
    with torch.enable_grad():
        for _ in range(TRAINING_STEPS):
            if trial.target.budget.expired:
                break
            rows = trial.rng.integers(len(inputs), size=BATCH)
            optimiser.zero_grad()
            functional.cross_entropy(substitute(inputs[rows]), labels[rows]).backward()  # type: ignore[no-untyped-call]
            optimiser.step()
    network.requires_grad_(False)
    return substitute
