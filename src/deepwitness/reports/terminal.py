"""What a person sees in the terminal."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from deepwitness.core.arrays import shape_text
from deepwitness.core.budget import Budget
from deepwitness.core.criterion import CoverageState
from deepwitness.core.results import (
    AttackResult,
    AuditResult,
    CombineResult,
    Coverage,
    CoverResult,
    HardenResult,
    InspectResult,
    ListResult,
    RadiusResult,
    ReplayResult,
    SelectResult,
    Tally,
    TestResult,
    VerifyResult,
)
from deepwitness.reports import attacks, audit, proofs, wording
from deepwitness.reports.digest import Stored
from deepwitness.reports.lines import Lines, table_of
from deepwitness.suite.reader import Suite

PROBLEMS_SHOWN = 20
FEATURES_SHOWN = 12
MISSING_SHOWN = 3
ROWS_SHOWN = 20
CHANGES_SHOWN = 5


class Terminal(Lines):
    """For the results about networks."""

    def setup(self, description: dict[str, Any], region: dict[str, Any] | None = None) -> None:
        data = description["data"]
        self.line("Data", f"{data['name']}: {wording.accuracy(data['correct'], data['inputs'])}")
        self.line("Model", description["model"]["name"])
        if data.get("medium") != "text":
            self.line("Range", wording.valid_range(data["range"]))
        if region is not None:
            self.line("Region", wording.region(region))
            if description["oracle"]["name"] != "robustness":
                self.line("Oracle", f"A test fails if {description['oracle']['statement']}.")
        self.notes(description["notes"])

    @contextmanager
    def progress(self) -> Iterator[Callable[[Budget, list[CoverageState], int | None], None]]:
        """A bar on standard error, if that is a terminal. Yields the function that moves it."""
        console = Console(stderr=True)
        columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
        hidden = not (self._verbose and console.is_terminal)
        with Progress(
            *columns, console=console, transient=True, disable=hidden, refresh_per_second=4
        ) as bar:
            task = bar.add_task("starting", total=1)

            def watch(budget: Budget, coverages: list[CoverageState], failures: int | None) -> None:
                if hidden:
                    return
                parts = [
                    f"{wording.percent(coverage.covered.count(), total)} covered"
                    for coverage in coverages[:1]
                    if (total := coverage.criterion.total)
                ]
                parts += [] if failures is None else [wording.count(failures, "failure")]
                share = budget.share_spent
                if budget.seeds_attacked is not None:
                    done, seeds = budget.seeds_attacked
                    share = done / max(seeds, 1)
                    parts.insert(0, f"first round: {done:,} of {wording.count(seeds, 'seed')}")
                bar.update(task, completed=share, description=", ".join(parts))

            yield watch

    def run(self, result: Stored, further: Sequence[str] = ()) -> None:
        if not self._verbose:
            return  # A quiet console would still lay out each table.
        if isinstance(result, VerifyResult | RadiusResult):
            self._proofs(result)
            return
        if isinstance(result, AttackResult):
            self._attack(result)
        for key, coverage in () if isinstance(result, AttackResult) else result.criteria.items():
            self._console.print()
            if coverage.total is not None:
                self._console.print(_coverage_table(coverage))
                self._console.print()
            self.line(f"{key} ", wording.coverage(coverage), "bold")
            if coverage.missing and not isinstance(result, TestResult | AuditResult):
                step = -(-len(coverage.missing) // MISSING_SHOWN)
                self.line("Missing", f"such as {'; '.join(coverage.missing[::step])}")
        if isinstance(result, TestResult):
            self.line("Failures", wording.failures(result), "bold")
            if result.misclassified_seeds:
                self.line("Apart", wording.misclassified(result.misclassified_seeds))
            if result.robust_seeds:
                self.line("Robust", f"{wording.count(len(result.robust_seeds), 'seed')} proved.")
            if result.valid:
                self.line("Valid", wording.validity(result), "bold")
            for relation in result.relations:
                self.line("Relation", relation)
            self.line("Stopped", wording.stop(result))
        elif isinstance(result, AuditResult):
            self._audit(result)
        elif isinstance(result, CombineResult):
            failing = wording.count(result.failures, "failing test")
            self.line("Failures", f"{failing} ({result.distinct_failures:,} distinct)", "bold")
        elif isinstance(result, CoverResult) and result.stop_reason != "complete":
            self.line("Stopped", f"Interrupted after {wording.count(result.inputs, 'input')}.")
        self.notes(result.notes)
        self.line("Suite", f"{result.suite} ({wording.count(result.tests, 'test')})")
        self.line(
            "Report", f"{result.report}{f', beside {wording.listed(further, 3)}' * bool(further)}"
        )
        for gate in result.missed_gates:
            self.line("Missed", gate, "bold red")
        for gate in result.undecided_gates:
            self.line("Undecided", gate, "bold yellow")

    def _proofs(self, result: VerifyResult | RadiusResult) -> None:
        if found := proofs.table(result):
            table = table_of([], found[0])
            for row in found[1][:ROWS_SHOWN]:
                table.add_row(*row)
            self._console.print()
            self._console.print(table)
            if len(found[1]) > ROWS_SHOWN:
                self.line("", f"The report and --json have all {len(found[1]):,} rows.")
        self._console.print()
        for place, (label, text) in enumerate(proofs.sentences(result)):
            self.line(label, text, None if place else "bold")
        self.notes(result.notes)
        self.line("Suite", result.suite)
        self.line("Report", result.report)

    def _attack(self, result: AttackResult) -> None:
        broken = table_of(["broken by"], ["inputs", "median distance", "median queries"])
        for row in attacks.by_attack(result):
            broken.add_row(*row)
        curve = table_of([], ["radius", "unbroken", "share"])
        for radius, number in result.curve:
            curve.add_row(
                f"{radius:.4g}", f"{number:,}", wording.percent(int(number), result.inputs)
            )
        for table in (broken, curve) if result.breaks else ():
            self._console.print()
            self._console.print(table)
        self._console.print()
        self.line("Robust", attacks.robustness(result), "bold")
        if result.robust:
            self.line("Unbroken", attacks.evidence(result))
        for own in result.universal:
            self.line("Universal", attacks.universal(own))
        for key, coverage in result.criteria.items():
            self.line(f"{key} ", wording.coverage(coverage))
        self.line("Stopped", attacks.stop(result))

    def _audit(self, result: AuditResult) -> None:
        with Suite(result.suite) as suite:
            answers = audit.answers(suite, result)
        for own in answers:
            self._console.print()
            self.line(own.label, own.headline, "bold")
            for detail in own.details:
                self.line("", detail)
        self._console.print()
        self.line("Stopped", audit.stop(result))

    def hardening(self, result: HardenResult) -> None:
        table = table_of(["held-out data"], ["inputs", "before", "after"])
        for title, key in (
            ("correct",) * 2,
            ("unbroken", "robust"),
            ("proved by intervals", "proved"),
        ):
            whole = result.after.inputs if key == "correct" else result.after.attacked
            shares = (
                wording.percent(getattr(own, key), whole) for own in (result.before, result.after)
            )
            table.add_row(title, f"{whole:,}", *shares)
        self.table(table)
        steps = wording.count(result.steps, "step")
        self.line("Trained", f"by {result.method}, for {steps} in {result.training_seconds:.1f} s")
        self.notes(result.notes)
        self.line("Model", result.model, "bold")
        self.line("Suites", f"{result.before.suite} and {result.after.suite}")

    def inspection(self, result: InspectResult, of_text: bool) -> None:
        if result.inputs is not None:
            self.line("Data", wording.accuracy(result.correct, result.inputs))
        if result.inputs is not None and not of_text:
            self.line("Range", wording.valid_range(result.range))
        self.line("Model", f"{result.kind}, fingerprint {result.fingerprint[:16]}")
        self.line("Input", "text" if of_text else shape_text(tuple(result.input_shape)))
        if result.features:
            self.line("Features", wording.listed(result.features, FEATURES_SHOWN))
        outputs = f"{result.classes} classes, as {result.output}"
        if result.task == "regression":
            outputs = f"{wording.count(result.classes, 'value')} of a regression"
        elif result.task == "unknown":
            outputs = "values whose task is not clear"
        self.line("Output", outputs)
        self.line("Mode", f"inference, {'deterministic' if result.deterministic else 'random'}")
        self.line("Offers", ", ".join(result.offers))
        if "activations" in result.offers:
            self.line("Import", f"within {result.import_difference:.1g} of the original")
        self.notes(result.notes)
        if "activations" not in result.offers:
            return
        table = table_of(["layer", "in the model"], ["shape", "neurons"])
        for layer in result.layers:
            table.add_row(
                layer.name, layer.source, shape_text(tuple(layer.shape)), f"{layer.neurons:,}"
            )
        table.add_row("all", "", "", f"{result.neurons:,}", style="bold")
        self._console.print()
        self._console.print(table)

    def selection(self, result: SelectResult) -> None:
        self.notes(result.notes)
        if result.scores:
            table = table_of([], ["rank", "row", "added" if result.by == "coverage" else result.by])
            for rank, row in enumerate(result.rows[:ROWS_SHOWN]):
                table.add_row(str(rank + 1), str(row), f"{result.scores[rank]:.6g}")
            self.table(table)
        chosen = f"{len(result.rows):,} of {wording.count(result.inputs, 'input')}"
        self.line(
            "Selected", chosen if result.scores else f"{chosen}, with the same coverage", "bold"
        )
        if result.errors is not None:
            self.line(
                "Errors",
                f"They hold {result.errors_selected:,} of the {result.errors:,} that fail.",
            )
        if result.out is not None:
            self.line("Written", result.out)
        elif len(result.rows) > ROWS_SHOWN or not result.scores:
            self.line("Note", "--json lists all rows, and --out writes the inputs.")

    def listing(self, result: ListResult) -> None:
        kinds = {
            "criterion": result.criteria,
            "generator": result.generators,
            "attack": result.attacks,
            "oracle": result.oracles,
            "validity filter": result.filters,
            "risk": result.risks,
            "criterion for code": result.code_criteria,
        }
        for kind, methods in kinds.items():
            table = table_of([kind, "parameters", "what it is"], [])
            for name, method in methods.items():
                parameters = "\n".join(f"{key}={value}" for key, value in method.parameters.items())
                table.add_row(name, Text(parameters), method.summary.replace("`", ""))
            self._console.print(table)
            self._console.print()

    def replay(self, result: ReplayResult, subject: str = "model") -> None:
        self.line(
            subject.title(), "the suite's own" if result.same_model else "not the suite's own"
        )
        self.line(
            "Tests",
            f"{result.tests:,} run again: {result.fixed:,} fixed, "
            f"{result.still_failing:,} still failing, {result.newly_failing:,} newly failing",
        )
        if result.cases and (len(result.cases) == 1 or not result.same_model):
            self._changes(result)
        for problem in result.problems[:PROBLEMS_SHOWN]:
            self.line("Problem", problem, "red")
        if len(result.problems) > PROBLEMS_SHOWN:
            self.line("Problem", f"and {len(result.problems) - PROBLEMS_SHOWN:,} more", "red")
        if result.same_model:
            verdict = "the suite's record " + ("holds" if result.passed else "does not hold")
        elif result.problems:
            verdict = "this model is useless on the seeds, so no failure counts as fixed"
        else:
            verdict = "no test fails" if result.passed else f"tests fail on this {subject}"
        self.line("Passed" if result.passed else "Failed", verdict, "bold")

    def _changes(self, result: ReplayResult) -> None:
        table = table_of(["state", "case", "row", "expected", "now"], [])
        for state in ("newly failing", "still failing", "fixed", "passing"):
            cases = [own for own in result.cases if own.state == state]
            for own in cases[:CHANGES_SHOWN]:
                table.add_row(
                    state,
                    str(own.case),
                    "" if own.row is None else str(own.row),
                    own.expected,
                    own.observed,
                )
            if len(cases) > CHANGES_SHOWN:
                table.add_row(f"  and {len(cases) - CHANGES_SHOWN:,} more", style="dim")
        self.table(table)


def _coverage_table(coverage: Coverage) -> Table:
    def cells(tally: Tally) -> list[str]:
        counts = tally.total, tally.covered, tally.unreachable, tally.open
        return [*(f"{number:,}" for number in counts), wording.percent(tally.covered, tally.total)]

    table = table_of(["layer"], ["total", "covered", "unreachable", "open", "coverage"])
    for name, tally in coverage.layers.items():
        table.add_row(name, *cells(tally))
    table.add_row("all", *cells(coverage), style="bold")
    return table
