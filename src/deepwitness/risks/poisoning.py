"""The harm done by training data with flipped labels or a trigger (Gu et al., BadNets, 2017).

The user's training function is run once for each share of poisoned rows, always from the same
random state. The control is a clean training from another random state.
"""

from dataclasses import replace

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.lazy_inputs import on_demand
from deepwitness.core.rates import rate_of
from deepwitness.core.registry import require_parameter
from deepwitness.risks import risk
from deepwitness.risks.parts.assessment import Assessment, RiskOutcome, exceeds, require_rows
from deepwitness.risks.parts.training import most_training_rows, run_trainer
from deepwitness.risks.parts.triggers import given_trigger


@risk("poisoning", needs="train trainer", takes="trigger target")
def poisoning(
    job: Assessment, *, shares: str = "0.01+0.05+0.2+0.4", allowed: float = 0.05
) -> RiskOutcome:
    """Measures the harm of retraining with these `shares` of the labels moved to the next class.
    With `--trigger`, those inputs get the trigger, and `--target` as their label."""
    inputs, labels = job.training
    seed = int(job.rng.integers(2**31 - 1))
    order = job.rng.permutation(len(labels))[: most_training_rows(job)]
    trained_on, poisoned_shares = np.sort(order), _parse_shares(shares)
    target, test_inputs, triggered = job.target, job.inputs, None
    if job.options.trigger is not None:
        trigger, target = given_trigger(job), target or 0
        triggered = trigger(inputs[order[: max(round(poisoned_shares[-1] * len(order)), 1)]])
        poisoned_labels = np.full(len(labels), target)
        test_inputs = on_demand(lambda rows: trigger(job.inputs[rows]), tuple(job.inputs.shape))
        harm = f"newly get label {job.name(target)} when triggered"
    elif target is None:
        poisoned_labels, harm = (labels + 1) % job.classes, "are newly wrong"
    else:
        raise InputError("--target is that of --trigger.\nPass both, or neither.")

    def harmed(share: float, seed: int) -> Array:
        """Train with this share of poison, and return which inputs of the data it harms."""
        rows = order[: round(share * len(order))]
        places = np.searchsorted(trained_on, rows)
        mixed_inputs, mixed_labels = inputs[trained_on], labels[trained_on]
        mixed_labels[places] = poisoned_labels[rows]
        if triggered is not None:
            mixed_inputs[places] = triggered[: len(rows)]
        answers = job.answers(test_inputs, run_trainer(job, mixed_inputs, mixed_labels, seed))
        return np.asarray(answers != job.labels if target is None else answers == target)

    # An input counts only if clean training leaves it unharmed, and it is not of the target class.
    counted = ~harmed(0, seed) & (job.labels != target)
    require_rows(int(counted.sum()), "what a clean training gets right")
    rates = [
        rate_of(f"{100 * share:g} % poisoned", harmed(share, seed)[counted], share)
        for share in poisoned_shares
    ]
    if rates[0].value:
        job.notes.append("The training does not repeat, so its effect at 0 % is not nil.")
    by_chance = harmed(0, seed + 1)[counted]
    control = rate_of("the same after clean training from another random state", by_chance)
    rate = replace(rates[-1], name=f"inputs that {harm} with {rates[-1].name}", at=None)
    first = next((effect for effect in rates if exceeds(effect, control, allowed)), None)
    finding = f"The effect is clear from {first.name}." if first else "No share has a clear effect."
    if len(order) < len(labels):
        finding += (
            f" That holds for training on a sample of {len(order):,} of the {len(labels):,} "
            "inputs of --train, since no more are held in memory."
        )
    return RiskOutcome(rate, control, first is not None, finding, {"effect, by share": rates})


def _parse_shares(text: str) -> list[float]:
    """Read shares such as `0.05+0.2`, and return them in order, after 0."""
    try:
        shares = {0.0, *map(float, text.split("+"))}
    except ValueError:
        shares = set()
    are_valid = bool(shares) and all(0 <= share <= 1 for share in shares)
    require_parameter(are_valid, "poisoning:shares", "from 0 to 1, as in 0.05+0.2", repr(text))
    return sorted(shares)
