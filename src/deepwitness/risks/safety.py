"""Safety, measured as how often the model violates a property (Sun et al., CARE, 2022).

The property is the user's function `--holds`, or comes from a VNN-LIB file. Such a file states
*unsafe sets*: boxes of inputs, each with the outputs that must not occur there.
"""

import math
from typing import Any

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.rates import rate_of
from deepwitness.options.values import parse_radius
from deepwitness.oracles import ORACLES
from deepwitness.preparation.balls import ball_around
from deepwitness.preparation.oracles import ConfiguredOracle, Seeds
from deepwitness.risks import risk
from deepwitness.risks.parts.assessment import MOST_EXHIBITS, Assessment, Exhibit, RiskOutcome
from deepwitness.verification.unsafe import Unsafe


@risk("safety", takes="holds property eps", several_inputs=True)
def safety(job: Assessment, *, samples: int = 10_000) -> RiskOutcome:
    """Measures how often a property is violated: on the data, or on `samples` uniform points
    within `--eps` of the data or in a VNN-LIB file's boxes."""
    data, model = job.setup.data, job.model
    if job.options.holds is None:
        raise InputError(
            "safety needs a property.\nPass --holds file.py:name, or --property FILE.vnnlib."
        )
    valid_range = data.range or (np.array(-np.inf), np.array(np.inf))
    seeds = Seeds(job.inputs, job.labels, valid_range, data.features, data.context_of())
    choice = ORACLES.choose("property")
    configured = ConfiguredOracle.build(choice, model, seeds, holds=job.options.holds)
    ball = None if job.options.eps is None else ball_around(data, parse_radius(job.options.eps))[0]
    all_rows = job.rng.integers(len(data), size=samples) if ball else np.arange(len(data))
    violated, by_chance, exhibits = [], [], list[Exhibit]()
    holds = configured.oracle.context.holds
    assert holds is not None
    for rows in np.array_split(all_rows, math.ceil(len(all_rows) / model.batch_size)):
        inputs = ball.box(rows).uniform(job.rng) if ball else job.inputs[rows]
        violated.append(configured.oracle.confirm(inputs, rows).failed)
        # The control checks the property on the outputs of unrelated inputs.
        unrelated = job.batch(job.rng.integers(len(data), size=len(rows)))
        arguments = [inputs.numpy(), model.original_outputs(unrelated)]
        if holds.arity == 4:  # The function also takes the seeds and their outputs.
            arguments += [job.inputs[rows].numpy(), model.original_outputs(job.batch(rows))]
        result = holds(*arguments).reshape(-1)
        # The function returns truth values, or margins that are negative for a violation.
        by_chance.append(~result if result.dtype.kind == "b" else result < 0)
        for i in np.flatnonzero(violated[-1])[: MOST_EXHIBITS - len(exhibits)]:
            original = job.inputs[rows[i]] if ball else None
            exhibits.append(Exhibit("A violation", inputs[i], original, int(rows[i]), fails=True))
    rate = rate_of(f"inputs that violate {holds.name}", np.concatenate(violated))
    control = rate_of("the same with other inputs' outputs", np.concatenate(by_chance))
    finding = "The property is violated."
    if not rate.value:
        finding = "No violation was seen. That is no proof: `test` searches, and `verify` proves."
    described = configured.describe() | {"unsafe": job.unsafe}
    return RiskOutcome(rate, control, rate.value > 0, finding, exhibits=exhibits, oracle=described)


def stated_function(name: str, described: list[dict[str, Any]]) -> Any:
    """Turn the unsafe sets of a property file into a function like those of `--holds`."""
    boxes = [Unsafe.from_description(description) for description in described]

    def holds(inputs: Array, outputs: Array) -> Array:
        flat = inputs.reshape(len(inputs), -1)
        return np.asarray(~np.any([box.is_met(flat, outputs) for box in boxes], axis=0))

    holds.__name__ = name
    return holds


def sample_boxes(boxes: list[Unsafe], count: int, rng: np.random.Generator) -> Array:
    """Return uniform samples from the boxes of inputs, each of which is equally likely."""
    sides = np.array([box.in_float32() for box in boxes])
    lower, upper = sides[rng.integers(len(boxes), size=count)].swapaxes(0, 1)
    return np.array(rng.uniform(lower, upper), dtype=np.float32).clip(lower, upper)
