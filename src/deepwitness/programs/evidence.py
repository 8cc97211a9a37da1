"""From marks to an account: which requirement is covered by what, and which cannot be."""

from collections.abc import Sequence, Set

from deepwitness.programs.program import Program
from deepwitness.programs.runtime.recorder import UNTESTED, Mark
from deepwitness.programs.suite import Account, Entry

STRUCTURE, EXPLORATION = "structure", "exploration"


def accounts(
    program: Program, runs: Sequence[Set[Mark]], complete: Set[Mark] | None = None
) -> list[Account]:
    """`runs` has the marks of each case. `complete` has all that any arguments can give."""
    seen, found = set[Mark]().union(*runs), []
    first = {mark: case for case, marks in reversed(list(enumerate(runs, 1))) for mark in marks}
    for key, requirements in program.requirements(seen).items():
        entries = []
        for own in requirements:
            unit, line = program.place(own)
            ways = (
                [min(map(first.__getitem__, side & seen), default=0) for side in way]
                for way in own.ways
            )
            cases = min((sorted(set(way)) for way in ways if all(way)), default=[])
            explored = complete is not None and not own.met(complete)
            proof = (
                None
                if cases
                else STRUCTURE
                if program.is_impossible(own)
                else EXPLORATION
                if explored
                else None
            )
            entries.append(Entry(unit.file.name, unit.name, line, own.text, tuple(cases), proof))
        choice = program.criteria[key]
        found.append(Account(key, choice.text, choice.parameters, entries))
    return found


def notes(program: Program, seen: Set[Mark]) -> list[str]:
    return program.notes + [
        "Some results of `and` or `or` were objects with a truth of their own, which Python did "
        "not "
        "ask for. Those evaluations do not count."
    ] * (UNTESTED in seen)
