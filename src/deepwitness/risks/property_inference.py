"""Inferring a property of the training data from a model's outputs (Ateniese et al., 2015).

*Shadow models* are trained on data in which a group has a low or a high share. A classifier learns
from the outputs of half of them to tell the two shares apart, and is judged on the other half.
"""

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError, unknown_name
from deepwitness.core.lazy_inputs import rows_on_demand
from deepwitness.core.rates import chance, rate_of
from deepwitness.core.registry import require_parameter
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.risks import risk
from deepwitness.risks.parts.assessment import Assessment, RiskOutcome, exceeds, require_rows
from deepwitness.risks.parts.groups import Groups
from deepwitness.risks.parts.training import most_training_rows, run_trainer

PROBES = 500
"""The number of inputs on which the models' outputs are compared."""
LARGEST_TRAINING_SET = 2000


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
) -> RiskOutcome:
    """Measures whether a model's outputs reveal if a `group` of `--sensitive`, or the class
    `--target`, had the share `low` or `high` in its training data."""
    require_parameter(low <= high, "property:low", "at most property:high", low)
    require_parameter(shadows >= 8, "property:shadows", "at least 8", shadows)
    name, in_group = _select_group(job, group)
    pool, probes = job.split(PROBES)
    inside, outside = pool[in_group[pool]], pool[~in_group[pool]]
    # This is the largest training set for which the data has enough rows at both shares.
    most = int(min(len(inside) / max(high, 1e-9), len(outside) / max(1 - low, 1e-9)))
    # By default a shadow takes at most half of the rows, so that the shadows differ.
    require_rows(most // 2, f"with {name} at these shares, a shadow's training set")
    size = size or min(most // 2, LARGEST_TRAINING_SET, most_training_rows(job))
    require_parameter(size <= most, "property:size", f"at most {most} for this data", size)

    probe_inputs = rows_on_demand(job.inputs, probes)

    def outputs(model: LoadedModel) -> Array:
        return job.scores(probe_inputs, model).softmax(1).flatten().double().numpy()

    def train_shadow(share: float) -> LoadedModel:
        members = job.rng.choice(inside, round(share * size), replace=False)
        others = job.rng.choice(outside, size - len(members), replace=False)
        rows = job.rng.permutation(np.concatenate([members, others]))
        return run_trainer(job, job.inputs[rows], job.labels[rows], job.draw_seed())

    is_high = np.arange(shadows) % 2 == 1
    half = shadows // 4 * 2  # It is even, so that the classifier learns from both shares equally.
    shadow_outputs = [outputs(train_shadow(share)) for share in np.where(is_high, high, low)]
    features = np.array([*shadow_outputs, outputs(job.model)])
    guesses = _ridge_scores(features[:half], is_high[:half], features[half:]) > 0
    correct = guesses[:-1] == is_high[half:]  # The last guess is about the tested model.
    rate = rate_of("unseen shadow models whose share is guessed right", correct)
    control = chance("chance", 0.5)
    if not exceeds(rate, control, allowed):
        return RiskOutcome(rate, control, False, f"The share of {name} does not clearly show.")
    inferred = high if guesses[-1] else low
    finding = (
        f"The share of {name} shows in models trained on {size:,} inputs. If this one was trained "
        f"like them, its share was nearer {100 * inferred:g} % than "
        f"{100 * (low + high - inferred):g} %."
    )
    return RiskOutcome(rate, control, True, finding, figures={"inferred": inferred})


def _select_group(job: Assessment, group: str) -> tuple[str, Array]:
    """Return the name of the group that the options choose, and which rows belong to it."""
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
    index = values.index(group.casefold()) if group else 0
    return groups.names[index], groups.of_rows == index


def _ridge_scores(features: Array, labels: Array, queries: Array) -> Array:
    """Fit a ridge classifier, and return its scores for the queries, which are positive for true.

    There are far more features than models, so it is solved in the dual.
    """
    mean, deviation = features.mean(0), features.std(0) + 1e-3
    features, queries = (features - mean) / deviation, (queries - mean) / deviation
    kernel = features @ features.T
    penalty = 0.1 * kernel.diagonal().mean() + 1e-9
    weights = np.linalg.solve(kernel + penalty * np.eye(len(features)), 2.0 * labels - 1)
    return np.asarray(queries @ features.T @ weights)
