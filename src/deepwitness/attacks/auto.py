"""The default attack: cheap ones first, and then more effort where a failure seems nearest."""

from collections.abc import Iterator

import numpy as np
import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.contest import Contest
from deepwitness.attacks.parts.editing import edit_all
from deepwitness.attacks.parts.job import AttackJob, Counterexamples
from deepwitness.core import effort
from deepwitness.core.arrays import Array
from deepwitness.core.model import Access
from deepwitness.core.norms import NORMS
from deepwitness.core.region import Ball
from deepwitness.regions.edits.region import Edited

RIVALS = 9
ROUNDS = ((8, 1, RIVALS, 0.0), (30, 1, 2, 0.6), (100, 1, 1, 0.8), (100, 4, 0, 0.92))
"""Steps, and starts; for so many of each input's best rivals, and for any with such progress."""
CHECK_QUERIES = 100
"""Of the attack without gradients that each input gets, to show whether they mislead."""
DRAWS = 8
MINIMAL = {"l2": "ddn:steps=100", "l1": "pdpgd", "l0": "sigma-zero"}


class _Progress:
    """For each seed's likeliest rivals: what share of its gap to the label has been closed."""

    def __init__(self, job: AttackJob) -> None:
        self._job, count = job, len(job.open)
        self.rivals = np.zeros((count, 0), dtype=np.int64)
        self._gaps, self.shares = np.ones((2, count, 0))
        waiting, size = np.flatnonzero(job.open), job.target.model.batch_size
        for start in range(0, len(waiting), size):
            trial = job.trial(waiting[start : start + size])
            if job.target.out_of_time() or not trial.afford():
                continue
            rivals, gaps = trial.probe(trial.zeros(), _rivals_and_gaps).value.unbind(2)
            if not self.rivals.size:
                self.rivals = np.zeros((count, rivals.shape[1]), dtype=np.int64)
                self._gaps, self.shares = np.ones(self.rivals.shape), np.zeros(self.rivals.shape)
            self.rivals[trial.seeds], self._gaps[trial.seeds] = rivals, (-gaps).clamp(min=1e-9)

    def watch(self, seeds: Array, contest: Contest) -> None:
        scores, rows = contest.scores.detach().numpy(), np.arange(len(seeds))[:, None]
        rivals = self.rivals[seeds]
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = scores[rows, rivals] - scores[rows, contest.labels.numpy()[:, None]]
        # It is far quicker along one axis.
        places = seeds[:, None] * rivals.shape[1] + np.arange(rivals.shape[1])
        np.fmax.at(self.shares.reshape(-1), places.ravel(), (1 + gaps / self._gaps[seeds]).ravel())

    @property
    def best(self) -> Array:
        return np.asarray(self.shares.max(1, initial=0))

    def seeds(self, least: float = -np.inf) -> Array:
        """The open ones that have come so far, the nearest first."""
        order = np.argsort(-self.best, kind="stable")
        return order[(self._job.open & (self.best >= least))[order]]

    def pairs(self, count: int, least: float) -> tuple[Array, Array]:
        """Seeds and rivals: every seed's best before any second."""
        places = np.argsort(np.argsort(-self.shares, axis=1, kind="stable"), axis=1)
        chosen = ((places < count) | (self.shares >= least)) & self._job.open[:, None]
        order = np.lexsort((-self.shares[chosen], places[chosen]))
        return np.nonzero(chosen)[0][order], self.rivals[chosen][order]


def _rivals_and_gaps(contest: Contest) -> torch.Tensor:
    rivals = contest.rivals(RIVALS)
    return torch.stack([rivals.to(contest.scores), contest.gaps(rivals)], dim=2)


def first_round(job: AttackJob) -> Iterator[Counterexamples]:
    """Give each seed the minimum of attack, as cheaply as a strong attack can."""
    target, region = job.target, job.target.region
    if isinstance(region, Edited):
        yield from edit_all(job, region, job.unattacked(), passes=1)
        return
    assert isinstance(region, Ball)
    dense = region.norm in ("linf", "l2")
    if Access.GRADIENTS in target.model.access:
        # Without a random start, the first failure lies near its seed, which the curve needs.
        method, step = ("bim", 0.25) if dense else ("pgd", 0.4)
        text = f"{method}:steps={effort.GRADIENT_STEPS}:step={step}"
        yield from job.launch(text, job.unattacked(), thrifty=True)
    by_squares = dense and target.pictures and Access.SCORES in target.model.access
    method = "square" if by_squares else "random-search"
    yield from job.launch(f"{method}:steps={effort.MINIMUM}", job.unattacked(), thrifty=True)


