"""Building the `Job` of `verify` and `radius`, which holds all that their run needs."""

from typing import TYPE_CHECKING, Any

from deepwitness.core.region import Ball
from deepwitness.engine.data_shards import predict
from deepwitness.engine.job import Job
from deepwitness.engine.stages.verification import proof_findings
from deepwitness.options.commands import SessionOptions
from deepwitness.preparation.criteria import CriteriaSet
from deepwitness.preparation.oracles import ConfiguredOracle, Seeds
from deepwitness.preparation.setup import Setup

if TYPE_CHECKING:
    from deepwitness.cluster.pool import WorkerPool


def proof_job(
    command: str,
    options: SessionOptions,
    setup: Setup,
    ball: Ball,
    notes: list[str],
    fixed_settings: dict[str, Any],
    pool: "WorkerPool | None",
) -> Job:
    """Return a job about robustness within a ball, which measures no coverage.

    A resumed run must repeat the `fixed_settings`.
    """
    prediction, ball = predict(setup, pool), ball.to(setup.model.device.home)
    seeds = Seeds.of(ball, setup.expected(prediction.answers), setup.data.context_of())
    return Job(
        command=command,
        options=options,
        setup=setup,
        prediction=prediction,
        region=ball,
        oracle=ConfiguredOracle.robustness(setup.model, seeds),
        criteria_set=CriteriaSet(setup.model, choices=[], criteria=[], learned={}),
        notes=notes,
        fixed_settings=fixed_settings,
        findings=proof_findings,
    )
