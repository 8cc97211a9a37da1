"""Logic criteria (Ammann and Offutt, Introduction to Software Testing).

A predicate is a Boolean expression, and its clauses are the operands of its `and`, `or` and `not`.
The major clause is the one that a requirement is about. It is active, or determines the predicate,
if changing it alone would change the predicate's value.

Each row of a predicate's truth table has a *mark*: a number that a run records when it takes that
row. A requirement lists the *ways* to meet it, each of which is one or two sets of marks.
"""

from collections.abc import Iterator, Sequence
from itertools import product

from deepwitness.programs.criteria import criterion
from deepwitness.programs.requirements import Requirement
from deepwitness.programs.truth_tables import Row, Table, marks

BOTH = True, False
Pair = tuple[Sequence[Row], Sequence[Row]]
"""The rows with the major clause true, and the rows with it false, that may be paired."""


def _word(truth: bool) -> str:
    return str(truth).lower()


def _single(table: Table, text: str, rows: Sequence[Row]) -> Requirement:
    """Return a requirement that any one of these rows of the truth table meets."""
    example = f", as in {table.pattern(rows[0])}" if rows and len(table.clauses) > 1 else ""
    return Requirement(text + example, [(marks(rows),)] if rows else [])


def _pair(table: Table, major: int, role: str, pairs: Sequence[Pair]) -> Iterator[Requirement]:
    """Yield the requirements that the clause is true and false. Only a whole pair meets them."""
    pairs = [pair for pair in pairs if all(pair)]
    ways = [(marks(true), marks(false)) for true, false in pairs]
    example = ""
    if pairs and len(table.clauses) > 1:
        true, false = pairs[0]
        example = f" such as {table.pattern(true[0])} and {table.pattern(false[0])}"
    for truth in BOTH:
        yield Requirement(f"`{table.clauses[major]}` {_word(truth)}, in {role}{example}", ways)


@criterion("predicate", on="logic")
def predicate(table: Table) -> Iterator[Requirement]:
    """Every predicate is true, and false."""
    for truth in BOTH:
        rows = [row for row in table.rows if row.outcome is truth]
        yield _single(table, f"`{table.text}` {_word(truth)}", rows)


@criterion("clause", on="logic")
def clause(table: Table) -> Iterator[Requirement]:
    """Every clause is true, and false."""
    for (major, text), truth in product(table.clauses.items(), BOTH):
        yield _single(table, f"`{text}` {_word(truth)}", table.where(major, truth))


@criterion("combinatorial", on="logic")
def combinatorial(table: Table) -> Iterator[Requirement]:
    """Every combination of a predicate's clauses. In code: every way to evaluate it."""
    for row in table.rows:
        yield Requirement(f"`{table.text}` as {table.pattern(row)}", [(marks([row]),)])


@criterion("gacc", on="logic")
def gacc(table: Table) -> Iterator[Requirement]:
    """General active clauses: each is true, and false, while it determines the predicate."""
    for (major, text), truth in product(table.clauses.items(), BOTH):
        yield _single(table, f"`{text}` {_word(truth)} and active", table.active(major, truth))


@criterion("cacc", on="logic")
def cacc(table: Table) -> Iterator[Requirement]:
    """Correlated active clauses: as `gacc`, and the two tests give the predicate both values."""
    for major in table.clauses:
        true, false = (table.active(major, truth) for truth in BOTH)
        pairs = [
            ([r for r in true if r.outcome is value], [r for r in false if r.outcome is not value])
            for value in BOTH
        ]
        yield from _pair(table, major, "an independence pair", pairs)


@criterion("mcdc", on="logic")
def mcdc(table: Table) -> Iterator[Requirement]:
    """Masking MC/DC, which is `cacc`."""
    return cacc(table)


@criterion("racc", on="logic")
def racc(table: Table) -> Iterator[Requirement]:
    """Restricted active clauses: the two tests differ in no other clause. Unique-cause MC/DC."""
    for major in table.clauses:
        pairs = [([a], [b]) for a, b in table.neighbour_rows(major) if a.outcome != b.outcome]
        yield from _pair(table, major, "an independence pair", pairs)


@criterion("gicc", on="logic")
def gicc(table: Table) -> Iterator[Requirement]:
    """General inactive clauses: each is true and false, with the predicate true and false, while it
    does not determine that."""
    for (major, text), outcome, truth in product(table.clauses.items(), BOTH, BOTH):
        rows = [row for row in table.inactive(major, truth) if row.outcome is outcome]
        words = f"`{text}` {_word(truth)} and inactive, with the predicate {_word(outcome)}"
        yield _single(table, words, rows)


@criterion("ricc", on="logic")
def ricc(table: Table) -> Iterator[Requirement]:
    """Restricted inactive clauses: as `gicc`, and the two tests differ in no other clause."""
    for major in table.clauses:
        neighbours = list(table.neighbour_rows(major))
        for outcome in BOTH:
            pairs = [([a], [b]) for a, b in neighbours if a.outcome is b.outcome is outcome]
            yield from _pair(
                table, major, f"a pair that leaves the predicate {_word(outcome)}", pairs
            )
