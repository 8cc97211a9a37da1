"""The checks that every method should pass, for use in its author's own tests.

Each takes the method as an option would, such as `mine.py:Off:below=0.1`, tries it on a small
convolutional network, and raises `AssertionError` with the rule that it breaks. Further keyword
arguments go to the command that runs the method.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import deepwitness
from deepwitness.attacks import ATTACKS, traits_of
from deepwitness.core.arrays import Array
from deepwitness.core.batch import Batch
from deepwitness.core.region import Ball
from deepwitness.extend.task_rules import task_rules
from deepwitness.models.loader import load_model
from deepwitness.options.measurement import InspectOptions
from deepwitness.oracles import ORACLES
from deepwitness.preparation.criteria import CriteriaSet
from deepwitness.preparation.inputs import prepare
from deepwitness.preparation.oracles import ConfiguredOracle, Seeds
from deepwitness.suite.reader import Suite

SHAPE = 1, 8, 8
RADII = {"linf": 0.3, "l2": 2.0, "l1": 10, "l0": 16}
"""For each norm, a radius within which the example network is easy to break."""
QUERIES = 20
"""The limit on model runs that an attack is checked against."""
ROUNDING = 1e-5
"""How far outside its goal, the interval that a requirement asks of a neuron, a value may be."""


def check_criterion(criterion: str, **options: Any) -> None:
    """Check that coverage is not empty, ignores the tests' order, adds up, and replays.

    The network's neurons lie within about 1 of zero, so choose any threshold to suit that.
    """
    network, inputs = _example()
    options = {"criterion": criterion, "train": inputs[::2] * 0.9, "eps": 0.1, **options}
    with _folders() as folders:

        def cover(tests: Tensor) -> deepwitness.CoverResult:
            return deepwitness.cover(network, tests, out=next(folders), **options)

        whole = cover(inputs)
        _require(_covered(whole) > 0, "some requirement is covered by random inputs")
        _require(_covered(cover(inputs.flip(0))) == _covered(whole), "order does not matter")
        _require_sound_goals(whole.suite, network, inputs)
        halves = [cover(half).suite for half in torch.chunk(inputs, 2)]
        merged = deepwitness.combine(halves, model=network, out=next(folders))
        _require(_covered(merged) == _covered(whole), "two halves cover what the whole does")
        searched = deepwitness.test(network, inputs[:2], max_steps=4, out=next(folders), **options)
        contradicted = any("contradict" in note for note in searched.notes)
        _require(not contradicted, "no test covers a requirement whose goal is unreachable")
        _require_replay(searched.suite, network)


def check_attack(attack: str, **options: Any) -> None:
    """Check that an attack breaks some input, keeps its query limit, repeats, and replays."""
    network, inputs = _example()
    norm = traits_of(ATTACKS.choose(attack)).norms[0]
    options = {"attack": attack, "norm": norm, "eps": RADII[norm], **options}
    with _folders() as folders:
        first, second = (
            deepwitness.attack(network, inputs[:8], out=next(folders), **options) for _ in range(2)
        )
        _require(first.breaks, "some input is broken within a wide radius")
        _require_repeat(first.suite, second.suite)
        _require_replay(first.suite, network)
        limited = deepwitness.attack(
            network, inputs[:1], queries=QUERIES, out=next(folders), **options
        )
        _require(limited.queries <= QUERIES, "the limit on queries is kept")


def check_generator(generator: str, **options: Any) -> None:
    """Check that a generator makes tests that the judge keeps, repeats, and replays."""
    network, inputs = _example()
    options = {"generator": generator, "eps": RADII["linf"], "max_steps": 4, **options}
    with _folders() as folders:
        first, second = (
            deepwitness.test(network, inputs[:2], out=next(folders), **options) for _ in range(2)
        )
        _require(first.tests > first.inputs, "some proposal is in the region and adds something")
        _require_repeat(first.suite, second.suite)
        _require_replay(first.suite, network)


def check_oracle(oracle: str) -> None:
    """Check that an oracle's margin agrees with its verdicts, and that its suites replay."""
    network, inputs = _example()
    model, seeds = load_model(network, SHAPE), np.arange(len(inputs))
    ball = Ball(inputs, RADII["linf"], np.array(0.0), np.array(1.0))
    known = Seeds.of(ball, model.original_answers(inputs), context={})
    built = ConfiguredOracle.build(ORACLES.choose(oracle), model, known).oracle
    points = ball.sample(seeds, np.random.default_rng(0))
    margins = built.margin(model.run(built.batch(points, seeds)), seeds).numpy()
    is_clear = np.abs(margins) > built.tie_margins(seeds)
    agrees = (margins > 0) == built.confirm(points, seeds).failed
    _require(agrees[is_clear].all(), "the margin is positive exactly where `confirm` says failed")
    with _folders() as folders:
        result = deepwitness.test(
            network, inputs[:4], RADII["linf"], oracle=oracle, max_steps=3, out=next(folders)
        )
        _require_replay(result.suite, network)


