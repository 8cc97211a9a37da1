"""The command `audit`, which does all that a model allows within one budget.

A *job* holds the checked model, data and options. A *session* runs its stages in turn, and writes
one suite. The natural conditions come last, and have a suite of their own.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from deepwitness.commands.parts.attack_jobs import choose_attacks, plan_attacks
from deepwitness.commands.parts.audit_stress import AuditStress, stress_options
from deepwitness.commands.parts.conclusion import conclude
from deepwitness.core.budget import Budget
from deepwitness.core.precision import plain_torch
from deepwitness.core.results.audit import AuditResult
from deepwitness.engine.executor import open_pool
from deepwitness.engine.job import DEFAULT_SECONDS
from deepwitness.engine.lifecycle import open_session
from deepwitness.engine.session import Session, Stage
from deepwitness.engine.stages.attack import attack_findings, attack_seeds
from deepwitness.engine.stages.certification import bound_seeds, certify_seeds, proof_obstacles
from deepwitness.engine.stages.pixel_proofs import pixel_findings
from deepwitness.engine.stages.search import generate_tests
from deepwitness.generators import GENERATORS
from deepwitness.options.commands import AttackOptions, AuditOptions
from deepwitness.options.declaration import command
from deepwitness.preparation.inputs import prepare, with_earlier_training
from deepwitness.preparation.time_limits import within_budget
from deepwitness.reports.audit import summarise_audit
from deepwitness.reports.destinations import check_out, check_reports
from deepwitness.suite.folders import resumed_folder
from deepwitness.verification.robustness import obstacle_to_proofs

MORE_REPORTS = ("report.json", "junit.xml", "summary.md")


@command(AuditOptions)
@plain_torch()
def audit(options: AuditOptions) -> AuditResult:
    """Check the set-up, attack, prove, generate tests and stress, and write one report.

    `model` and `data` are as for `test`. `budget` covers all that follows loading, and `max_steps`
    applies to each stage. With neither, the first round of attack finishes and the rest gets a
    minute. `conditions`, `by` and `min_stressed` are as for `stress`, which otherwise gets a tenth
    of the time.
    """
    if options.patch is None:
        options.required_radius()
    attack_options = AttackOptions.of(options)
    attacks = choose_attacks(attack_options)
    check_out(options)
    check_reports(options.out, MORE_REPORTS)
    options_of_stress = stress_options(options)
    with open_pool(options) as pool:
        setup = prepare(with_earlier_training(options))
        if pool is not None:
            pool.wait()
        setup = within_budget(
            setup, options, resumed_folder(options), pool, keeps_sample=True, workers_run="all"
        )
        total = Budget(options.seconds(DEFAULT_SECONDS), limit=setup.time_limit)
        total.is_default = options.budget is None
        job, plan = plan_attacks(attack_options, attacks, setup, for_audit=True, pool=pool)
        obstacle = obstacle_to_proofs(job.criteria_set.model, options.norm)
        stress = AuditStress.plan(options_of_stress, setup, job.prediction.answers, total)
        job = replace(
            job,
            other_settings={"stage": "seeds", "min_stressed": options.min_stressed},
            other_checks={"no_proofs": obstacle, "no_stress": stress.obstacle},
            findings=_audit_findings,
        )

        prove = None if obstacle else bound_seeds
        attack = Stage("attack", partial(attack_seeds, plan=plan, prove=prove), weight=2)
        proofs = Stage("proofs", certify_seeds)
        generator = GENERATORS.choose("auto")
        search = Stage("search", partial(generate_tests, generator=generator, decide_seeds=False))
        is_interrupted = True
        with open_session(job, pool) as session, setup.time_limit.keeping(stress.seconds):
            if options.budget is not None:
                total.seconds -= stress.seconds
            stages = [attack, search] if obstacle else [attack, proofs, search]
            stopped = session.run_in_turn(stages, total)
            if stopped.get(proofs.name) == "budget" and stopped[search.name] != "budget":
                session.run_in_turn([proofs], total)  # They get the time that the search left.
            is_interrupted = False
        if not is_interrupted:
            left = math.inf if options.budget is None else options.budget - total.elapsed
            stress.run(job.folder, max(left, 0), pool)
    return conclude(job.folder, summarise_audit, job.terminal, more_reports=MORE_REPORTS)


def _audit_findings(session: Session) -> dict[str, Any]:
    """Return what the suite stores beside its tests: the attacks' state, and counts of inputs."""
    counts = {"proposed": dict(session.judge.proposed), "not_finite": session.judge.not_finite}
    return attack_findings(session) | pixel_findings(session) | proof_obstacles(session) | counts
