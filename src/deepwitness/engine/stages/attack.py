"""The stage that attacks each seed, to measure robust accuracy.

Under a time limit, a *first round* gives every seed a cheap minimum of attack before any gets more.
Seeds are attacked in groups, called *shards*. A seed is `open` until it is broken or proved robust.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from deepwitness.attacks import traits_of
from deepwitness.attacks.auto import first_round
from deepwitness.attacks.parts.job import AttackJob, Counterexamples
from deepwitness.attacks.parts.losses import usual_lead_factor
from deepwitness.attacks.parts.target import Target
from deepwitness.bounds import intervals
from deepwitness.bounds.robustness import prove_by_intervals
from deepwitness.core.arrays import Array
from deepwitness.core.batch import Batch
from deepwitness.core.images import ImageLayout
from deepwitness.core.registry import Choice
from deepwitness.engine.executor import STOP_REASONS, ShardOutcome, map_seeds
from deepwitness.engine.session import Session
from deepwitness.models.views.graph_model import GraphModel

FIRST_PROOFS = 8
"""If none of this many seeds can be proved robust, interval bounds are too loose for the model."""
BATCHES_PER_SHARD, SMALLEST_SHARD, LARGEST_SHARD = 16, 64, 1024
"""The seeds of a shard go through all attacks together, so a kill loses the work on one shard."""


@dataclass(frozen=True, kw_only=True)
class AttackPlan:
    attacks: Sequence[Choice[Any]] = ()
    """The attacks with their parameters, in the order in which they run."""
    image_layout: ImageLayout | None = None
    most_queries: int | None = None
    targets: Array | None = None
    """For a targeted attack, the label that each seed is to be driven to."""
    training_inputs: Callable[[int], Batch] | None = None
    """Returns up to this many training inputs, for the attacks that learn from them."""

    @property
    def needs_all_seeds(self) -> bool:
        return any(traits_of(attack).joint for attack in self.attacks)


def attack_seeds(session: Session, plan: AttackPlan) -> str:
    """Run the planned attacks on every correct seed that has neither a failure nor a proof."""
    states, findings = session.states, session.search.findings
    if plan.targets is not None:
        states.targets[:] = plan.targets
    if on_target := session.on_target().sum():
        session.warn(
            f"the target is already the label of {on_target:,} of the inputs. They count as "
            "robust, and as not attacked."
        )
    states.unfinished[:] &= session.undecided()
    session.warn(*findings.get("warnings", []))
    earlier_warnings, stop_reason = len(session.warnings), "interrupted"
    size = int(np.clip(BATCHES_PER_SHARD * session.model.batch_size, SMALLEST_SHARD, LARGEST_SHARD))
    work = partial(_attack_shard, plan=replace(plan, targets=None, training_inputs=None))
    try:
        # Limits on steps and queries are for each seed, so only time can run out unevenly.
        is_default = [attack.name for attack in plan.attacks] == ["auto"]
        if is_default and session.budget.seconds < math.inf:
            with session.first_round() as seeds:
                cheaply = partial(work, only_first_round=True)
                map_seeds(session, cheaply, seeds, size, share_time=False)
        seeds = np.flatnonzero(states.unfinished)
        if plan.needs_all_seeds and len(seeds):
            stop_reason = _attack_shard(session, seeds, plan).stop_reason
        else:
            stop_reason = map_seeds(session, work, seeds, size)
    finally:
        # The attacks' own warnings still hold in a resumed run, so they are stored apart.
        lasting = [*findings.get("warnings", []), *session.warnings[earlier_warnings:]]
        findings["warnings"] = list(dict.fromkeys(lasting))
        _warn_of_weak_attacks(session, stop_reason)
    return stop_reason


def attack_findings(session: Session) -> dict[str, Any]:
    """Return what a suite stores about the attacks on each seed."""
    on_target = np.flatnonzero(session.on_target()).tolist()
    return session.states.attack_findings() | {"on_target": on_target}


def new_attack_job(session: Session, seeds: Array, plan: AttackPlan) -> AttackJob:
    """Return the state that the attacks on these seeds share."""
    search, corpus, states = session.search, session.corpus, session.states
    first_scores, count = search.oracle.ties.first_scores, len(corpus.expected)
    labels = np.resize(corpus.expected, (len(first_scores), *corpus.expected.shape[1:]))
    scale = usual_lead_factor(search.model.task.outcome_scores(first_scores, labels)[0])
    target = Target(
        model=search.model,
        region=search.region,
        pictures=plan.image_layout,
        expected=corpus.expected,
        target_labels=states.targets if states.targets[0] >= 0 else None,
        scale=scale,
        tie_margins=scale * search.oracle.tie_margins(np.arange(count)),
        budget=session.budget,
        rng=search.rng,
        batch=search.oracle.batch,
        most_queries=math.inf if plan.most_queries is None else plan.most_queries,
        most_steps=math.inf if session.budget.max_steps is None else session.budget.max_steps,
    )
    target.queries[:], target.effort[:] = states.queries, states.effort
    is_open = np.zeros(count, dtype=bool)
    is_open[seeds] = corpus.can_fail[seeds]
    return AttackJob(target, is_open, partial(_prove_by_intervals, session), plan.training_inputs)


def judge_attacks(session: Session, job: AttackJob, attacks: Iterable[Counterexamples]) -> None:
    """Run attacks, submit what each batch of them finds, and close the seeds that are broken."""
    judge = session.judge
    for attack, seeds, points in attacks:
        if len(seeds):
            judge.submit(judge.as_counterexamples(attack, seeds, points))
            job.open[seeds[judge.confirmed(seeds)]] = False
        _record_effort(session, job.target)


def _record_effort(session: Session, target: Target) -> None:
    gained = target.effort - session.states.effort
    seeds = np.flatnonzero(gained > 0)
    session.states.add_effort(seeds, gained[seeds])
    session.corpus.set_aside |= target.set_aside
    session.show_progress()


def _attack_shard(
    session: Session, seeds: Array, plan: AttackPlan, only_first_round: bool = False
) -> ShardOutcome:
    states, job = session.states, new_attack_job(session, seeds, plan)
    job.target.steps[:] = states.steps
    all_ran = False
    try:
        if only_first_round:
            judge_attacks(session, job, first_round(job))
        else:
            for attack in plan.attacks:
                judge_attacks(session, job, job.launch(attack))
            all_ran = "budget" not in job.target.limits_met
    finally:
        _record_attacks(session, job, seeds, all_ran)
    stop_reason = min({*job.target.limits_met, "complete"}, key=STOP_REASONS.index)
    unfinished = states.unfinished & ~states.attacked if only_first_round else states.unfinished
    return ShardOutcome(stop_reason, seeds[unfinished[seeds]])


def _record_attacks(session: Session, job: AttackJob, seeds: Array, all_ran: bool) -> None:
    """Update the seeds' states. `all_ran` says that time did not cut the attacks short."""
    states, target = session.states, job.target
    without_gradient = (
        job.open & target.had_zero_gradient & ~target.had_gradient & ~target.had_black_box_attack
    )
    if all_ran:
        was_queried = target.queries > states.queries
        states.attacked[seeds] |= (was_queried & ~target.cut_short & ~without_gradient)[seeds]
    without_gradient |= states.without_gradient
    states.without_gradient[seeds] = (without_gradient & ~states.attacked)[seeds]
    finished = all_ran and "max-steps" not in target.limits_met
    states.unfinished[seeds] = False if finished else job.open[seeds]
    states.queries[:], states.steps[:] = target.queries, target.steps
    session.budget.steps = max(session.budget.steps, int(target.steps.max()))
    for attack, attacked_seeds in job.tried.items():
        for seed in attacked_seeds:
            if attack not in states.attacks_tried[seed]:
                states.attacks_tried[seed] += (attack,)
    session.search.findings.update(job.findings)
    session.warn(*job.warnings)
    _record_effort(session, target)


