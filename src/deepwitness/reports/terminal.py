"""The progress and the results of the commands about networks, as the terminal shows them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.table import Table
from rich.text import Text

from deepwitness.core.arrays import shape_text
from deepwitness.core.budget import Budget
from deepwitness.core.criterion import CoverageState
from deepwitness.core.progress import Bar, Count
from deepwitness.core.results.attack import AttackResult
from deepwitness.core.results.audit import AuditResult
from deepwitness.core.results.coverage import CombineResult, Coverage, CoverResult, Tally
from deepwitness.core.results.generation import TestResult
from deepwitness.core.results.hardening import HardenResult
from deepwitness.core.results.inspection import InspectResult, ListResult
from deepwitness.core.results.suites import ReplayResult, SelectResult
from deepwitness.reports import attacks, digest, measures, mildest, wording
from deepwitness.reports.lines import Lines, table_of
from deepwitness.reports.proof_verdicts import bounds_table
from deepwitness.reports.region_text import RegionText
from deepwitness.reports.verdict import cut_short
from deepwitness.suite.reader import Suite

PROBLEMS_SHOWN = 20
FEATURES_SHOWN = 12
MISSING_SHOWN = 3
ROWS_SHOWN = 20
CHANGES_SHOWN = 5


class Terminal(Lines):
    """Prints each kind of result about a network, if it is `verbose`."""

    def setup(
        self,
        description: dict[str, Any],
        region: dict[str, Any] | None = None,
        radius_text: str | None = None,
    ) -> None:
        """Print what a run is about to test, from the records that its suite will store."""
        data = description["data"]
        accuracy = wording.accuracy(data["correct"], data["inputs"], data.get("metrics"))
        self.line("Data", f"{data['name']}: {accuracy}")
        self.line("Model", description["model"]["name"])
        if data.get("medium") != "text":
            self.line("Range", wording.valid_range(data["range"]))
        if region is not None:
            self.line("Region", wording.region(region, radius_text))
            if description["oracle"]["name"] != "robustness":
                self.line("Oracle", f"A test fails if {description['oracle']['statement']}.")
        self.notes(description["notes"])

    @contextmanager
    def progress(
        self, unit: str = "steps"
    ) -> Iterator[Callable[[Budget, list[CoverageState], int | None], None]]:
        """Yield the function that moves a bar. `unit` says what a budget's steps are."""
        with Bar() as bar:

            def move(budget: Budget, coverages: list[CoverageState], failures: int | None) -> None:
                if bar.is_hidden or not self._verbose:
                    return
                figures, share, left = [], budget.share_spent, budget.remaining
                if coverages and (total := coverages[0].criterion.total):
                    covered = coverages[0].covered.count()
                    figures.append(f"{wording.percent(covered, total)} covered")
                if failures is not None:
                    figures.append(wording.count(failures, "failure"))
                count = budget.count or Count("done", budget.steps, budget.max_steps, unit)
                if count.total is None and share:  # A limit on steps may come first.
                    left = min(left, budget.elapsed * (1 - share) / share)
                bar.move(count, left, share, figures)

            yield move

    def run(self, result: digest.Stored, further: Sequence[str] = ()) -> None:
        """Print the result of a finished suite. `further` names the reports beside the HTML one."""
        if not self._verbose:
            return  # A quiet console would still lay out each table.
        if not isinstance(result, digest.Proofs | AttackResult):
            self._coverage(result.criteria, not isinstance(result, TestResult | AuditResult))
        if isinstance(result, CoverResult | CombineResult):
            for key, statistic in result.measures.items():
                heads, rows = measures.table(key, statistic)
                self.table(table_of(heads[:1], heads[1:], rows))
                self.line(f"{key} ", measures.phrase(statistic), "bold")
        if isinstance(result, CoverResult):
            for sentence in cut_short(result.stop_reason):
                self.line("Stopped", f"{sentence} It ran {wording.count(result.inputs, 'input')}.")
        else:
            with Suite(result.suite) as suite:
                if isinstance(result, digest.Proofs):
                    self._bounds(suite, result)
                if isinstance(result, AttackResult):
                    self._attack(suite, result)
                if isinstance(result, TestResult) and result.mildest:
                    self._mildest(result)
                self._verdict(suite, result)
        self.notes(result.notes)
        if isinstance(result, digest.Proofs):
            self.line("Suite", result.suite)
            self.line("Report", result.report)
            return
        self.line("Suite", f"{result.suite} ({wording.count(result.tests, 'test')})")
        others = f", beside {', '.join(further)}" if further else ""
        self.line("Report", f"{result.report}{others}")
        for gate in result.missed_gates:
            self.line("Missed", gate, "bold red")
        for gate in result.undecided_gates:
            self.line("Undecided", gate, "bold yellow")

    def _verdict(self, suite: Suite, result: digest.Stored) -> None:
        verdict = digest.verdict_of(suite, result)
        self._console.print()
        self.line("Verdict", verdict.headline, "bold")
        if verdict.explanation:
            self.line("", verdict.explanation)
        for label, answer in verdict.answers.items():
            self.line(label, f"{answer.headline}.", "bold")
            for detail in answer.details:
                self.line("", detail)
        self._console.print()
        for label, text in digest.further_figures(suite, result):
            self.line(label, text)

    def _coverage(self, criteria: dict[str, Coverage], show_missing: bool) -> None:
        for key, coverage in criteria.items():
            if coverage.total is None:
                self._console.print()
            else:
                self.table(_coverage_table(coverage))
            self.line(f"{key} ", wording.coverage(coverage), "bold")
            if coverage.missing and show_missing:
                stride = math.ceil(len(coverage.missing) / MISSING_SHOWN)
                self.line("Missing", f"such as {'; '.join(coverage.missing[::stride])}")

    def _bounds(self, suite: Suite, result: digest.Proofs) -> None:
        if bounds := bounds_table(suite, result):
            heads, rows = bounds
            self._console.print()
            self._console.print(table_of([], heads, rows[:ROWS_SHOWN]))
            if len(rows) > ROWS_SHOWN:
                self.line("", f"The report and --json have all {len(rows):,} rows.")

    def _mildest(self, result: TestResult) -> None:
        rows = mildest.table_rows(result.mildest)
        self.table(table_of(mildest.HEADS[:-1], mildest.HEADS[-1:], rows[:ROWS_SHOWN]))
        if len(rows) > ROWS_SHOWN:
            self.line("", f"--json has all {len(rows):,} failing inputs.")

    def _attack(self, suite: Suite, result: AttackResult) -> None:
        if not result.breaks:
            return
        figures = ["inputs", "median distance", "median queries"]
        self.table(table_of(["broken by"], figures, attacks.by_attack(suite, result)))
        if similarity := attacks.similarity(result):
            self.line("", similarity)
        region = RegionText.of(suite)
        curve = table_of([], [region.radius_name, "robust at most", "share"])
        for radius, at_most in result.curve:
            share = wording.percent(int(at_most), result.inputs)
            curve.add_row(region.distance(radius), f"{at_most:,}", share)
        self._console.print(curve)

    def hardening(self, result: HardenResult) -> None:
        before, after = result.before, result.after
        table = table_of(["held-out data"], ["inputs", "before", "after"])
        rows = [
            ("correct", after.inputs, (before.correct, after.correct)),
            ("unbroken", after.attacked, (before.withstood, after.withstood)),
            ("proved by intervals", after.attacked, (before.proved, after.proved)),
        ]
        if before.unattacked or after.unattacked:
            rows.append(("not attacked", after.attacked, (before.unattacked, after.unattacked)))
        for title, inputs, counts in rows:
            table.add_row(title, f"{inputs:,}", *(wording.percent(n, inputs) for n in counts))
        self.table(table)
        steps = wording.count(result.steps, "step")
        self.line("Trained", f"by {result.method}, for {steps} in {result.training_seconds:.1f} s")
        self.notes(result.notes)
        self.line("Model", result.model, "bold")
        self.line("Suites", f"{before.suite} and {after.suite}")

    def inspection(self, result: InspectResult, of_text: bool) -> None:
        if result.inputs is not None:
            self.line("Data", wording.accuracy(result.correct, result.inputs, result.metrics))
            if not of_text:
                self.line("Range", wording.valid_range(result.range))
        self.line("Model", f"{result.kind}, fingerprint {result.fingerprint[:16]}")
        self.line("Input", "text" if of_text else shape_text(tuple(result.input_shape)))
        if result.features:
            self.line("Features", wording.listed(result.features, FEATURES_SHOWN))
        self.line("Output", _outputs_text(result))
        self.line("Mode", f"inference, {'deterministic' if result.deterministic else 'random'}")
        self.line("Offers", ", ".join(result.offers))
        if "activations" in result.offers:
            self.line("Import", f"within {result.import_difference:.1g} of the original model")
        self.notes(result.notes)
        if "activations" not in result.offers:
            return
        table = table_of(["layer", "in the model"], ["shape", "neurons"])
        for layer in result.layers:
            shape = shape_text(tuple(layer.shape))
            table.add_row(layer.name, layer.source, shape, f"{layer.neurons:,}")
        table.add_row("all", "", "", f"{result.neurons:,}", style="bold")
        self._console.print()
        self._console.print(table)

    def selection(self, result: SelectResult) -> None:
        self.notes(result.notes)
        chosen = f"{len(result.rows):,} of {wording.count(result.inputs, 'input')}"
        if result.scores:
            table = table_of([], ["rank", "row", "added" if result.by == "coverage" else result.by])
            for index, row in enumerate(result.rows[:ROWS_SHOWN]):
                table.add_row(str(index + 1), str(row), f"{result.scores[index]:.6g}")
            self.table(table)
        else:
            chosen += ", with the same coverage"
        self.line("Selected", chosen, "bold")
        if result.errors is not None:
            errors = f"{result.errors_selected:,} of the {result.errors:,}"
            self.line("Errors", f"They include {errors} inputs that the model gets wrong.")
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
            "condition": result.conditions,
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
        """Print the result of a replay, whose `subject` is "model" or "code"."""
        relation = "the one" if result.same_model else "not the one"
        self.line(subject.title(), f"{relation} that the suite was made with")
        self.line("Tests", _replay_counts(result))
        if result.stress:
            self.line("Stress", _replay_counts(result.stress))
        if result.proofs_checked or result.proofs_proved_again:
            checked = f"{result.proofs_checked:,} verified by the checker"
            self.line("Proofs", f"{checked}, {result.proofs_proved_again:,} proved again")
        if result.cases and (len(result.cases) == 1 or not result.same_model):
            self.table(_changes_table(result))
        self.notes(result.notes)
        for problem in result.problems[:PROBLEMS_SHOWN]:
            self.line("Problem", problem, "red")
        if len(result.problems) > PROBLEMS_SHOWN:
            self.line("Problem", f"and {len(result.problems) - PROBLEMS_SHOWN:,} more", "red")
        if result.needs_data:
            self.line("Undecided", "what was run is in order, and the rest needs the data", "bold")
            return
        if result.same_model:
            verdict = "the suite's record " + ("holds" if result.passed else "does not hold")
            if result.passed and result.seeds_left_out:
                verdict += " for the cases that were run"
        elif result.problems:
            verdict = "this model is useless on the seeds, so no failure counts as fixed"
        else:
            verdict = "no test fails" if result.passed else f"tests fail on this {subject}"
            if result.passed and result.stress and not result.stress.passed:
                verdict += (
                    ", other than under natural conditions. To hold a model to those too, replay "
                    "the audit's folder `stress`"
                )
        self.line("Passed" if result.passed else "Failed", verdict, "bold")


