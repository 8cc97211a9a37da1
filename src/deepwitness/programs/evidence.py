"""Deciding the state of each requirement from the marks that the tests have recorded.

A mark stands for one thing that a run did, such as taking a branch.
"""

from collections.abc import Sequence, Set

from deepwitness.programs.program import Program
from deepwitness.programs.requirements import Requirement
from deepwitness.programs.runtime.recorder import UNTESTED, Mark
from deepwitness.programs.suite import CriterionRecord, Entry

STRUCTURE = "structure"
"""The proof by a contradiction in a predicate's Boolean structure."""
EXPLORATION = "exploration"
"""The proof by running every path that any arguments can take."""


def criterion_records(
    program: Program, test_marks: Sequence[Set[Mark]], reachable: Set[Mark] | None = None
) -> list[CriterionRecord]:
    """Return each criterion's requirements, with the tests that cover them or their proofs.

    `test_marks` holds the marks of each test. `reachable` holds every mark that any arguments can
    give, if a search has run all paths.
    """
    first_case: dict[Mark, int] = {}
    for case, marks in enumerate(test_marks, 1):
        for mark in marks:
            first_case.setdefault(mark, case)
    seen = set(first_case)

    def entry(requirement: Requirement) -> Entry:
        unit, line = program.location_of(requirement)
        # Each way to meet it needs a mark from each of its sets. Find the first case that has one,
        # or 0 if none has.
        ways = (
            [min((first_case[mark] for mark in marks & seen), default=0) for marks in way]
            for way in requirement.ways
        )
        cases = min((sorted(set(way)) for way in ways if all(way)), default=[])
        proof = None
        if not cases and program.is_impossible(requirement):
            proof = STRUCTURE
        elif not cases and reachable is not None and not requirement.is_met(reachable):
            proof = EXPLORATION
        return Entry(unit.file.name, unit.name, line, requirement.text, tuple(cases), proof)

    records = []
    for key, requirements in program.requirements(seen).items():
        choice, entries = program.criteria[key], list(map(entry, requirements))
        records.append(CriterionRecord(key, choice.text, choice.parameters, entries))
    return records


def notes(program: Program, seen: Set[Mark]) -> list[str]:
    """Return the notes on what could not be measured."""
    if UNTESTED not in seen:
        return list(program.notes)
    return [
        *program.notes,
        "Some results of `and` or `or` were objects whose truth only their own code can tell, and "
        "Python did not test them. Those evaluations do not count.",
    ]
