"""`--until`: what a search is to reach before it stops (ETSI TR 104 066, clause 5.3)."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from deepwitness.core.errors import InputError, unknown_name
from deepwitness.core.patches import PATCH
from deepwitness.core.region import Ball, Region
from deepwitness.engine.session import Session
from deepwitness.engine.stages.certification import JudgedCertifier
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.options.values import Names, parse_columns, parse_number, parse_radius
from deepwitness.preparation.oracles import DEFAULT as DEFAULT_ORACLE
from deepwitness.suite.records import StoredCriterion
from deepwitness.verification.robustness import require_seed_proofs

PROOF_SHARE = 0.5
"""The share of the work that goes to the proofs which `--until` asks for."""


@dataclass(frozen=True)
class Until:
    """The aims of a search. It stops when all that are given hold."""

    coverage: float | None = None
    """The percentage of the requirements, without the unreachable ones, for each criterion."""
    certified: float | None = None
    """The percentage of the seeds that must be proved robust."""
    radius: float | None = None
    """The radius of those proofs. Without `certified`, every correct seed needs one."""


def read_until(
    text: Names | None,
    model: LoadedModel,
    region: Region,
    criteria: Sequence[StoredCriterion],
    oracle: str,
) -> Until | None:
    """Parse `--until`, and refuse an aim that this search could never reach."""
    entries = (entry.partition("=") for entry in parse_columns(text))
    aims = {key.strip(): value.strip() for key, _, value in entries}
    if not aims:
        return None
    known = [field.name for field in fields(Until)]
    for key in aims.keys() - known:
        raise unknown_name("aim of --until", key, known)
    radius_text = aims.pop("radius", None)
    values = {
        key: parse_number(value.removesuffix("%"), f"--until {key}", 0, 100)
        for key, value in aims.items()
    }
    if "coverage" in values and all(criterion.groups is None for criterion in criteria):
        raise InputError("--until coverage needs a criterion with a total.\nAdd one, such as nc.")
    if radius_text is None and "certified" not in values:
        return Until(**values)
    if not isinstance(region, Ball) or oracle != DEFAULT_ORACLE:
        raise InputError(
            "--until certified and radius are about robustness within --eps.\n"
            "Pass that, and no other oracle."
        )
    require_seed_proofs(model, "--until certified or radius", region.norm)
    if radius_text is not None:
        values["radius"] = _radius_within(region, radius_text)
    return Until(**values)


def _radius_within(ball: Ball, text: str) -> float:
    radius = parse_radius(text, "--until radius")
    if ball.norm == PATCH and (radius.relative or radius.amount % 1):
        raise InputError(
            "under --patch, --until radius is the longer side of a smaller patch.\n"
            "Pass a whole number of pixels."
        )
    amount, relative = radius.amount, radius.relative
    if relative and not ball.low.ndim:  # With one range for all features, a share is a distance.
        amount, relative = amount * float(ball.high - ball.low), False
    if relative != ball.relative or amount > ball.radius:
        raise InputError("--until radius must lie within --eps, and be given in the same way.")
    return amount


class UntilProgress:
    """Makes the proofs that `--until` asks for, and says when its aims are reached."""

    def __init__(self, session: Session, until: Until) -> None:
        self._session, self._until, self._proof_work = session, until, 0.0
        can_fail = session.corpus.can_fail
        self._proofs_needed = 0.0
        if until.certified is not None:
            self._proofs_needed = until.certified * len(can_fail) / 100
        elif until.radius is not None:
            self._proofs_needed = max(int(can_fail.sum()), 1)
        self._certifier = JudgedCertifier(session, until.radius) if self._proofs_needed else None

    def is_reached(self) -> bool:
        """Return whether all aims hold. It also lets the proofs catch up with their share."""
        proved, certifier, budget = 0, self._certifier, self._session.budget
        if certifier is not None:
            proved = int(certifier.proved.sum())
            # More proofs are useless once there are enough, or can no longer be enough.
            certifier.open &= proved < self._proofs_needed <= proved + certifier.open.sum()
            open_before = certifier.open.sum()
            while self._proof_work <= PROOF_SHARE * budget.work and not budget.expired:
                if not self.prove_one_step() or certifier.open.sum() < open_before:
                    break
        return proved >= self._proofs_needed and self._is_covered()

    def prove_one_step(self) -> bool:
        """Work on the proofs, and return False if none is left to try."""
        certifier, budget = self._certifier, self._session.budget
        if certifier is None or not certifier.open.any():
            return False
        work_before = budget.work
        next(certifier.steps, None)
        self._proof_work += budget.work - work_before
        return True

    def _is_covered(self) -> bool:
        least = self._until.coverage
        return least is None or all(
            100 * coverage.covered.count() >= least * (total - coverage.unreachable.count())
            for coverage in self._session.coverages
            if (total := coverage.criterion.total)
        )