def _replay_counts(result: ReplayResult) -> str:
    return (
        f"{result.tests:,} run again: {result.fixed:,} fixed, "
        f"{result.still_failing:,} still failing, {result.newly_failing:,} newly failing"
    )


def _outputs_text(result: InspectResult) -> str:
    if result.task in ("multi-class", "binary"):
        return f"{result.classes} classes, as {result.output}"
    if result.task == "regression":
        return f"{wording.count(result.classes, 'value')} of a regression"
    if result.task == "unknown":
        return "values whose task is not clear"
    return f"those of the task {result.task}"


def _changes_table(result: ReplayResult) -> Table:
    table = table_of(["state", "case", "row", "expected", "now"], [])
    for state in ("newly failing", "still failing", "fixed", "passing"):
        cases = [case for case in result.cases if case.state == state]
        for case in cases[:CHANGES_SHOWN]:
            row = "" if case.row is None else str(case.row)
            table.add_row(state, str(case.case), row, case.expected, case.observed)
        if len(cases) > CHANGES_SHOWN:
            table.add_row(f"  and {len(cases) - CHANGES_SHOWN:,} more", style="dim")
    return table


def _coverage_table(coverage: Coverage) -> Table:
    def cells(tally: Tally) -> list[str]:
        counts = tally.total, tally.covered, tally.unreachable, tally.open
        return [*(f"{number:,}" for number in counts), wording.percent(tally.covered, tally.total)]

    table = table_of(["layer"], ["total", "covered", "unreachable", "open", "coverage"])
    for name, tally in coverage.layers.items():
        table.add_row(name, *cells(tally))
    table.add_row("all", *cells(coverage), style="bold")
    return table
