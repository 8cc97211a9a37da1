"""Transfer from a substitute that is trained on the model's labels (Papernot et al., 2017)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from deepwitness.attacks import attack
from deepwitness.attacks.parts.contest import Contest
from deepwitness.attacks.parts.moves import ascend
from deepwitness.attacks.parts.trial import Trial
from deepwitness.core.model import Access

MOST_EXAMPLES = 8192
TRAINING_STEPS = 150
BATCH = 64
STEP = 0.1


@attack(
    "surrogate",
    norms=("linf", "l2"),
    needs=Access.LABELS,
    regression=False,
    etsi="4.4.1",
    width=32,
    joint=True,
)
def surrogate(trial: Trial, *, rounds: int = 5, steps: int = 40, reach: float = 0.1) -> None:
    """Trains a substitute on the seeds, and in so many `rounds` on points that lie a `reach` along
    its own gradients. Then it attacks that with momentum, and tries each step on the model."""
    own = trial.state(change=trial.zeros(), velocity=trial.zeros(), asked=trial.zeros()[:, None])
    own.labels = torch.from_numpy(trial.target.expected[trial.seeds])[:, None]
    substitute = _trained(trial, own.asked, own.labels)
    # It keeps some queries for the attack itself.
    trial.spare = min(steps, trial.target.most_queries // 2)
    for round_ in range(rounds):
        learner, count = trial.fork(), own.asked.shape[1]
        if 2 * own.labels.numel() > MOST_EXAMPLES or not any(True for _ in learner.steps(1, count)):
            break
        if len(learner) < len(trial):
            break
        # The paper's periodical step: away from each label, and towards it.
        signs = _slopes(trial, substitute, own.asked, own.labels, None).sign()
        more = trial.domain[:, None].clamp(own.asked + reach * (-1) ** (round_ // 3) * signs)
        labels = trial.probe(more, lambda contest: contest.scores.argmax(1)).value.long()
        own.asked, own.labels = torch.cat([own.asked, more], 1), torch.cat([own.labels, labels], 1)
        substitute = _trained(trial, own.asked, own.labels)
    trial.spare = 0
    for _ in trial.steps(steps):
        slope = _slopes(trial, substitute, own.change[:, None], own.labels[:, :1], trial.aims)[:, 0]
        own.velocity = own.velocity + slope / slope.abs().sum(1, keepdim=True).clamp(min=1e-37)
        own.change = ascend(trial, own.change, own.velocity, STEP)
        trial.evaluate(own.change)


def _positions(trial: Trial, changes: Tensor) -> Tensor:
    """Flat, from -1 to 1. A frozen feature is 0."""
    lower, width = trial.domain.lower[:, None], trial.domain.width[:, None]
    return ((2 * (changes - lower) - width) / width.clamp(min=1e-12)).flatten(0, 1)


def _slopes(
    trial: Trial,
    substitute: Callable[[Tensor], Tensor],
    changes: Tensor,
    labels: Tensor,
    aims: Tensor | None,
) -> Tensor:
    with torch.enable_grad():
        scores = substitute(_positions(trial, changes := changes.clone().requires_grad_()))
        return torch.autograd.grad(Contest(scores, labels.ravel(), aims).odds().sum(), changes)[0]


def _trained(trial: Trial, changes: Tensor, labels: Tensor) -> Callable[[Tensor], Tensor]:
    inputs, labels, layout = _positions(trial, changes), labels.ravel(), trial.target.pictures
    aims = [] if trial.aims is None else [int(trial.aims.max())]
    classes = 1 + max(1, int(labels.max()), *aims)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(trial.rng.integers(2**31))
        body: list[nn.Module] = []
        if layout:
            sides = (layout.height, layout.width)
            body += [nn.Conv2d(layout.channels, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1)]
            body += [
                nn.ReLU(),
                nn.AdaptiveAvgPool2d(tuple(min(-(-side // 4), 8) for side in sides)),
            ]
        network = nn.Sequential(
            *body, nn.Flatten(), nn.LazyLinear(64), nn.ReLU(), nn.Linear(64, classes)
        )

        def substitute(flat: Tensor) -> Tensor:
            scores: Tensor = network(layout.to_maps(flat) if layout else flat)
            return scores

        substitute(inputs[:1])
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
