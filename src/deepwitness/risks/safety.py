"""How often a property is violated (Sun et al., CARE, 2022)."""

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
from deepwitness.risks.parts.assessment import MOST_EXHIBITS, Assessed, Assessment, Exhibit
from deepwitness.verification.unsafe import Unsafe


@risk("safety", takes="holds property eps")
def safety(job: Assessment, *, samples: int = 10_000) -> Assessed:
    """The share of the data that violates a property; or of uniform `samples`, within `--eps` of
    the data or in a VNN-LIB file's box."""
    data, model = job.setup.data, job.model
    if job.options.holds is None:
        raise InputError(
            "safety needs a property.\nPass --holds file.py:name, or --property FILE.vnnlib."
        )
    valid_range = data.range or (np.array(-np.inf), np.array(np.inf))
    known = Seeds(job.inputs, job.labels, valid_range, data.features)
    choice = ORACLES.choose("property")
    configured = ConfiguredOracle.build(choice, model, known, holds=job.options.holds)
    ball = None if job.options.eps is None else ball_around(data, parse_radius(job.options.eps))[0]
    seeds = job.rng.integers(len(data), size=samples) if ball else np.arange(len(data))
    broken, by_chance, exhibits = [], [], list[Exhibit]()
    holds = configured.oracle.context.holds
    assert holds is not None
    for own in np.array_split(seeds, -(-len(seeds) // model.batch_size)):
        inputs = ball.box(own).uniform(job.rng) if ball else job.inputs[own]
        broken.append(configured.oracle.confirm(inputs, own).failed)
        strangers = job.inputs[job.rng.integers(len(data), size=len(own))]
        parts = inputs.numpy(), model.original_outputs(strangers)
        if holds.arity == 4:
            parts += job.inputs[own].numpy(), model.original_outputs(job.inputs[own])  # type: ignore[assignment]
        said = holds(*parts).reshape(-1)
        by_chance.append(~said if said.dtype.kind == "b" else said < 0)
        for row in np.flatnonzero(broken[-1])[: MOST_EXHIBITS - len(exhibits)]:
            original = job.inputs[own[row]] if ball else None
            exhibits.append(Exhibit("A violation", inputs[row], original, int(own[row]), True))
    rate = rate_of(f"inputs that violate {holds.name}", np.concatenate(broken))
    control = rate_of("the same with other inputs' outputs", np.concatenate(by_chance))
    finding = "The property is violated."
    if not rate.value:
        finding = "No violation was seen. That is no proof: `test` searches, and `verify` proves."
    described = configured.describe() | {"unsafe": job.unsafe}
    return Assessed(rate, control, rate.value > 0, finding, exhibits=exhibits, oracle=described)


def stated_function(name: str, described: list[dict[str, Any]]) -> Any:
    """What a property file says, as a function for --holds."""
    boxes = [Unsafe.from_description(own) for own in described]

    def holds(inputs: Array, outputs: Array) -> Array:
        flat = inputs.reshape(len(inputs), -1)
        return np.asarray(~np.any([box.is_met(flat, outputs) for box in boxes], axis=0))

    holds.__name__ = name
    return holds


def sample_boxes(boxes: list[Unsafe], count: int, rng: np.random.Generator) -> Array:
    """Each box is as likely as any other."""
    lower, upper = np.array([box.in_float32() for box in boxes])[
        rng.integers(len(boxes), size=count)
    ].swapaxes(0, 1)
    return np.array(rng.uniform(lower, upper), dtype=np.float32).clip(lower, upper)
