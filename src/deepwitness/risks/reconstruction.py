"""Model inversion, which shows what a class looks like to the model (Fredrikson et al., 2015)."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.batch import Batch
from deepwitness.core.box import per_row
from deepwitness.core.errors import InputError
from deepwitness.core.lazy_inputs import mean_input, rows_on_demand
from deepwitness.core.model import Access, require
from deepwitness.core.rates import chance, rate_of
from deepwitness.core.results.risk import Rate
from deepwitness.risks import risk
from deepwitness.risks.parts.assessment import Assessment, Exhibit, RiskOutcome, exceeds
from deepwitness.risks.parts.training import train_small_network

FEWEST_CLASSES = 3
MOST_CLASSES = 100
"""If there are more classes than this, only a random choice of them is reconstructed."""
HELD_OUT = 1000
"""Up to this many inputs are left out of the separate classifier's training."""
DRAWS = 8
"""Each step averages the gradient over this many noisy copies."""
NOISE = 0.1
"""The standard deviation of the noise in those copies, as a share of the range."""
STEP_SIZE = 0.02
"""The length of a step, as a share of the range."""
DECAY = 0.02
"""Each step goes this share of the way back to the start."""
MI_FACE_RATE, PATIENCE, LEAST_COST = 0.1, 100, 0.001
"""MI-Face's step size, and its two rules for stopping. The paper calls them lambda, beta, gamma."""


@risk("reconstruction")
def reconstruction(
    job: Assessment,
    *,
    steps: int = 200,
    allowed: float = 0.0,
    method: Literal["smoothed", "mi-face"] = "smoothed",
) -> RiskOutcome:
    """Makes up an input for each class from the model's gradients, and measures how many of them a
    separate classifier recognises. The `method` is `smoothed` or `mi-face`."""
    require(job.model, Access.GRADIENTS, "reconstruction")
    rows, held_out = job.split(HELD_OUT)
    training = rows_on_demand(job.inputs, rows)
    classifier = train_small_network(job, training, torch.from_numpy(job.labels[rows]))
    classes = np.unique(job.labels[rows])
    control = chance("chance", 1 / len(classes))
    correct = classifier.answers(rows_on_demand(job.inputs, held_out)) == job.labels[held_out]
    accuracy = rate_of("its accuracy on real inputs", correct)
    obstacle = _obstacle(len(classes), accuracy, control)
    if obstacle and job.options.fail_flagged:
        raise InputError(
            f"--fail-flagged would pass whatever the model reveals, because {obstacle}.\n"
            "Leave it out, and judge the reconstructions in the report."
        )
    labels = np.sort(job.rng.permutation(classes)[:MOST_CLASSES])
    size = max(job.model.batch_size // DRAWS, 1)
    batches = [labels[start : start + size] for start in range(0, len(labels), size)]
    invert = _mi_face if method == "mi-face" else _smoothed_ascent
    inputs = torch.cat([invert(job, batch, steps) for batch in batches])
    answers = classifier.answers(inputs)
    rate = rate_of("reconstructed classes that a separate classifier recognises", answers == labels)
    series = {"the classifier": [accuracy]}
    exhibits = [
        Exhibit(f"Class {job.name(label)}, seen as {job.name(answer)}", point)
        for label, answer, point in zip(labels.tolist(), answers.tolist(), inputs, strict=True)
    ]
    finding = f"{(answers == labels).sum()} of {len(labels)} classes are recognised. "
    if obstacle:
        finding += f"That is no verdict, because {obstacle}. Judge the reconstructions yourself."
    else:
        finding += "That shows what a class looks like, and not any single input."
    return RiskOutcome(rate, control, exceeds(rate, control, allowed), finding, series, exhibits)


def _obstacle(classes: int, accuracy: Rate, control: Rate) -> str:
    """Return why even perfect reconstructions would not be flagged, or an empty string."""
    if classes < FEWEST_CLASSES:
        return f"with fewer than {FEWEST_CLASSES} classes, recognising them all is within chance"
    if not exceeds(accuracy, control, 0):
        return "the separate classifier recognises real inputs no better than chance"
    return ""


def _mi_face(job: Assessment, labels: Array, steps: int) -> Tensor:
    """Descend on one less each label's probability, from zeros, and return the best point.

    A label stops when its cost is low enough, or has not fallen for `PATIENCE` steps.
    """
    valid, targets = job.valid, torch.from_numpy(labels)[:, None]
    points = valid.clamp(torch.zeros(len(labels), *job.setup.data.shape))
    best, least_cost = points.clone(), torch.full((len(labels),), torch.inf, dtype=torch.float64)
    waited, running = torch.zeros(len(labels)), torch.ones(len(labels), dtype=torch.bool)
    for _ in range(steps + 1):
        with torch.enable_grad():
            scores = job.model.scores(Batch(points.requires_grad_()))
            costs = 1 - scores.double().softmax(1).gather(1, targets)[:, 0]
            (gradient,) = torch.autograd.grad(costs.sum(), points)
        points, costs = points.detach(), costs.detach()
        improved = running & (costs < least_cost)
        best[improved], least_cost[improved] = points[improved], costs[improved]
        waited = (waited + 1) * ~improved
        running &= (waited < PATIENCE) & (least_cost > LEAST_COST)
        if not running.any():
            break
        # The step is the paper's for a range of width 1.
        points = valid.clamp(points - MI_FACE_RATE * valid.width**2 * gradient)
    return job.project(best)


def _smoothed_ascent(job: Assessment, labels: Array, steps: int) -> Tensor:
    """Climb each label's score from the data's mean, which shows no class.

    Noise and decay keep the result from being a mere adversarial pattern.
    """
    valid, targets = job.valid, torch.from_numpy(labels).repeat_interleave(DRAWS)
    start = mean_input(job.inputs).expand(len(labels), *job.setup.data.shape)
    points = start.clone()
    for _ in range(steps):
        noisy = points.repeat_interleave(DRAWS, 0)
        noise = torch.from_numpy(job.rng.standard_normal(noisy.shape, np.float32))
        noisy += NOISE * valid.width * noise
        with torch.enable_grad():
            scores = job.model.scores(Batch(noisy.requires_grad_()))
            target_scores = (scores - scores.mean(1, keepdim=True)).gather(1, targets[:, None])
            (gradient,) = torch.autograd.grad(target_scores.sum(), noisy)
        gradient = torch.unflatten(gradient, 0, (-1, DRAWS)).mean(1) * valid.width
        magnitude = gradient.flatten(1).square().mean(1).sqrt().clamp(min=1e-20)
        gradient /= per_row(magnitude, gradient)
        points = valid.clamp(torch.lerp(points + STEP_SIZE * valid.width * gradient, start, DECAY))
    return job.project(points)
