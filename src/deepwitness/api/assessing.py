"""`risk`: fairness, safety, backdoors, poisoning and privacy."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from deepwitness.api import folders, jobs, options, preparing
from deepwitness.api.options import Columns, Limits, Number, Numbers, PathLike
from deepwitness.api.questions import with_property
from deepwitness.core.errors import InputError
from deepwitness.core.precision import plain_torch
from deepwitness.core.registry import Choice, require_parameter
from deepwitness.core.risk_results import RiskResult
from deepwitness.reports import risks as reports
from deepwitness.reports.terminal import Terminal
from deepwitness.risks import OPTIONS, RISKS
from deepwitness.risks.parts.assessment import Assessed, Assessment
from deepwitness.risks.parts.record import store
from deepwitness.risks.safety import sample_boxes, stated_function
from deepwitness.suite.database import is_suite
from deepwitness.suite.reader import Suite

OWN = ("sensitive", "holds", "property", "eps", "trigger", "target", "trainer")


@plain_torch()
def risk(
    kind: str,
    model: Any,
    data: Any = None,
    *,
    sensitive: str | int | None = None,
    holds: Any = None,
    property: PathLike | None = None,
    eps: Number | None = None,
    trigger: Any = None,
    target: str | int | None = None,
    trainer: Any = None,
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
    integer: Columns | None = None,
    limits: Limits | None = None,
    first: int | None = None,
    range: Sequence[Number] | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    random_seed: int = 0,
    out: PathLike | None = None,
    fail_over: float | None = None,
    fail_flagged: bool = False,
    verbose: bool = False,
) -> RiskResult:
    """Measure one risk as a rate with an interval, beside its control.

    `kind` is `fairness`, `safety`, `backdoor`, `poisoning`, `membership`, `reconstruction`,
    `property` or `extraction`, with any parameters. `trainer` takes inputs and labels, and returns
    a model. `trigger` may also be a function of a batch, or a mask and a pattern.
    """
    given = dict(locals())
    choice = _checked(RISKS.choose(kind), given)
    settings: dict[str, Any] = {
        "kind": choice.name,
        "parameters": choice.parameters,
        **{
            key: getattr(own, "__name__", str(own))[:200]
            for key in OWN
            if (own := given[key]) is not None
        },
        "random_seed": options.whole(random_seed, "--random-seed") or 0,
        "fail_over": options.optional_number(fail_over, "--fail-over", most=100),
        "fail_flagged": bool(fail_flagged),
        **jobs.versions(),
    }
    folders.refuse_overwriting(out)
    rng = np.random.default_rng(settings["random_seed"])
    given["eps"] = None if eps is None else options.radius(eps)
    if property is not None:
        loaded, boxes = with_property(given)
        inputs = sample_boxes(boxes, choice.parameters["samples"], rng)
        unsafe = [own.describe() for own in boxes]
        given |= {
            "model": loaded.source,
            "data": inputs.reshape(-1, *loaded.preprocessing.data_shape),
        }
        given |= {"unsafe": unsafe, "holds": stated_function(str(property), unsafe)}
    setup = preparing.prepare(preparing.whatever_the_task(given) if given["holds"] else given)
    if setup.data.is_text:
        raise InputError("risks are measured on numbers, and not on text.\nUse `attack` or `test`.")
    job, started = Assessment(setup, setup.predictions(), given, rng, []), time.perf_counter()
    (terminal := Terminal(verbose)).setup(setup.describe(job.predictions))
    found = choice.build(job)
    store(folder := folders.out_folder(out), job, found, settings, time.perf_counter() - started)
    with Suite(folder) as suite:
        reports.write_report(suite)
        reports.show(result := reports.summarise(suite), terminal)
    return result


def _checked(choice: Choice[Assessed], given: preparing.Arguments) -> Choice[Assessed]:
    name, own = choice.name, OPTIONS[choice.name]
    for key in own.needs:
        if given[key] is None or (key == "train" and is_suite(given[key])):
            raise InputError(f"{name} needs --{key}.\ndocs/risks.md says what each risk takes.")
    for key in (*OWN, *["tolerance"] * (name != "safety")):
        if given[key] is not None and key not in own.needs + own.takes:
            raise InputError(f"{name} has no use for --{key}.\nLeave it out.")
    if given["property"] is None and given["data"] is None:
        raise InputError(f"{name} needs DATA.")
    if given["property"] is not None and any(
        given[k] is not None for k in ("data", "holds", "eps")
    ):
        raise InputError("--property has its own inputs.\nLeave out DATA, --holds and --eps.")
    for key, value in choice.parameters.items():
        if isinstance(value, int):
            require_parameter(1 <= value <= 10**7, f"{name}:{key}", "from 1 to ten million", value)
        elif isinstance(value, float):
            require_parameter(0 <= value <= 1, f"{name}:{key}", "from 0 to 1", value)
    return choice