def _prove_by_intervals(session: Session, seeds: Array) -> Array:
    """Return which seeds interval bounds prove robust. It stops at a batch without any proof."""
    search, model, proved = session.search, session.search.model, np.zeros(len(seeds), dtype=bool)
    start, size = 0, FIRST_PROOFS
    while isinstance(model, GraphModel) and start < len(seeds) and not search.budget.expired:
        rows = slice(start, start + size)
        boxes, expected = search.region.box(seeds[rows]), search.corpus.expected[seeds[rows]]
        proved[rows] = prove_by_intervals(model, boxes, expected)
        if not proved[rows].any():
            break
        start, size = start + size, min(2 * size, max(model.batch_size // 4, 1))
    if proved.any():
        session.record_robust(seeds[proved], intervals.METHOD)
    return proved


def _warn_of_weak_attacks(session: Session, stop_reason: str) -> None:
    if without_gradient := session.states.without_gradient.sum():
        session.warn(
            f"the gradient was zero for {without_gradient:,} of the inputs, so they count as not "
            "attacked. --attack auto goes on without gradients."
        )
    if unconfirmed := session.judge.unconfirmed:
        session.warn(
            f"{unconfirmed:,} failures did not stand in the model's own runtime. Their seeds "
            "count as unknown unless they have another."
        )
    if session.states.unfinished.any() and stop_reason in ("budget", "max-steps"):
        session.warn("a limit cut the attack short, and more of it may break further inputs.")
