"""`test` and `demo`: the main job."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deepwitness.api import folders, jobs, options, preparing
from deepwitness.api.machines import machines
from deepwitness.api.options import Columns, Limits, Names, Number, Numbers, PathLike
from deepwitness.api.running import Job
from deepwitness.api.searching import Allowed
from deepwitness.api.stopping import read_until
from deepwitness.campaign.criteria_setup import MOST_SEARCHED, prepare_criteria
from deepwitness.campaign.filters import Filters
from deepwitness.campaign.kit import setting_for
from deepwitness.campaign.oracle_setup import METAMORPHIC, Judging, choose_oracle
from deepwitness.campaign.testing import SearchCampaign
from deepwitness.core.errors import InputError
from deepwitness.core.model import Access
from deepwitness.core.precision import plain_torch
from deepwitness.core.region import Ball
from deepwitness.core.results import TestResult
from deepwitness.generators import GENERATORS, build_generator
from deepwitness.oracles import ORACLES
from deepwitness.regions.rendered import Rendered
from deepwitness.reports.summary import summarise_test
from deepwitness.validity import FILTERS

if TYPE_CHECKING:
    from deepwitness.cluster.crew import Crew

DEFAULT_SECONDS = 60.0
TRANSFORMING = ("deeptest", "homrs")
"""The generators that need no region, since they have their transformations."""
DEMO_SECONDS = 10.0
DEMO_MODEL = Path(__file__).with_name("demo_files") / "fashion_cnn.onnx"
DEMO_DATA = DEMO_MODEL.with_name("fashion_images.npz")


@plain_torch()
def test(
    model: Any,
    data: Any,
    eps: Number | None = None,
    *,
    norm: str = "linf",
    weights: PathLike | None = None,
    output: str | int | None = None,
    trust: bool = False,
    task: str | None = None,
    tolerance: float | None = None,
    labels: Any = None,
    label: Columns | None = None,
    classes: Columns | None = None,
    train: Any = None,
    size: Sequence[int] | None = None,
    resize: str | None = None,
    ignore: Columns | None = None,
    one_hot: Columns | None = None,
    frozen: Columns | None = None,
    integer: Columns | None = None,
    limits: Limits | None = None,
    first: int | None = None,
    range: Sequence[Number] | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    criterion: Names = "nc",
    layers: Names | None = None,
    neurons: str | None = None,
    generator: str = "auto",
    oracle: str = "robustness",
    against: Any = None,
    holds: Any = None,
    relations: Any = None,
    latent: float | None = None,
    decoder: Any = None,
    edits: Names | None = None,
    embeddings: PathLike | None = None,
    validity: str | None = None,
    budget: float | None = None,
    max_steps: int | None = None,
    until: Names | None = None,
    random_seed: int = 0,
    device: str = "cpu",
    workers: int | None = None,
    scheduler: str | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    fail_under: float | None = None,
    max_failures: int | None = None,
    min_robust: float | None = None,
    min_accuracy: float | None = None,
    verbose: bool = False,
) -> TestResult:
    """Generate tests within `eps` of each input, to close coverage and to find failures.

    `model` is a file, `file.py:factory`, a Hugging Face name, a PyTorch or Keras model, an
    estimator, or a function of a batch. `data` is a file, a folder of images, an array, a tensor, a
    data frame, a PyTorch data set or loader, or an (inputs, labels) pair.

    The other arguments are the options of `deepwitness test`; `verbose` prints what that command
    prints. `against` also takes a list of models, and `holds`, `relations` and `decoder` Python
    objects. Without `budget` or `max_steps`, the first round of attack finishes, and the search
    then takes up to a minute.

    Raises `InputError` for anything that cannot be used, before a file is written. Ctrl-C, or an
    exception in a function of the user's, is passed on after the suite and its report are finished.
    """
    given = dict(locals())
    with machines(given) as crew:
        return _test(given, crew)


def _test(given: preparing.Arguments, crew: "Crew | None") -> TestResult:
    generator, others = GENERATORS.choose(given["generator"]), (given["against"], given["holds"])
    metamorphic = ORACLES.choose(given["oracle"]).name == METAMORPHIC
    allowed = Allowed.read(given, metamorphic or generator.name in TRANSFORMING)
    if metamorphic and allowed.relations is None:
        raise InputError(
            "the metamorphic oracle judges transformed seeds.\n"
            "Pass --relations in place of --eps or --latent."
        )
    oracle = choose_oracle(given["oracle"], *others, allowed.relations is not None)
    chosen_filter = None if given["validity"] is None else FILTERS.choose(given["validity"])
    sieve = chosen_filter.build() if chosen_filter else None
    settings = {"generator": given["generator"], "oracle": oracle.text}
    settings |= {"until": ",".join(options.names(given["until"])) or None}
    settings |= jobs.limits_and_gates(given, DEFAULT_SECONDS)
    jobs.check_out(given)

    choices = jobs.choose_criteria(given["criterion"])
    if given["holds"] is not None or oracle.name == "nan":
        given = preparing.whatever_the_task(given)
    setup = preparing.prepare(jobs.with_earlier_training(given))
    # A black box has no coverage, but it has failures. A gate on coverage must not pass unseen.
    unasked = (given["criterion"], given["fail_under"]) == ("nc", None)
    blind = Access.ACTIVATIONS not in setup.model.access and unasked
    filters = Filters(setup, Path(given["out"]) if jobs.resumes(given) else None)
    region, notes = allowed.region(given, setup, filters)
    measures = prepare_criteria([] if blind else choices, setup, lambda: region, MOST_SEARCHED)
    jobs.check_gate(given["fail_under"], measures.stored)
    jobs.check_accuracy_gate(given, setup)
    predictions = setup.predictions()
    ball = region.valid if isinstance(region, Rendered) else region
    assert isinstance(ball, Ball)
    seeds = ball.centres, setup.expected(predictions), (ball.low, ball.high), ball.features
    judging = Judging.of(oracle, measures.model, seeds, others, given["trust"])
    setting = setting_for(measures.model, region, judging.oracle, measures.criteria)
    goal = read_until(given["until"], setting, measures.stored, oracle.name)
    settings["until_radius"] = goal and goal.radius
    build_generator(generator, setting)  # Or refuse it.
    description = setup.describe(predictions)
    description.update(oracle=judging.describe(), validity=None)
    description["notes"] += judging.accuracy_notes(ball.centres, setup.expected(predictions))
    if sieve and chosen_filter:
        filters.fit(sieve, "--validity")
        description["validity"] = {"name": sieve.name, "parameters": chosen_filter.parameters}
    description["notes"] += (
        notes + ["This run looks for failures, and measures no coverage."] * blind
    )
    measures = replace(measures, learned=measures.learned | filters.learned)
    parts = given, settings, description, measures, setting, predictions, crew
    return Job("test", *parts, oracle.text, sieve).run(
        SearchCampaign,
        lambda campaign, watch: campaign.run(generator.text, watch, goal),
        summarise_test,
    )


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
    folders.refuse_overwriting(out)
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
