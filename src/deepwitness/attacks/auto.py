"""The default attack: an ensemble that runs cheap attacks first, and costly ones where needed.

A *rival* is a wrong class. A seed's *progress* towards a rival is the largest share of the gap
between their scores that any attack has closed: 0 at the seed, and 1 on the decision boundary. The
`job` holds the seeds, and the model as its `target`. A seed is *open* until it has a failure or a
proof. Under a `GradedTask`, the search for the most damage comes before all this.
"""

from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np

from deepwitness.attacks import ATTACKS, TEXT_NORM, attack
from deepwitness.attacks.apgd import NO_TARGET, apgd_on_either_loss
from deepwitness.attacks.parts import damage_ensemble
from deepwitness.attacks.parts.job import AttackJob, Counterexamples
from deepwitness.attacks.parts.patch_ensemble import attack_with_patches, first_patches
from deepwitness.attacks.parts.progress import Progress, Round
from deepwitness.attacks.parts.rough_scores import MixedPrecision, RoughScores
from deepwitness.attacks.parts.text_trial import edit_all
from deepwitness.core import effort
from deepwitness.core.arrays import Array
from deepwitness.core.model import Access
from deepwitness.core.norms import NORMS
from deepwitness.core.patches import PATCH
from deepwitness.core.region import Ball
from deepwitness.regions.edits.region import EditRegion

RIVALS = 9
"""Progress is tracked for this many rivals of each seed."""
ROUNDS = Round(8, RIVALS, np.inf), Round(30, 2, 0.6), Round(100, 1, 0.8)
LAST_ROUND, RESTARTS = Round(100, 0, 0.92), 4
LEAST_ROUGH_WORK = 2e7
"""Below this many multiply-adds for a pass over the open seeds, bfloat16 is not worth setting
up."""
MASKING_QUERIES = 100
"""Each seed gets this many queries without gradients, to show whether the gradients mislead."""
MASKING_GAIN = 0.05
"""The gradients count as masked if those queries add more than this to a seed's progress."""
GRADIENT_SAMPLES = 8
"""For a model with random outputs, a gradient is the mean of this many runs."""
MINIMUM_NORM_ATTACKS = {"l2": "ddn:steps=100", "l1": "pdpgd", "l0": "sigma-zero"}


def first_round(job: AttackJob) -> Iterator[Counterexamples]:
    """Give each seed the short attack that it needs at least, before it may count as unbroken."""
    target, region = job.target, job.target.region
    if isinstance(region, EditRegion):
        yield from edit_all(job, region, job.unattacked(), passes=1)
        return
    assert isinstance(region, Ball)
    if region.norm == PATCH:
        yield from first_patches(job)
        return
    dense, search = region.norm in ("linf", "l2"), _quick_search(job, region)
    if target.seeks_damage:
        yield from damage_ensemble.first_round(job, search)
        return
    if Access.GRADIENTS in target.model.access:
        # With short steps from the seed, the first failure lies near it, which the curve of
        # robust accuracy needs.
        spec = f"{'bim:step=0.25' if dense else 'annealed-pgd'}:steps={effort.GRADIENT_STEPS}"
        yield from job.launch(spec, job.unattacked(), in_ensemble=True)
    yield from job.launch(f"{search}:steps={effort.MINIMUM}", job.unattacked(), in_ensemble=True)


def _quick_search(job: AttackJob, region: Ball) -> str:
    """Return the attack without gradients that gets furthest in a few queries."""
    has_scores = Access.SCORES in job.target.model.access
    by_squares = region.norm in ("linf", "l2") and job.target.pictures and has_scores
    return "square" if by_squares else "random-search"


@attack("auto", norms=(*NORMS, PATCH, TEXT_NORM), needs=Access.LABELS, whole=True)
def auto(job: AttackJob) -> Iterator[Counterexamples]:
    """Short attacks, proofs, Auto-PGD towards each likely class, then attacks without gradients.

    On a detector, a segmenter or a multi-label model, `damage-pgd` comes first.
    """
    target, region = job.target, job.target.region
    if isinstance(region, EditRegion):
        if target.seeks_damage:
            yield from edit_all(job, region, np.flatnonzero(job.waiting))
        with job.until_first_failure():
            yield from edit_all(job, region, np.flatnonzero(job.open))
        return
    assert isinstance(region, Ball)
    if Access.GRADIENTS not in target.model.access:
        job.warnings.append("the model gives no gradients, and attacks without them are weaker.")
    if region.norm == PATCH:
        _average_over_noise(job)
        yield from attack_with_patches(job)
        target.gradient_samples = 1
    elif target.seeks_damage:
        yield from _for_most_damage(job, region)
    else:
        yield from _until_broken(job, region)


def _for_most_damage(job: AttackJob, region: Ball) -> Iterator[Counterexamples]:
    """Follow the gradients to the most damage, try to break what is left, and search at random."""
    target, search = job.target, _quick_search(job, region)
    gradients_help = Access.GRADIENTS in target.model.access
    _average_over_noise(job)
    yield from damage_ensemble.first_round(job, search)
    if gradients_help:
        yield from damage_ensemble.rounds_with_gradients(job)
    target.gradient_samples = 1
    if job.open.any():
        with job.until_first_failure():
            gradients_help = yield from _until_broken(job, region)
    unguided = np.flatnonzero(~(target.had_gradient & gradients_help))
    yield from damage_ensemble.rounds_without_gradients(job, search, unguided)


