"""`cover` and `inspect`: looking at a model and the tests that it has."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from deepwitness.api import folders, jobs, options, preparing
from deepwitness.api.machines import machines
from deepwitness.api.options import Columns, Limits, Names, Number, Numbers, PathLike
from deepwitness.campaign import resuming
from deepwitness.campaign.criteria_setup import Measures
from deepwitness.campaign.measuring import Measuring
from deepwitness.campaign.setup import Setup, model_notes
from deepwitness.campaign.task_check import UnclearTaskError
from deepwitness.core.precision import plain_torch
from deepwitness.core.results import CoverResult, InspectResult, LayerInfo
from deepwitness.core.task import Regression
from deepwitness.data.columns import feature_names
from deepwitness.reports.summary import summarise_cover
from deepwitness.reports.terminal import Terminal
from deepwitness.suite.reader import Suite
from deepwitness.suite.writer import exclusive, writing

if TYPE_CHECKING:
    from deepwitness.cluster.crew import Crew


@plain_torch()
def cover(
    model: Any,
    data: Any,
    *,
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
    first: int | None = None,
    range: Sequence[Number] | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    criterion: Names = "nc",
    layers: Names | None = None,
    neurons: str | None = None,
    eps: Number | None = None,
    device: str = "cpu",
    workers: int | None = None,
    scheduler: str | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    fail_under: float | None = None,
    min_accuracy: float | None = None,
    verbose: bool = False,
) -> CoverResult:
    """Measure the coverage of an existing test set. The arguments are those of `test`.

    The suite keeps the inputs that add coverage. `eps` is for the regions of `lipschitz` alone.
    """
    given = dict(locals())
    settings: dict[str, Any] = {
        "fail_under": options.optional_number(fail_under, "--fail-under", most=100)
    }
    settings |= {
        "eps": None if eps is None else options.radius(eps)[0],
        "min_accuracy": jobs.min_accuracy(given),
        "device": device,
        "workers": workers,
    }
    jobs.check_out(given)
    jobs.choose_criteria(criterion)  # A mistyped name should not wait for the model.
    with machines(given) as crew:
        setup, _ = _prepare_for_any_task(jobs.with_earlier_training(given))
        measures = jobs.measures_for(criterion, setup, eps)
        jobs.check_gate(fail_under, measures.stored)
        jobs.check_accuracy_gate(given, setup)
        return _cover(given, settings, replace(setup, model=measures.model), measures, crew)


def _prepare_for_any_task(given: preparing.Arguments) -> tuple[Setup, bool]:
    """Return the set-up, and whether its task is known.

    Layers and neurons do not depend on the task. So it is asked for only where labels would give
    an accuracy, or training data could be split by class.
    """
    try:
        return preparing.prepare(given), True
    except UnclearTaskError as error:
        if error.is_labelled or given["train"] is not None:
            raise
        note = f"The task is not clear, so other commands will ask for --task: {error.doubt}."
    setup = preparing.prepare({**given, "task": "classification"})
    return replace(setup, notes=[*setup.notes, note]), False


def _cover(
    given: preparing.Arguments,
    settings: dict[str, Any],
    setup: Setup,
    measures: Measures,
    crew: "Crew | None",
) -> CoverResult:
    ledgers = measures.ledgers()
    remembering = [
        own.text for own, ledger in zip(measures.choices, ledgers, strict=True) if ledger.remembers
    ]
    if crew is not None and remembering:
        why = f"{remembering[0]} compares each input with the earlier ones"
        crew, setup = None, replace(setup, notes=[*setup.notes, f"No workers were used: {why}."])
    if crew is not None:
        crew.send((setup.model, measures.criteria))
    terminal, folder = Terminal(given["verbose"]), folders.out_folder(given["out"])
    with exclusive(folder):
        earlier = jobs.resumes(given)
        if earlier:
            with Suite(folder) as suite:
                same = resuming.same_measures(suite, measures)
                same["data"] = resuming.same_data(suite, setup)
                resuming.check_same_job(suite, "cover", settings, setup.model, same)
        with writing(folder, "cover", settings | jobs.versions(), earlier) as writer:
            with writer.batch():
                measuring = Measuring(setup, ledgers, writer)
                if earlier:
                    with Suite(folder) as suite:
                        measuring.restore(suite)
                else:
                    writer.describe(**setup.describe(None))
                    writer.add_criteria(measures.stored)
                    writer.add_learned(measures.learned)
            with suppress(KeyboardInterrupt), terminal.progress() as watch:
                measuring.run(crew, watch)
        return jobs.conclude(folder, summarise_cover, terminal, with_setup=True)


@plain_torch()
def inspect(
    model: Any,
    data: Any = None,
    *,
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
    layers: Names | None = None,
    neurons: str | None = None,
    verbose: bool = False,
) -> InspectResult:
    """List a model's layers and what it offers. With data, also run the set-up check.

    The arguments are those of `test`. A model that does not declare its input needs data.
    """
    given = dict(locals())
    facts: dict[str, Any] = {}
    task_is_known = True
    if data is None:
        loaded = preparing.prepare_model(given)
        notes = model_notes(loaded)
    else:
        setup, task_is_known = _prepare_for_any_task(given)
        description = setup.describe(setup.predictions())
        loaded, facts, notes = setup.model, description["data"], description["notes"]
    regresses = isinstance(loaded.task, Regression)
    task = "regression" if regresses else "binary" if loaded.outputs == 1 else "multi-class"
    result = InspectResult(
        kind=loaded.source.kind,
        fingerprint=loaded.source.fingerprint,
        input_shape=list(loaded.preprocessing.model_shape),
        classes=loaded.classes,
        output="values" if regresses else loaded.link or "logits",
        offers=loaded.access.words,
        layers=[
            LayerInfo(
                name=layer.name, source=layer.source, shape=list(layer.shape), neurons=layer.size
            )
            for layer in loaded.layers
        ],
        neurons=sum(layer.size for layer in loaded.layers),
        import_difference=loaded.difference,
        inputs=facts.get("inputs"),
        correct=facts.get("correct"),
        range=facts.get("range"),
        notes=notes,
        task=task if task_is_known else "unknown",
        deterministic=not loaded.noise,
        features=feature_names(loaded.source.columns),
    )
    Terminal(verbose).inspection(result, bool(loaded.source.takes_text))
    return result
