"""`test` and `demo`: the main job."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from deepwitness.api import jobs, options
from deepwitness.api.options import Names, Number, Numbers, PathLike
from deepwitness.api.torch_state import plain_torch
from deepwitness.campaign.resuming import check_resumable
from deepwitness.campaign.testing import Campaign
from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError
from deepwitness.core.region import Ball
from deepwitness.core.results import TestResult
from deepwitness.data.dataset import Dataset
from deepwitness.generators import GENERATORS
from deepwitness.oracles import ORACLES
from deepwitness.reports.summary import summarise_test
from deepwitness.reports.terminal import Terminal
from deepwitness.suite.reader import Suite
from deepwitness.suite.writer import exclusive, writing

DEFAULT_SECONDS = 60.0
DEMO_SECONDS = 10.0
DEMO_MODEL = Path(__file__).with_name("demo_files") / "fashion_cnn.onnx"
DEMO_DATA = DEMO_MODEL.with_name("fashion_images.npz")


@plain_torch()
def test(
    model: Any,
    data: Any,
    eps: Number,
    *,
    norm: str = "linf",
    labels: Any = None,
    first: int | None = None,
    range: Sequence[Number] | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    criterion: Names = "nc",
    layers: Names | None = None,
    neurons: str | None = None,
    generator: str = "auto",
    oracle: str = "robustness",
    budget: float | None = None,
    max_steps: int | None = None,
    random_seed: int = 0,
    out: PathLike | None = None,
    resume: bool = False,
    fail_under: float | None = None,
    max_failures: int | None = None,
    verbose: bool = False,
) -> TestResult:
    """Generate tests within `eps` of each input, to close coverage and to find failures.

    `model` is the path of an ONNX file, or a PyTorch module. `data` is the path of an `.npz`,
    `.npy` or IDX file, an array, a tensor, or an (inputs, labels) pair. The other arguments are the
    options of `deepwitness test`; `verbose` prints what that command prints. Without `budget` or
    `max_steps`, the search takes up to a minute.

    Raises `InputError` for anything that cannot be used, before a file is written. Ctrl-C finishes
    the suite and its report, and then raises `KeyboardInterrupt`.
    """
    radius = options.number(eps, "--eps", least=0)
    options.one_of(norm, "supported norm", ["linf"])
    if budget is None and max_steps is None:
        budget = DEFAULT_SECONDS
    settings: dict[str, Any] = {
        "generator": generator,
        "oracle": oracle,
        "budget": options.optional_number(budget, "--budget"),
        "max_steps": options.whole(max_steps, "--max-steps"),
        "random_seed": options.whole(random_seed, "--random-seed") or 0,
        "fail_under": options.optional_number(fail_under, "--fail-under", most=100),
        "max_failures": options.whole(max_failures, "--max-failures"),
    }
    chosen_generator, chosen_oracle = GENERATORS.choose(generator), ORACLES.choose(oracle)
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the suite to continue.")
    if not resume:
        jobs.refuse_overwriting(out, "Pass --resume to continue it, or choose another --out.")

    setup = jobs.prepare(
        model,
        data,
        labels=labels,
        first=first,
        valid_range=range,
        mean=mean,
        std=std,
        layers=layers,
        neurons=neurons,
    )
    ledgers, criteria = jobs.prepare_criteria(criterion, setup.model)
    proposer = chosen_generator.build(setup.model)
    region = _ball(setup.data, radius)
    predictions = setup.predictions()
    expected = setup.expected(predictions)
    description = setup.describe(predictions)
    if radius >= np.max(region.high - region.low):
        description["notes"].append(
            "The radius spans the whole range, so every valid input is allowed."
        )

    terminal, folder = Terminal(verbose), jobs.out_folder(out)
    limits = Budget(settings["budget"], settings["max_steps"])
    with exclusive(folder):
        earlier, runs = resume and jobs.holds_suite(folder), 0
        if earlier:
            with Suite(folder) as suite:
                check_resumable(suite, setup, region, expected, criteria)
                runs = len(suite.runs)
        # A resumed run must not retrace the first one's draws.
        rng = np.random.default_rng([settings["random_seed"], runs])
        terminal.setup(description, region.describe())
        with writing(folder, "test", settings | jobs.versions(), earlier) as writer:
            with writer.batch():
                writer.describe(**description)
                writer.add_criteria([] if earlier else criteria)
                campaign = Campaign(
                    setup.model,
                    region,
                    chosen_oracle,
                    (expected, predictions),
                    ledgers,
                    writer,
                    limits,
                    rng,
                )
            if earlier:
                with Suite(folder) as suite:
                    campaign.restore(suite)
            with suppress(KeyboardInterrupt), terminal.progress() as watch:
                campaign.run(proposer, watch)
        return jobs.conclude(folder, summarise_test, terminal)


# Without this, pytest would collect the function from any test module that imports it.
test.__test__ = False  # type: ignore[attr-defined]


def demo(
    *,
    budget: float | None = None,
    max_steps: int | None = None,
    random_seed: int = 0,
    out: PathLike | None = None,
    verbose: bool = False,
) -> TestResult:
    """Run `test` on the small CNN and the Fashion-MNIST images that come with the package.

    Both files are copied beside the suite, to try other commands on.
    """
    jobs.refuse_overwriting(out)
    if budget is None and max_steps is None:
        budget = DEMO_SECONDS
    result = test(
        DEMO_MODEL,
        DEMO_DATA,
        "8/255",
        budget=budget,
        max_steps=max_steps,
        random_seed=random_seed,
        out=out,
        verbose=verbose,
    )
    for file in (DEMO_MODEL, DEMO_DATA):
        if not (result.suite / file.name).exists():
            shutil.copyfile(file, result.suite / file.name)
    return result


def _ball(data: Dataset, radius: float) -> Ball:
    ball = Ball(data.batch(), radius, *data.required_range(), data.levels)
    if radius > 0 and ball.effective_radius == 0:
        raise InputError(
            f"--eps {radius:g} is less than one step of the data's grid, "
            f"{1 / (data.levels or 1):.3g}, so no input could change.\n"
            "Pass a larger radius, or give the data as floats."
        )
    return ball
