"""What every campaign does: store its seeds, judge what is proposed, and say why it stopped."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.campaign.journal import Journal, Yield
from deepwitness.campaign.judge import Judge
from deepwitness.campaign.kit import Brief, Kit, around
from deepwitness.campaign.recorder import Recorder, progress, record_missing
from deepwitness.campaign.seed_states import SeedStates
from deepwitness.campaign.valid_account import ValidAccount
from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget
from deepwitness.core.corpus import Corpus
from deepwitness.core.criterion import Ledger
from deepwitness.core.errors import InputError, first_line
from deepwitness.core.frontier import Frontier
from deepwitness.core.generator import Proposal, Search, Setting
from deepwitness.core.region import Ball
from deepwitness.models.graph_model import GraphModel
from deepwitness.models.loaded import LoadedModel
from deepwitness.regions.rendered import Rendered
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Proof, Verdict
from deepwitness.suite.writer import Writer
from deepwitness.validity.base import Filter
from deepwitness.verification.certifying import Certifier

if TYPE_CHECKING:
    from deepwitness.cluster.crew import Crew

Watcher = Callable[[Budget, list[Ledger], int | None], None]
"""Called after each step, with the number of failures so far if any are looked for."""

SAVE_SECONDS = 2.0


def _usual_magnitude(values: Tensor) -> float:
    """Return a layer's mean absolute value for the median input, which outliers do not move."""
    return float(values.nan_to_num().abs().flatten(1).mean(1).median()) or 1.0


