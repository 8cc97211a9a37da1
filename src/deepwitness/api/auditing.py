"""`audit`: all that a model allows, in one budget and one report."""

from collections.abc import Sequence
from typing import Any

from deepwitness.api import folders, preparing
from deepwitness.api.attacking import attack_job
from deepwitness.api.machines import machines
from deepwitness.api.options import Columns, Limits, Names, Number, Numbers, PathLike
from deepwitness.campaign.auditing import FIRST_STAGE, AuditCampaign
from deepwitness.campaign.base import Watcher
from deepwitness.campaign.setup import Setup
from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError, first_line
from deepwitness.core.precision import plain_torch
from deepwitness.core.results import AuditResult
from deepwitness.models.loaded import LoadedModel
from deepwitness.reports.audit import summarise_audit
from deepwitness.verification.robustness import provable

FURTHER_REPORTS = ("report.json", "junit.xml", "summary.md")


@plain_torch()
def audit(
    model: Any,
    data: Any,
    eps: Number | None = None,
    *,
    norm: str = "linf",
    attack: Names = "auto",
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
    budget: float | None = None,
    max_steps: int | None = None,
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
) -> AuditResult:
    """Check the set-up, attack, prove and search, as far as the model allows, for one report.

    The arguments are those of `attack`. `budget` is for all that follows loading. If no limit is
    given, the first round of attack finishes and the rest has a minute. `max_steps` is for each
    stage.
    """
    given = dict(locals())
    if eps is None:
        raise InputError("--eps is missing: the radius around each seed.\nPass it.")
    folders.check_reports(out, FURTHER_REPORTS)
    whole = Budget()
    whole.is_default = budget is None
    with machines(given) as crew:

        def prepare(given: preparing.Arguments) -> Setup:
            setup = preparing.prepare(given)
            if crew is not None:
                crew.wait()
            whole.restart()
            return setup

        job, plan, _ = attack_job("audit", given, prepare, crew)
        job.settings["stage"], whole.seconds = FIRST_STAGE, Budget(job.settings["budget"]).seconds
        obstacle = job.description["checks"]["no_proofs"] = _obstacle(job.measures.model, norm)

        def work(campaign: AuditCampaign, watch: Watcher) -> None:
            campaign.audit(plan, obstacle is None, whole, watch)

        return job.run(AuditCampaign, work, summarise_audit, FURTHER_REPORTS)


def _obstacle(model: LoadedModel, norm: str) -> str | None:
    try:
        provable(model, "a proof", norm)
    except InputError as error:
        return first_line(error).rstrip(".")
    return None
