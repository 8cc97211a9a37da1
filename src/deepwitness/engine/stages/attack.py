"""The stage that attacks each seed, to measure robust accuracy.

Under a time limit, a *first round* gives every seed a cheap minimum of attack before any gets more.
Seeds are attacked in groups, called *shards*. A seed is `open` until it is broken or proved robust.
Under a `GradedTask` every seed is attacked, until it has nothing left to lose.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from deepwitness.attacks import traits_of
from deepwitness.attacks.auto import first_round
from deepwitness.attacks.parts.damage import MostDamaging
from deepwitness.attacks.parts.job import AttackJob, Counterexamples
from deepwitness.attacks.parts.losses import usual_lead_factor
from deepwitness.attacks.parts.target import Target
from deepwitness.bounds import intervals
from deepwitness.bounds.robustness import prove_by_intervals
from deepwitness.core import effort
from deepwitness.core.arrays import Array
from deepwitness.core.batch import Batch
from deepwitness.core.images import ImageLayout
from deepwitness.core.registry import Choice
from deepwitness.core.task import GradedTask
from deepwitness.engine.executor import STOP_REASONS, ShardOutcome, map_seeds
from deepwitness.engine.session import Session
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.regions.edits.region import EditRegion
from deepwitness.verification.certificates.writing import by_intervals

FIRST_PROOFS = 8
"""If none of this many seeds can be proved robust, interval bounds are too loose for the model."""
BATCHES_PER_SHARD, SMALLEST_SHARD, LARGEST_SHARD = 16, 64, 1024
"""The seeds of a shard go through all attacks together, so a kill loses the work on one shard."""
NO_EDIT_ALLOWED = (
    "for some texts the attack had no edit, or the check of the meaning refused each one, so they "
    "count as not attacked. Other --edits or a lower --similarity may allow some."
)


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


def attack_seeds(
    session: Session, plan: AttackPlan, prove: Callable[[Session], None] | None = None
) -> str:
    """Run the planned attacks on the seeds that are undecided, or could take more damage.

    `prove` runs after the first round, and the seeds that it proves are attacked no further.
    """
    states, findings = session.states, session.search.findings
    if plan.targets is not None:
        states.targets[:] = plan.targets
    if on_target := session.on_target().sum():
        session.warn(
            f"the target is already the label of {on_target:,} of the inputs. They count as "
            "robust, and as not attacked."
        )
    states.unfinished[:] &= session.undecided() | _can_take_damage(session)
    session.finished_seeds = "attacked", lambda: ~states.unfinished
    session.warn(*findings.get("warnings", []))
    earlier_warnings, stop_reason = len(session.warnings), "interrupted"
    size = int(np.clip(BATCHES_PER_SHARD * session.model.batch_size, SMALLEST_SHARD, LARGEST_SHARD))
    work = partial(_attack_shard, plan=replace(plan, targets=None, training_inputs=None))
    try:
        # Limits on steps and queries are for each seed, so only time can run out unevenly.
        is_default = [attack.name for attack in plan.attacks] == ["auto"]
        if is_default and session.budget.seconds < math.inf:
            with session.first_round() as seeds:
                seeds = np.union1d(seeds, _without_minimum_of_damage(session))
                cheaply = partial(work, only_first_round=True)
                map_seeds(session, cheaply, seeds, size, share_time=False)
            if prove is not None:
                prove(session)
                states.unfinished[:] &= session.undecided() | _can_take_damage(session)
        seeds = np.flatnonzero(states.unfinished)
        if plan.needs_all_seeds and len(seeds):
            while stop_reason not in STOP_REASONS:
                with session.halving_on_lack_of_memory():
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
    findings = session.states.attack_findings() | {"on_target": on_target}
    if isinstance(session.model.task, GradedTask):
        findings["damage_unfinished"] = _without_minimum_of_damage(session).tolist()
    return findings


def _without_minimum_of_damage(session: Session) -> Array:
    """Return the seeds whose search for the most damage has had less than the minimum of attack."""
    return np.flatnonzero(session.states.damage_unfinished & _can_take_damage(session))


def _can_take_damage(session: Session) -> Array:
    """Return for each seed whether some test in its region might do more than its stored ones.

    A proof does not rule that out, since a test may pass and yet lose some pixels.
    """
    is_graded = isinstance(session.model.task, GradedTask)
    return np.asarray(is_graded & (session.judge.damage.most < 1))


def new_attack_job(
    session: Session, seeds: Array, plan: AttackPlan, seeks_damage: bool = False
) -> AttackJob:
    """Return the state that the attacks on these seeds share.

    Unless the job `seeks_damage`, its attacks leave each seed at its first failure.
    """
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
    is_attacked = np.isin(np.arange(count), seeds)
    is_open = is_attacked & corpus.can_fail
    if seeks_damage:
        is_open &= np.isinf(session.judge.nearest_failure) & session.undecided()
        target.seeks_damage = True
        target.most_damaging = MostDamaging(session.judge.damage.most, is_attacked, corpus.can_fail)
    return AttackJob(target, is_open, partial(_prove_by_intervals, session), plan.training_inputs)


def judge_attacks(session: Session, job: AttackJob, attacks: Iterable[Counterexamples]) -> None:
    """Run attacks, submit what each batch of them finds, and close the seeds that are broken."""
    judge, most_damaging = session.judge, job.target.most_damaging
    for attack, seeds, points in attacks:
        if most_damaging is not None:
            can_fail = np.flatnonzero(session.corpus.can_fail[seeds])
            seeds, points = seeds[can_fail], points[can_fail]
        if len(seeds):
            judge.submit(judge.as_counterexamples(attack, seeds, points))
        if most_damaging is not None:
            damaged, worst_points = most_damaging.take_unjudged()
            judge.submit(judge.as_most_damaging(attack, damaged, worst_points))
            most_damaging.damage[damaged] = judge.damage.most[damaged]  # It has the last word.
            job.open &= np.isinf(judge.nearest_failure)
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
    states, is_graded = session.states, isinstance(session.model.task, GradedTask)
    job = new_attack_job(session, seeds, plan, seeks_damage=is_graded)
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
    only_zero = target.had_zero_gradient & ~target.had_gradient & ~target.had_black_box_attack
    without_gradient, has_more_to_lose = job.open & only_zero, job.open
    if (most_damaging := target.most_damaging) is not None:
        ran_to_end = all_ran & ~target.cut_short & ~only_zero
        had_minimum = most_damaging.sought & (ran_to_end | (target.effort >= effort.MINIMUM))
        states.damage_unfinished[:] &= ~had_minimum
        has_more_to_lose = job.open | _can_take_damage(session)
    if all_ran:
        was_queried = target.queries > states.queries
        if isinstance(target.region, EditRegion):
            was_queried = np.isin(np.arange(len(job.open)), [*job.edited])
            if (job.open & ~was_queried & ~target.cut_short & ~states.attacked).any():
                job.warnings.append(NO_EDIT_ALLOWED)
        states.attacked[seeds] |= (was_queried & ~target.cut_short & ~without_gradient)[seeds]
    without_gradient |= states.without_gradient
    states.without_gradient[seeds] = (without_gradient & ~states.attacked)[seeds]
    finished = all_ran and "max-steps" not in target.limits_met
    states.unfinished[seeds] = False if finished else has_more_to_lose[seeds]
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
        assert isinstance(model, GraphModel)
        certified = by_intervals(model, search.region, seeds[0], search.corpus.expected)
        session.record_robust(seeds[proved], intervals.METHOD, certified)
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
        is_graded = isinstance(session.model.task, GradedTask)
        effect = "do more damage" if is_graded else "break further inputs"
        session.warn(f"a limit cut the attack short, and more of it may {effect}.")
    if unfinished := len(_without_minimum_of_damage(session)):
        session.warn(
            f"this run did not search enough for the most damaging test of {unfinished:,} of the "
            "inputs, so the metrics under attack may be far too high. --attack auto without a "
            "limit does."
        )
