"""Inferring a property of the training set by shadow models (Ateniese et al., 2015)."""

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError, unknown_name
from deepwitness.core.rates import chance, rate_of
from deepwitness.core.registry import require_parameter
from deepwitness.models.loaded import LoadedModel
from deepwitness.risks import risk
from deepwitness.risks.parts.assessment import FEWEST, Assessed, Assessment, exceeds, require_rows
from deepwitness.risks.parts.groups import Groups
from deepwitness.risks.parts.training import train

PROBES, LARGEST = 500, 2000


@risk("property", needs="trainer", takes="sensitive target")
def property_inference(
    job: Assessment,
    *,
    low: float = 0.2,
    high: float = 0.6,
    group: str = "",
    shadows: int = 80,
    size: int | None = None,
    allowed: float = 0.0,
) -> Assessed:
    """Whether outputs tell if the share of a `group` of `--sensitive`, or of the class `--target`,
    was `low` or `high` in a training set of this `size`."""
    require_parameter(low <= high, "property:low", "at most property:high", low)
    require_parameter(shadows >= 8, "property:shadows", "at least 8", shadows)
    name, inside = _having(job, group)
    pool, probes = job.split(PROBES)
    sides = pool[inside[pool]], pool[~inside[pool]]
    # With half of a side at most, the shadows do not all share their rows.
    most = int(min(len(sides[0]) / max(high, 1e-9), len(sides[1]) / max(1 - low, 1e-9)))
    require_rows(most // 2, FEWEST, f"with {name} at these shares, a shadow's training set")
    size = size or min(most // 2, LARGEST)
    require_parameter(size <= most, "property:size", f"at most {most} for this data", size)

    def outputs(model: LoadedModel) -> Array:
        return job.scores(job.inputs[probes], model).softmax(1).flatten().double().numpy()

    def shadow(share: float) -> Array:
        counts = round(share * size), size - round(share * size)
        parts = [
            job.rng.choice(own, n, replace=False) for own, n in zip(sides, counts, strict=True)
        ]
        rows = job.rng.permutation(np.concatenate(parts))
        return outputs(train(job, job.inputs[rows], job.labels[rows], int(job.rng.integers(2**31))))

    is_high, half = np.arange(shadows) % 2 == 1, shadows // 4 * 2
    seen = np.array([*(shadow(high if own else low) for own in is_high), outputs(job.model)])
    guesses = _ridge(seen[:half], is_high[:half], seen[half:]) > 0
    rate = rate_of(
        "unseen shadow models whose share is guessed right", guesses[:-1] == is_high[half:]
    )
    control, inferred = chance("chance", 0.5), high if guesses[-1] else low
    if not (flagged := exceeds(rate, control, allowed)):
        return Assessed(rate, control, False, f"The share of {name} does not clearly show.")
    finding = (
        f"The share of {name} shows in models trained on {size:,} inputs. If this one was trained "
        f"like them, its share was nearer {100 * inferred:g} % than "
        f"{100 * (low + high - inferred):g} %."
    )
    return Assessed(rate, control, flagged, finding, more={"inferred": inferred})


def _having(job: Assessment, group: str) -> tuple[str, Array]:
    if (job.options.sensitive is None) == (job.options.target is None):
        raise InputError(
            "property needs a group.\nPass either --sensitive COLUMN or --target CLASS."
        )
    if (target := job.target) is not None:
        return f"class {job.name(target)}", job.labels == target
    groups = Groups.of(job)
    values = [name.rpartition("=")[2].casefold() for name in groups.names]
    if group and group.casefold() not in values:
        raise unknown_name("group", group, values)
    place = values.index(group.casefold()) if group else 0
    return groups.names[place], groups.of_rows == place


def _ridge(known: Array, truths: Array, asked: Array) -> Array:
    """The meta-classifier. There are far more features than models, so it is solved in the dual."""
    mean, spread = known.mean(0), known.std(0) + 1e-3
    known, asked = (known - mean) / spread, (asked - mean) / spread
    kernel = known @ known.T
    weights = np.linalg.solve(
        kernel + (0.1 * kernel.diagonal().mean() + 1e-9) * np.eye(len(known)), 2.0 * truths - 1
    )
    return np.asarray(asked @ known.T @ weights)