class Campaign:
    pursues_goals = False
    crew: "Crew | None" = None
    """Its workers have been sent the `Kit`."""

    def __init__(
        self,
        model: LoadedModel,
        setting: Setting,
        predictions: Array,
        writer: Writer,
        budget: Budget,
        rng: np.random.Generator,
        oracle_name: str,
        sieve: Filter | None = None,
    ) -> None:
        """`predictions` are what the original model says of each seed."""
        self._model, self._predictions, self._writer = model, predictions, writer
        self._ledgers = ledgers = [criterion.ledger() for criterion in setting.criteria]
        expected = setting.oracle.evidence.expected
        apart = model.task.differs(predictions, expected) & setting.oracle.keeps_labels
        pursued, first = ledgers * self.pursues_goals, setting.region.centres[: model.batch_size]
        layers = setting.model.run(first).pre_activations if model.layers else []
        self._search = Search(
            **vars(setting),
            corpus=Corpus(expected, ~apart, self.pursues_goals),
            frontier=Frontier(pursued, len(model.layers)),
            budget=budget,
            rng=rng,
            magnitudes=np.array([_usual_magnitude(values) for values in layers]),
        )
        self._recorder = Recorder(ledgers, writer)
        self._region_id = writer.add_region(setting.region.describe())
        account = ValidAccount(sieve, ledgers, writer) if sieve else None
        labels = self._region_id, oracle_name
        self._judge = Judge(model, self._search, self._recorder, labels, account)
        self._classes = len(model.class_names)
        self._states, self._saved = SeedStates.of(len(expected)), time.perf_counter()
        self._warnings: list[str] = []
        self._proposed: Counter[str] = Counter()
        """How many inputs of each generator have been judged."""

    def restore(self, suite: Suite) -> None:
        """Take up a suite whose seeds are the first of ours."""
        search = self._search
        # A regression's seeds are measured from their stored outputs, which rounding may have set
        # a little apart from today's. A random model may have judged them otherwise.
        if seeds := suite.seeds:
            search.corpus.expected[: len(seeds)] = [seed.expected for seed in seeds]
            search.corpus.judged[: len(seeds)] = [s.verdict != Verdict.MISCLASSIFIED for s in seeds]
        search.findings.update(suite.findings)
        self._states.restore(suite)
        search.corpus.set_aside[suite.findings.get("set_aside", [])] = True
        self._proposed.update(suite.findings.get("proposed", {}))
        self._judge.not_finite = suite.findings.get("not_finite", 0)
        for ledger, criterion in zip(self._ledgers, suite.criteria, strict=True):
            ledger.covered |= suite.covered(criterion)
            if len(seeds) == len(self._predictions):
                ledger.unreachable |= suite.unreachable(criterion)
        for batch, inputs in suite.batches(self._model.batch_size):
            rows, points = np.array([suite.row(case) for case in batch]), inputs
            if isinstance(search.region, Rendered):
                points = search.region.centres[rows]
                for point, case in zip(points, batch, strict=True):
                    point[1:] = torch.tensor(case.details.get("parameters", point[1:].tolist()))
            with self._writer.batch():
                self._judge.admit_stored(points, inputs, rows, batch)

    @classmethod
    def _on_worker(cls, kit: Kit, brief: Brief, budget: Budget) -> Self:
        parts = kit.model, kit.setting(brief), brief.predictions, Journal(), budget, brief.rng
        campaign = cls(*parts, kit.oracle_name, kit.sieve)
        campaign._admit_seeds()
        campaign._states, campaign._judge.nearest[:] = brief.states, brief.nearest
        return campaign

    def _brief(self, seeds: Array) -> Brief:
        search = self._search
        known = self._predictions, search.corpus.expected, self._judge.nearest
        predictions, expected, nearest = (own[seeds] for own in known)
        region, (rng,) = around(search.region, seeds), search.rng.spawn(1)
        return Brief(region, predictions, expected, nearest, self._states[seeds], rng)

    def _yield(self) -> Yield:
        """On a worker: what it has found since the last call."""
        assert isinstance(self._writer, Journal)
        found = self._writer.take()
        found.proposed, self._proposed = self._proposed, Counter()
        found.not_finite, self._judge.not_finite = self._judge.not_finite, 0
        found.warnings, found.findings = self._warnings, self._search.findings
        found.notes = self._model.notes
        found.set_aside = np.flatnonzero(self._search.corpus.set_aside).tolist()
        return found

    def _absorb(self, found: Yield, seeds: Array, nearer: bool) -> None:
        """A worker's finds around these seeds. Its tests are judged, and its proofs trusted."""
        search, proposed = self._search, self._proposed + found.proposed
        for name, own, values in found.tests:
            if isinstance(search.region, Rendered):
                values[:, 0] = seeds[own]
            points, parents = torch.from_numpy(values), search.corpus.seed_tests[seeds[own]]
            if nearer:
                self._offer(seeds[own], points, name, nearer=True)
            else:
                self._judge_all(Proposal(name, points, parents, paired=True, final=True))
        for proof in found.proofs:
            cases = self._seed_cases(seeds[proof.seeds])
            with self._writer.batch():
                self._writer.add_proof(replace(proof, region=self._region_id, seeds=cases))
            if proof.criterion is not None:
                self._ledgers[proof.criterion].unreachable.add(proof.requirements)
        self._proposed = proposed
        self._judge.not_finite += found.not_finite
        search.corpus.set_aside[seeds[found.set_aside]] = True
        self._warnings += [own for own in found.warnings if own not in self._warnings]
        self._model.notes.extend(own for own in found.notes if own not in self._model.notes)
        if not nearer:  # Otherwise they are about its seeds, whose states say the same.
            search.findings.update(found.findings)

    def _save(self, now: bool = False) -> None:
        """What a resumed run needs beside the cases and proofs; every few seconds, or `now`."""
        if now or time.perf_counter() > self._saved + SAVE_SECONDS:
            self._search.findings.update(self._findings())
            with self._writer.batch():
                self._writer.describe(findings=self._search.findings)
            self._saved = time.perf_counter()

    def _findings(self) -> dict[str, Any]:
        corpus = self._search.corpus
        unbroken = corpus.judged & ~corpus.broken()
        return {
            "unattacked": np.flatnonzero(unbroken & ~self._states.attacked).tolist(),
            "set_aside": np.flatnonzero(unbroken & corpus.set_aside).tolist(),
        }

    def _unattacked_seeds(self) -> Array:
        """Return the correct seeds that have no failure, no proof and too little attack."""
        return np.flatnonzero(self._undecided() & ~self._states.attacked)

    def _undecided(self) -> Array:
        """Return for each seed whether it is correct, and has neither a failure nor a proof."""
        corpus, radius = self._search.corpus, self._search.region.describe()["radius"]
        return np.asarray(corpus.judged & ~corpus.broken() & (self._states.reach < radius))

    def _conduct(self, work: Callable[[], str]) -> None:
        """The stop reason goes into the suite, also on Ctrl-C or an error in the user's code."""
        try:
            self._admit_seeds()
            reason = work()
        except KeyboardInterrupt:
            self._finish("interrupted")
            raise
        except InputError as error:
            self._warnings.append(f"the run ended early, because {first_line(error)}.")
            self._finish("error")
            raise
        self._finish(reason)

    def _start_clock(self) -> None:
        self._search.budget.restart()

    def _admit_seeds(self) -> None:
        missing = np.flatnonzero(self._search.corpus.seed_tests < 0)
        for start in range(0, len(missing), self._model.batch_size):
            seeds = missing[start : start + self._model.batch_size]
            with self._writer.batch():
                self._judge.admit_seeds(seeds, self._predictions[seeds])

    def _certifying(self, radius: float | None = None) -> Certifier:
        """Within the region's radius, or a smaller one."""
        search, corpus = self._search, self._search.corpus
        assert isinstance(search.model, GraphModel)
        assert isinstance(search.region, Ball)
        region = search.region if radius is None else replace(search.region, radius=radius)

        def confirm(seed: int, points: Tensor) -> bool:
            self._offer(np.full(len(points), seed), points, nearer=True)
            return bool(self._judge.nearest[seed] <= region.effective_radius * (1 + 1e-5))

        def record(seeds: Array, method: str, work: float) -> None:
            self._record_robust(
                seeds, method, work=work, **({} if radius is None else {"radius": radius})
            )

        wanted = corpus.judged & (self._judge.nearest > region.effective_radius * (1 + 1e-5))
        known = wanted & (self._states.reach >= region.radius)
        parts = search.model, region, corpus.expected, wanted & ~known
        certifier = Certifier(*parts, confirm, record, search.budget)
        certifier.proved |= known
        return certifier

    def _seed_cases(self, seeds: Array) -> Array:
        tests = self._search.corpus.seed_tests[seeds]
        return np.sort([self._judge.case_ids[test] for test in tests.tolist()])

    def _record_robust(self, seeds: Array, method: str, **details: Any) -> None:
        region = self._search.region
        assert isinstance(region, Ball)
        np.maximum.at(self._states.reach, seeds, details.get("radius", region.radius))
        cases = self._seed_cases(seeds)
        with self._writer.batch():
            self._writer.add_proof(Proof(None, method, self._region_id, cases, cases[:0], details))

    def _offer(
        self, seeds: Array, points: Tensor, name: str = "prover", nearer: bool = False
    ) -> None:
        """If `nearer`, a failure is also stored if it beats its seed's nearest."""
        search, corpus = self._search, self._search.corpus
        kept = corpus.failures.copy()
        if nearer:
            distances = search.region.distance(points, seeds)
            better = np.flatnonzero(distances < self._judge.nearest[seeds])
            seeds, points, own = seeds[better], points[better], set(seeds.tolist())
            corpus.failures -= {kind for kind in kept if kind[0] in own}
        self._judge_all(Proposal(name, points, corpus.seed_tests[seeds], nearer, final=nearer))
        corpus.failures |= kept

    def _judge_all(self, proposal: Proposal) -> None:
        budget, size = self._search.budget, max(self._model.batch_size, 2)
        seeds = self._search.corpus.seed_of[proposal.parents]
        efforts = np.broadcast_to(proposal.effort, len(seeds))
        for start in range(0, len(proposal.parents), size):
            if start and budget.expired and not proposal.final:
                break
            part = slice(start, start + size)
            with self._writer.batch():
                proposal.kept[part] = self._judge.judge(proposal[part])
                self._states.add_effort(seeds[part], efforts[part])
                if len(self._model.class_names) > self._classes:  # It has answered a new name.
                    self._classes = len(self._model.class_names)
                    self._writer.describe(model=self._model.describe())
                self._proposed[proposal.generator] += len(proposal.parents[part])
                points = progress(self._ledgers, "search", budget.elapsed, self._proposed.total())
                self._writer.add_progress(points)
                self._writer.update_run(budget.steps, budget.elapsed)

    def _finish(self, reason: str) -> None:
        budget, corpus = self._search.budget, self._search.corpus
        if unattacked := len(self._unattacked_seeds()):
            self._warnings.append(
                f"this run did not search enough for failures near {unattacked:,} of "
                f"{corpus.judged.sum():,} seeds, which count as not attacked."
            )
        if self._judge.not_finite:
            self._warnings.append(
                f"the outputs were NaN or infinite for {self._judge.not_finite:,} of the inputs "
                "that were tried. Their seeds count as unknown unless they have a failure; "
                "--oracle nan stores such inputs."
            )
        self._save(now=True)
        with self._writer.batch():
            warnings = [f"Warning: {warning}" for warning in self._warnings]
            # After these, the ledgers may be ahead of the suite.
            if reason not in ("interrupted", "error"):
                record_missing(self._ledgers, self._writer)
            self._writer.add_notes([*self._model.notes, *warnings])
            self._writer.update_run(budget.steps, budget.elapsed, reason)
