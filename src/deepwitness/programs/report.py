"""A suite about Python code: as a result, in the terminal, and in the formats of reports."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from deepwitness.core.results import Coverage, Tally
from deepwitness.options.runtime import FailureGate
from deepwitness.programs.results import CodeResult, Finding, Mutant, MutateResult
from deepwitness.programs.suite import Entry, ProgramSuite
from deepwitness.reports import documents, wording
from deepwitness.reports.documents import FAILED, PASSED
from deepwitness.reports.gates import gate_rows, missed_gates
from deepwitness.reports.lines import Lines, table_of

MISSING_LISTED = 20
"""For each function."""
SHOWN = 12
MUTANT_STATES = {"covered": "killed", "open": "survived", "unreachable": "equivalent"}
STOP_REASONS = wording.STOP_REASONS | {
    "complete": "every path had been run",
    "exhausted": "nothing was left to try",
}


def summarise(suite: ProgramSuite) -> CodeResult:
    record = suite.record
    criteria = {own.key: _coverage(own.entries) for own in record.accounts}
    findings = [
        Finding(case=id_, call=own.text, kind=own.failure, message=own.message, line=own.line)
        for id_, own in enumerate(record.tests, 1)
        if own.failure
    ]
    missed = missed_gates(criteria, len(findings), suite.settings)
    if suite.command == "code cover":
        missed += [f"the command failed: {own.message}" for own in findings]
    undecided = []
    if (most := FailureGate.of(suite.settings).max_failures) is not None and not record.tests:
        undecided.append(f"no test was run, so --max-failures {most} is not shown")
    written = suite.settings.get("test_file")
    result = CodeResult(
        criteria=criteria,
        tests=len(record.tests),
        failures=len(findings),
        findings=findings,
        stop_reason=record.stop_reason,
        steps=record.steps,
        search_seconds=record.seconds,
        passed=not missed and not undecided,
        missed_gates=missed,
        undecided_gates=undecided,
        notes=record.notes,
        suite=suite.file.parent,
        report=documents.report_file(suite.file),
        test_file=written and suite.file.parent / written,
    )
    if suite.command != "code mutate":
        return result
    mutants = [
        Mutant(
            file=own.file,
            function=own.function,
            line=own.line,
            change=own.text.partition(": ")[2],
            state=MUTANT_STATES[own.state],
            test=record.tests[own.killer - 1].text if own.killer else None,
        )
        for own in record.accounts[0].entries
    ]
    counts: dict[str, Any] = {
        state: sum(own.state == state for own in mutants) for state in MUTANT_STATES.values()
    }
    return MutateResult(**vars(result), **counts, mutants=mutants)


def write_report(suite: ProgramSuite, file: Path | None = None) -> Path:
    return documents.write(
        suite, summarise(suite), {".html": _html, ".xml": _junit, ".md": _markdown}, file
    )


def lines(suite: ProgramSuite, result: CodeResult) -> list[tuple[str, str]]:
    if isinstance(result, MutateResult):
        aimed = sum(own.test is not None for own in result.mutants)
        said = f"{result.killed:,} killed, {result.survived:,} survived, "
        said += f"{result.equivalent:,} proved equivalent."
        return [("Mutants", said), ("Generated", f"Tests that kill {aimed:,} of the survivors.")]
    found = [
        (key, f"{wording.coverage(own)}." if own.total else "No requirements.")
        for key, own in result.criteria.items()
    ]
    if suite.command == "code cover":
        return found
    failures = f"{result.failures:,} different." if result.failures else "None found."
    stop = f"after {result.search_seconds:.1f} s, because {STOP_REASONS[result.stop_reason]}."
    return [*found, ("Failures", failures), ("Stopped", stop)]


def show(suite: ProgramSuite, result: CodeResult, terminal: Lines) -> None:
    if not isinstance(result, MutateResult):
        heads, *rows = _by_part(suite)
        table = table_of(heads[:1], heads[1:])
        for row in rows:
            table.add_row(*row)
        terminal.table(table)
    missing = [
        (own.key, e) for own in suite.record.accounts for e in own.entries if e.state == "open"
    ]
    most = SHOWN * (4 if isinstance(result, MutateResult) else 1)
    for key, entry in missing[:most]:
        if isinstance(result, MutateResult):
            terminal.line("Survived", f"{entry.file}, {_told(suite, entry)}")
        else:
            terminal.line("Open", f"{key} in {entry.group}, {entry.text}")
    if (more := len(missing) - most) > 0:
        terminal.line("", f"The report has {more:,} more.")
    for own in result.findings[:SHOWN]:
        terminal.line("Fails", _finding(own), "red")
    for label, text in lines(suite, result):
        terminal.line(f"{label} ", text, None if label == "Stopped" else "bold")
    terminal.notes(result.notes)
    if result.test_file:
        terminal.line("Tests", result.test_file)
    terminal.line("Report", result.report)
    for gate in result.missed_gates:
        terminal.line("Missed", gate, "bold red")
    for gate in result.undecided_gates:
        terminal.line("Undecided", gate, "bold yellow")


def _tally(entries: Iterable[Entry]) -> Tally:
    states = Counter(own.state for own in entries)
    return Tally(
        total=states.total(),
        covered=states["covered"],
        unreachable=states["unreachable"],
        open=states["open"],
    )


def _coverage(entries: Sequence[Entry]) -> Coverage:
    groups = {group: list(own) for group, own in groupby(entries, lambda entry: entry.group)}
    missing = (
        [f"{group}, {e.text}" for e in own if e.state == "open"] for group, own in groups.items()
    )
    return Coverage(
        **vars(_tally(entries)),
        layers={group: _tally(own) for group, own in groups.items()},
        missing=[text for own in missing for text in own[:MISSING_LISTED]],
    )


def _by_part(suite: ProgramSuite) -> list[list[str]]:
    """With its heads. A row for each file; or with one file, for each function."""
    accounts, part = (
        suite.record.accounts,
        "file" if len(suite.program["sources"]) > 1 else "function",
    )
    cells: dict[str, dict[str, list[Entry]]] = {}
    for own in accounts:
        for entry in own.entries:
            cells.setdefault(getattr(entry, part), {}).setdefault(own.key, []).append(entry)
    rows = [*cells.items(), ("all", {own.key: own.entries for own in accounts})]

    def cell(tally: Tally) -> str:
        ruled_out = f", {tally.unreachable:,} unreachable" * bool(tally.unreachable)
        return f"{tally.covered:,} of {tally.total:,}{ruled_out}" if tally.total else ""

    keys = [own.key for own in accounts]
    return [
        [part, *keys],
        *([name, *(cell(_tally(own.get(key, ()))) for key in keys)] for name, own in rows),
    ]


def _finding(own: Finding) -> str:
    return f"{own.call}: {own.message}{f' in line {own.line}' * bool(own.line)}"


def _told(suite: ProgramSuite, entry: Entry) -> str:
    killer = entry.killer and suite.record.tests[entry.killer - 1].text
    return f"{entry.text}; {killer} kills it" if killer else entry.text


@dataclass
class _Line:
    text: str
    states: set[str] = field(default_factory=set)
    remarks: list[tuple[str, str]] = field(default_factory=list)


def _html(suite: ProgramSuite, result: CodeResult) -> str:
    sources = suite.program["sources"]
    files = {
        name: [_Line(own) for own in text.rstrip("\n").split("\n")]
        for name, text in sources.items()
    }
    mutating = isinstance(result, MutateResult)
    for own in suite.record.accounts:
        for entry in own.entries:
            (line := files[entry.file][entry.line - 1]).states.add(entry.state)
            if entry.state != "covered":
                label = MUTANT_STATES[entry.state] if mutating else f"{entry.state}, {own.key}"
                line.remarks.append(
                    (
                        entry.state,
                        f"{label}: {_told(suite, entry).removeprefix(f'line {entry.line}: ')}",
                    )
                )
    return documents.TEMPLATES.get_template("code.html.j2").render(
        suite=suite,
        name=suite.program["name"],
        result=result,
        said=lines(suite, result),
        parts=_by_part(suite),
        files=files,
        finding=_finding,
    )


def _junit(suite: ProgramSuite, result: CodeResult) -> str:
    summary = "\n".join(f"{label}: {text}" for label, text in lines(suite, result))
    rows = [
        ("run", suite.command, FAILED if result.stop_reason == "interrupted" else PASSED, summary)
    ]
    rows += gate_rows(result.missed_gates, suite.settings, result.undecided_gates)
    rows += [
        ("tests", own.text, FAILED if own.failure else PASSED, own.message or own.expects)
        for own in suite.record.tests
    ]
    return documents.junit(suite.program["name"], rows, result.search_seconds, result.notes)


def _markdown(suite: ProgramSuite, result: CodeResult) -> str:
    said = lines(suite, result) + [("Fails", _finding(own)) for own in result.findings[:SHOWN]]
    said += [("Gate undecided", f"{gate}.") for gate in result.undecided_gates]
    title = f"{suite.command}: {suite.program['name']}"
    return documents.markdown(title, result.missed_gates, said, _by_part(suite), result.notes)