def _until_broken(job: AttackJob, region: Ball) -> Generator[Counterexamples, None, bool]:
    """Look for one failure of each open seed, and return whether the gradients were of use."""
    target = job.target
    if Access.SCORES not in target.model.access:
        yield from _by_labels(job, region.norm, None)
        return False
    progress, launch = Progress(job, RIVALS), partial(job.launch, in_ensemble=True)
    target.on_candidate = progress.update
    black_box = "square" if region.norm in ("linf", "l2") else "random-search"
    gradients_help = Access.GRADIENTS in target.model.access
    if gradients_help:
        yield from _by_gradients(job, progress, region.norm)
        progress_before, was_open = progress.best, job.open.copy()
        yield from launch(f"{black_box}:steps={MASKING_QUERIES}", progress.seeds())
        gained = progress.best > progress_before + MASKING_GAIN
        did_better = ~job.open | gained | ~target.had_gradient
        if (was_open & did_better & target.had_black_box_attack).any():
            job.warnings.append(
                "the gradients seem masked: for some of the inputs they were zero, or "
                "led less far than a short random search. Attacks without gradients took over, "
                "and those are weaker."
            )
            gradients_help, target.leak = False, True
            yield from launch("apgd:loss=margin", progress.seeds())
    if gradients_help:
        yield from _last_search(job, progress, black_box)
    else:
        yield from launch(f"{black_box}:steps=5000", progress.seeds(0))
        if not target.pictures or region.features:
            yield from launch("random-search", progress.seeds())
        yield from _by_labels(job, region.norm, np.flatnonzero(progress.best <= 0))
    target.on_candidate, target.leak = None, False
    return gradients_help


def _average_over_noise(job: AttackJob) -> None:
    if job.target.model.noise and Access.GRADIENTS in job.target.model.access:
        job.target.gradient_samples = GRADIENT_SAMPLES
        job.warnings.append(
            f"the outputs are random, so each gradient is a mean of {GRADIENT_SAMPLES} runs."
        )


def _by_gradients(job: AttackJob, progress: Progress, norm: str) -> Iterator[Counterexamples]:
    """Run short attacks, then proofs, and then longer attacks on the seeds with most progress."""
    target, launch = job.target, partial(job.launch, in_ensemble=True)
    dense = norm in ("linf", "l2")
    _average_over_noise(job)
    if dense and target.target_labels is None:
        # DeepFool's failures are near their seeds, which the curve of robust accuracy needs.
        yield from job.launch("deepfool:steps=6:classes=3")
    yield from launch("pgd:steps=8:step=0.4")
    # The seeds with the least progress are the likeliest to be proved robust.
    farthest = progress.seeds()[::-1].copy()
    job.open[farthest[job.prove(farthest)]] = False
    target.mixed_precision = _mixed_precision(job) if dense else None
    for round_ in ROUNDS:
        yield from launch(_targeted_attack(round_, dense), *progress.pairs(round_))
    target.mixed_precision = None
    yield from _last_round(job, progress, dense)
    if norm in MINIMUM_NORM_ATTACKS:
        yield from launch(MINIMUM_NORM_ATTACKS[norm], progress.seeds(0.8 if norm == "l2" else 0))
    target.gradient_samples = 1


def _targeted_attack(round_: Round, dense: bool) -> str:
    method = "apgd:loss=margin" if dense else f"pgd:step={min(8 / round_.steps, 1)}"
    return f"{method}:steps={round_.steps}"


def _mixed_precision(job: AttackJob) -> MixedPrecision | None:
    """Return a faster way to run the model, if there is one. It repeats some queries, so a limit
    on them rules it out."""
    target, seeds = job.target, np.flatnonzero(job.open)
    if (
        target.most_queries < np.inf
        or target.model.cost().per_input * len(seeds) < LEAST_ROUGH_WORK
    ):
        return None
    size = target.model.batch_size
    starts = takewhile(lambda _: not target.out_of_time(), range(0, len(seeds), size))
    batches = (target.region.centres[seeds[start : start + size]] for start in starts)
    rough = RoughScores.of(target.model, batches)
    return None if rough is None else MixedPrecision(rough)


def _last_round(job: AttackJob, progress: Progress, dense: bool) -> Iterator[Counterexamples]:
    """Start afresh towards the nearest rivals, and run Auto-PGD on the cross-entropy."""
    launch, method = partial(job.launch, in_ensemble=True), _targeted_attack(LAST_ROUND, dense)
    seeds, labels = (np.tile(column, RESTARTS) for column in progress.pairs(LAST_ROUND))
    if dense and job.target.target_labels is None:
        near = progress.seeds(0.8)
        seeds, labels = np.append(seeds, near), np.append(labels, np.full(len(near), NO_TARGET))
        parameters = {"steps": LAST_ROUND.steps}
        both = replace(ATTACKS.choose(method), factory=apgd_on_either_loss, parameters=parameters)
        yield from launch(both, seeds, labels)
        return
    yield from launch(method, seeds, labels)
    if dense:
        yield from launch("apgd", progress.seeds(0.8))


def _last_search(job: AttackJob, progress: Progress, search: str) -> Iterator[Counterexamples]:
    """Search without gradients around the nearest seeds, and once more if that beats gradients."""
    # Few seeds come this near, so several squares share a batch.
    method = "square:steps=128:tries=8" if search == "square" else f"{search}:steps=1000"
    seeds, progress_before = progress.seeds(LAST_ROUND.least_progress), progress.best
    yield from job.launch(method, seeds, in_ensemble=True)
    if (progress.best > progress_before)[seeds].any():
        yield from job.launch(method, np.tile(seeds, RESTARTS), in_ensemble=True)


def _by_labels(job: AttackJob, norm: str, seeds: Array | None) -> Iterator[Counterexamples]:
    yield from job.launch("random-search:steps=50", seeds, in_ensemble=True)
    if norm in ("linf", "l2"):
        yield from job.launch("rays" if norm == "linf" else "boundary", seeds, in_ensemble=True)
    yield from job.launch("random-search", seeds, in_ensemble=True)