@attack("auto", norms=NORMS, needs=Access.LABELS, whole=True)
def auto(job: AttackJob) -> Iterator[Counterexamples]:
    """Short attacks, proofs, Auto-PGD towards each likely class, then attacks without gradients."""
    target, region = job.target, job.target.region
    if isinstance(region, Edited):
        yield from edit_all(job, region, np.flatnonzero(job.open))
        return
    assert isinstance(region, Ball)
    if Access.GRADIENTS not in target.model.access:
        job.warnings.append("the model gives no gradients, and attacks without them are weaker.")
    if Access.SCORES not in target.model.access:
        yield from _by_labels(job, region.norm, None)
        return
    progress = _Progress(job)
    target.watch = progress.watch
    blind = "square" if region.norm in ("linf", "l2") else "random-search"
    masked = Access.GRADIENTS not in target.model.access
    if not masked:
        yield from _by_gradients(job, progress, region.norm)
        before, standing = progress.best, job.open.copy()
        yield from job.launch(f"{blind}:steps={CHECK_QUERIES}", progress.seeds(), thrifty=True)
        better = ~job.open | (progress.best > before + 0.05) | ~target.sloped
        masked = bool((standing & better & target.searched).any())
        if masked:
            job.warnings.append(
                "the gradients seem masked: for some of the inputs they were zero, or "
                "led less far than a short random search. Attacks without gradients took over, "
                "and those are weaker."
            )
            target.leak = True
            yield from job.launch("apgd:loss=margin", progress.seeds(), thrifty=True)
    yield from job.launch(
        f"{blind}:steps={5000 if masked else 1000}",
        progress.seeds(0 if masked else 0.92),
        thrifty=True,
    )
    if masked and (not target.pictures or region.features):
        yield from job.launch("random-search", progress.seeds(), thrifty=True)
    if masked:
        yield from _by_labels(job, region.norm, np.flatnonzero(progress.best <= 0))
    target.watch, target.leak = None, False


def _by_gradients(job: AttackJob, progress: _Progress, norm: str) -> Iterator[Counterexamples]:
    target = job.target
    if target.model.noise:
        target.draws = DRAWS
        job.warnings.append(f"the outputs are random, so each gradient is a mean of {DRAWS} runs.")
    if norm in ("linf", "l2") and target.aims is None:
        yield from job.launch(
            "deepfool:steps=6:classes=3"
        )  # Its failures lie near, which the curve needs.
    yield from job.launch("pgd:steps=8:step=0.4", thrifty=True)
    farthest = progress.seeds()[::-1].copy()
    job.open[farthest[job.prove(farthest)]] = False
    for steps, starts, count, least in ROUNDS:
        text = f"apgd:loss=margin:steps={steps}"
        if norm in ("l1", "l0"):
            text = f"pgd:steps={steps}:step={min(8 / steps, 1)}"
        seeds, aims = progress.pairs(count, least or np.inf)
        yield from job.launch(text, np.tile(seeds, starts), np.tile(aims, starts), thrifty=True)
    if norm in ("linf", "l2"):
        yield from job.launch("apgd", progress.seeds(0.8), thrifty=True)
    if norm in MINIMAL:
        yield from job.launch(
            MINIMAL[norm], progress.seeds(0.8 if norm == "l2" else 0), thrifty=True
        )
    target.draws = 1


def _by_labels(job: AttackJob, norm: str, seeds: Array | None) -> Iterator[Counterexamples]:
    yield from job.launch("random-search:steps=50", seeds, thrifty=True)
    if norm in ("linf", "l2"):
        yield from job.launch("rays" if norm == "linf" else "boundary", seeds, thrifty=True)
    yield from job.launch("random-search", seeds, thrifty=True)