def check_task(task: str, model: Any = None, data: Any = None, **options: Any) -> None:
    """Check that a task's outcome scores agree with its verdicts, that each ability which it adds
    keeps its rules, and that its suites replay.

    The example network gives three scores. A task that reads other outputs needs a small `model`
    of its own, and `data` of a few inputs for it.
    """
    network, inputs = _example()
    model, data = network if model is None else model, inputs if data is None else data
    eps = options.pop("eps", RADII["linf"])
    setup = prepare(InspectOptions(model=model, data=data, task=task, **options))
    scores = torch.from_numpy(setup.model.original_scores(setup.data.model_batch()))
    for holds, rule in task_rules(setup.model.task, scores):
        _require(holds, rule)
    with _folders() as folders:
        result = deepwitness.attack(
            model, data, eps, task=task, attack="pgd:steps=5", out=next(folders), **options
        )
        _require_replay(result.suite, model)


def _example() -> tuple[nn.Module, Tensor]:
    """Return a seeded network with three classes that all occur, and 32 inputs for it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        inputs, head = torch.rand(32, *SHAPE), nn.Linear(12, 3)
        hidden = nn.Conv2d(1, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(108, 12), nn.ReLU()
    network = nn.Sequential(*hidden, head).requires_grad_(False).eval()
    # Large, centred scores make every class occur.
    head.weight.mul_(20)
    head.bias.sub_(network(inputs).mean(0))
    return network, inputs


@contextmanager
def _folders() -> Iterator[Iterator[Path]]:
    with TemporaryDirectory() as scratch:
        yield (Path(scratch, str(number)) for number in count())


def _covered(result: deepwitness.CoverResult | deepwitness.CombineResult) -> int:
    return sum(coverage.covered for coverage in result.criteria.values())


def _stored_inputs(folder: Path) -> Array:
    with Suite(folder) as suite:
        return suite.inputs(suite.cases)


def _require_sound_goals(folder: Path, network: nn.Module, inputs: Tensor) -> None:
    """Require that an input meets a requirement only within its goal, as proofs assume."""
    with Suite(folder) as suite:
        criteria = CriteriaSet.of_suite(suite, load_model(network, SHAPE))
    trace = criteria.model.run(Batch(inputs))
    for criterion in criteria.criteria:
        if not criterion.has_neuron_goals:
            continue
        hits, goals = criterion.new_coverage().hits(trace), criterion.goals()
        _require(len(goals), "a criterion with `has_neuron_goals` implements `goals`")
        for index, requirement in enumerate(goals.requirement):
            goal = goals[np.array([index])]
            slack = goal.slack(trace.values(int(goal.layer[0]), goal.neuron))
            meeting = hits.rows[hits.requirements == requirement]
            _require(
                (slack[meeting] >= -ROUNDING).all(),
                "an input meets a requirement only where its neuron lies within the goal",
            )


def _require_repeat(first: Path, second: Path) -> None:
    same = np.array_equal(_stored_inputs(first), _stored_inputs(second))
    _require(same, "a run repeats exactly, drawing random numbers only from the given `rng`")


def _require_replay(folder: Path, network: Any) -> None:
    problems = deepwitness.replay(folder, model=network).problems
    _require(not problems, f"the suite replays ({'; '.join(problems[:3])})")


def _require(holds: object, rule: str) -> None:
    if not holds:
        raise AssertionError(f"The method breaks the rule that {rule}.")
