"""How far a campaign has come with each seed, beyond its stored cases."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from deepwitness.core import effort
from deepwitness.core.arrays import Array
from deepwitness.suite.reader import Suite


@dataclass(frozen=True)
class SeedStates:
    """Each array has an entry for each seed."""

    attacked: Array
    """Whether it has had the minimum of attack, or all of the attacks that the user named."""
    effort: Array
    """How much attack it has had in this run; see `core.effort`."""
    steps: Array
    """The steps that attacks have taken on it in this run."""
    unfinished: Array
    """Whether its attack has yet to run to its end."""
    blind: Array
    """Whether it has had no gradient, and no other attack."""
    queries: Array
    tried: Array
    """The names of the attacks that it has had, as a tuple."""
    aims: Array
    """The only wrong label that counts, or -1."""
    reach: Array
    """The largest radius within which it is proved robust, or -1."""
    reasons: Array
    """Why the provers have given it up, or None."""
    estimates: Array
    """What `radius` has found beside the bracket, or None."""

    @classmethod
    def of(cls, count: int) -> Self:
        (tried := np.empty(count, object)).fill(())
        numbers = {"effort": 0.0, "steps": 0, "queries": 0, "aims": -1, "reach": -1.0}
        others = {"attacked": False, "unfinished": True, "blind": False}
        values = numbers | others | {"reasons": None, "estimates": None}
        return cls(tried=tried, **{name: np.full(count, own) for name, own in values.items()})

    def __getitem__(self, rows: Array) -> Self:
        return type(self)(**{name: values[rows] for name, values in vars(self).items()})

    def __setitem__(self, rows: Array, other: Self) -> None:
        for field in fields(self):
            getattr(self, field.name)[rows] = getattr(other, field.name)

    def add_effort(self, seeds: Array, amounts: Array | float) -> None:
        np.add.at(self.effort, seeds, amounts)
        self.attacked[seeds] |= self.effort[seeds] >= effort.MINIMUM

    def of_attacks(self) -> dict[str, Any]:
        """As a suite's findings."""
        tried: dict[str, list[int]] = {}
        for row, names in enumerate(self.tried.tolist()):
            for name in names:
                tried.setdefault(name, []).append(row)
        lists = {"unfinished": self.unfinished, "blind": self.blind}
        rows = {key: np.flatnonzero(own).tolist() for key, own in lists.items()}
        return {"queries": self.queries.tolist(), "attacks": tried, **rows}

    def restore(self, suite: Suite) -> None:
        found, rows = suite.findings, np.arange(len(self.reach))
        self.attacked[: len(suite.seeds)] = True
        self.attacked[sorted(effort.unattacked_rows(found, len(suite.seeds)))] = False
        self.effort[self.attacked] = effort.MINIMUM
        if "unfinished" in found:
            self.queries[:] = found["queries"]
            self.unfinished[:], self.blind[:] = (
                np.isin(rows, found[k]) for k in ("unfinished", "blind")
            )
            for name, own in found["attacks"].items():
                for row in own:
                    self.tried[row] += (name,)
        for row, own in found.get("radius", {}).items():
            self.estimates[int(row)] = own
        for proof in (proof for proof in suite.proofs if proof.criterion is None):
            radius = proof.details.get("radius", suite.regions[proof.region]["radius"])
            np.maximum.at(
                self.reach, [suite.row(suite.cases[id_]) for id_ in proof.seeds.tolist()], radius
            )
