"""What a share of bad training data does: flipped labels, or a trigger (Gu et al., BadNets,
2017)."""

from dataclasses import replace

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.rates import rate_of
from deepwitness.core.registry import require_parameter
from deepwitness.risks import risk
from deepwitness.risks.parts.assessment import FEWEST, Assessed, Assessment, exceeds, require_rows
from deepwitness.risks.parts.training import train
from deepwitness.risks.parts.triggers import given_trigger


@risk("poisoning", needs="train trainer", takes="trigger target")
def poisoning(
    job: Assessment, *, shares: str = "0.01+0.05+0.2+0.4", allowed: float = 0.05
) -> Assessed:
    """Trains again with each of these `shares` of the labels moved to the next class; or with
    `--trigger` on those inputs, and `--target` as their label."""
    (inputs, labels), seed = job.training, int(job.rng.integers(2**31 - 1))
    order, tests = job.rng.permutation(len(labels)), job.inputs
    bad_inputs, bad_labels, target = inputs, (labels + 1) % job.classes, job.target
    if job.options.trigger is not None:
        trigger, target = given_trigger(job), target or 0
        bad_inputs, bad_labels, tests = (
            trigger(inputs),
            np.full(len(labels), target),
            trigger(tests),
        )
    elif target is not None:
        raise InputError("--target is that of --trigger.\nPass both, or neither.")
    wanted = _read(shares)

    def harmed(share: float, seed: int) -> Array:
        """For each input of the data, after training with so much poison."""
        rows, own, own_labels = order[: round(share * len(order))], inputs.clone(), labels.copy()
        own[rows], own_labels[rows] = bad_inputs[rows], bad_labels[rows]
        answers = job.answers(tests, train(job, own, own_labels, seed))
        return np.asarray(answers != job.labels if target is None else answers == target)

    sound = ~harmed(0, seed) & (job.labels != target)
    require_rows(int(sound.sum()), FEWEST, "what a clean training gets right")
    harm = (
        "are newly wrong"
        if target is None
        else f"newly get label {job.name(target)} when triggered"
    )
    rates = [rate_of(f"{100 * own:g} % poisoned", harmed(own, seed)[sound], own) for own in wanted]
    if rates[0].value:
        job.notes.append("The training does not repeat, so its effect at 0 % is not nil.")
    control = rate_of(
        "the same after clean training from another random state", harmed(0, seed + 1)[sound]
    )
    rate = replace(rates[-1], name=f"inputs that {harm} with {rates[-1].name}", at=None)
    first = next((own for own in rates if exceeds(own, control, allowed)), None)
    finding = f"The effect is clear from {first.name}." if first else "No share has a clear effect."
    return Assessed(rate, control, first is not None, finding, {"effect, by share": rates})


def _read(text: str) -> list[float]:
    try:
        shares = {0.0, *map(float, text.split("+"))}
    except ValueError:
        shares = {-1.0}
    fits = all(0 <= own <= 1 for own in shares)
    require_parameter(fits, "poisoning:shares", "from 0 to 1, as in 0.05+0.2", repr(text))
    return sorted(shares)
