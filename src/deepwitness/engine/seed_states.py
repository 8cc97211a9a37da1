"""What a run knows about each seed beside its stored tests: how far attacks and proofs have come.

A seed counts as having withstood an attack only after a fixed minimum of effort.
"""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from deepwitness.core import effort
from deepwitness.core.arrays import Array
from deepwitness.suite.reader import Suite


@dataclass(frozen=True, kw_only=True)
class SeedStates:
    """Each array has one entry per seed."""

    attacked: Array
    """Whether the seed has had the minimum of attack, or all the attacks that the user named."""
    effort: Array
    """How much attack it has had in this run, as a number of changed inputs tried."""
    steps: Array
    """How many steps the attacks have taken on it in this run."""
    queries: Array
    """How many inputs the attacks have run through the model for it."""
    unfinished: Array
    """Whether its attacks have yet to run to their ends."""
    damage_unfinished: Array
    """Whether the search for its most damaging test has yet to reach the minimum of attack."""
    without_gradient: Array
    """Whether its gradients were all zero, and no attack without gradients has tried it."""
    attacks_tried: Array
    """The names of the attacks that it has had, as a tuple."""
    targets: Array
    """The only wrong label that counts in a targeted attack, or -1."""
    proved_radius: Array
    """The largest radius within which it is proved robust, or -1."""
    unknown_reasons: Array
    """Why the provers have given up on it, or None."""
    estimates: Array
    """What the command `radius` has estimated about it, such as its CLEVER score, or None."""
    proved_pixels: Array
    """For a segmenter, the record of the pixels that are proved to keep their class, or None."""

    @classmethod
    def initial(cls, count: int) -> Self:
        attacks_tried = np.empty(count, dtype=object)
        attacks_tried.fill(())
        return cls(
            attacked=np.full(count, False),
            effort=np.zeros(count),
            steps=np.full(count, 0),
            queries=np.full(count, 0),
            unfinished=np.full(count, True),
            damage_unfinished=np.full(count, True),
            without_gradient=np.full(count, False),
            attacks_tried=attacks_tried,
            targets=np.full(count, -1),
            proved_radius=np.full(count, -1.0),
            unknown_reasons=np.full(count, None),
            estimates=np.full(count, None),
            proved_pixels=np.full(count, None),
        )

    def __getitem__(self, seeds: Array) -> Self:
        return type(self)(**{name: values[seeds] for name, values in vars(self).items()})

    def __setitem__(self, seeds: Array, other: Self) -> None:
        for field in fields(self):
            getattr(self, field.name)[seeds] = getattr(other, field.name)

    def add_effort(self, seeds: Array, amounts: Array | float) -> None:
        np.add.at(self.effort, seeds, amounts)
        self.attacked[seeds] |= self.effort[seeds] >= effort.MINIMUM

    def attack_findings(self) -> dict[str, Any]:
        """Return the state of the attacks, as a suite stores it and `restore` reads it."""
        seeds_by_attack: dict[str, list[int]] = {}
        for seed, names in enumerate(self.attacks_tried.tolist()):
            for name in names:
                seeds_by_attack.setdefault(name, []).append(seed)
        return {
            "queries": self.queries.tolist(),
            "attacks": seeds_by_attack,
            "unfinished": np.flatnonzero(self.unfinished).tolist(),
            "blind": np.flatnonzero(self.without_gradient).tolist(),
        }

    def restore(self, suite: Suite) -> None:
        """Load the states of the seeds that a suite holds."""
        findings, seeds = suite.findings, np.arange(len(self.attacked))
        self.attacked[: len(suite.seeds)] = True
        self.attacked[sorted(effort.unattacked_rows(findings, len(suite.seeds)))] = False
        self.effort[self.attacked] = effort.MINIMUM
        if "damage_unfinished" in findings:
            self.damage_unfinished[:] = np.isin(seeds, findings["damage_unfinished"])
            self.effort[self.damage_unfinished] = 0
        if "unfinished" in findings:
            self.queries[:] = findings["queries"]
            self.unfinished[:] = np.isin(seeds, findings["unfinished"])
            self.without_gradient[:] = np.isin(seeds, findings["blind"])
            for name, attacked_seeds in findings["attacks"].items():
                for seed in attacked_seeds:
                    self.attacks_tried[seed] += (name,)
        for seed, estimates in findings.get("radius", {}).items():
            self.estimates[int(seed)] = estimates
        for seed, record in findings.get("proved_pixels", {}).items():
            self.proved_pixels[int(seed)] = record
        for proof in suite.proofs:
            if proof.criterion is None:
                radius = proof.details.get("radius", suite.regions[proof.region]["radius"])
                proved = [suite.row(suite.cases[case]) for case in proof.seeds.tolist()]
                np.maximum.at(self.proved_radius, proved, radius)
