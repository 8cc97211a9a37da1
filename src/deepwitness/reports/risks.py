"""A suite of `risk`: as a result, in the terminal, and in the formats of reports."""

from pathlib import Path

from deepwitness.core.answers import answer_text
from deepwitness.core.risk_results import Rate, RiskResult
from deepwitness.options.commands import RiskGates
from deepwitness.reports import digest, documents, gallery
from deepwitness.reports.documents import FAILED, PASSED
from deepwitness.reports.lines import Lines, table_of
from deepwitness.suite.reader import Suite

HEADS = ["", "rate", "95 % interval", "of"]
MOST_ROWS, MOST_CARDS = 30, 24


def summarise(suite: Suite) -> RiskResult:
    assert suite.risk is not None
    figures, run = dict(suite.risk), suite.runs[-1]
    rate, control = (Rate(**figures.pop(key)) for key in ("rate", "control"))
    series = {name: [Rate(**each) for each in own] for name, own in figures.pop("series").items()}
    missed = []
    if (most := RiskGates.of(run.settings).fail_over) is not None and 100 * rate.value > most:
        missed.append(f"the rate is {_percent(rate.value)} %, above --fail-over {most:g}")
    if RiskGates.of(run.settings).fail_flagged and figures["flagged"]:
        missed.append("the risk is flagged, which --fail-flagged forbids")
    return RiskResult(
        kind=run.settings["kind"],
        rate=rate,
        control=control,
        series=series,
        **figures,
        inputs=suite.data["inputs"],
        failures=len(suite.failures),
        search_seconds=run.search_seconds,
        passed=not missed,
        missed_gates=missed,
        notes=suite.notes,
        suite=suite.file.parent,
        report=documents.report_file(suite.file),
    )


def write_report(suite: Suite, file: Path | None = None) -> Path:
    formats = {".html": _html, ".xml": _junit, ".md": _markdown}
    return documents.write(suite, summarise(suite), formats, file)


def show(result: RiskResult, terminal: Lines) -> None:
    if rows := _rows(result):
        table = table_of(HEADS[:1], HEADS[1:])
        for row in rows:
            table.add_row(*row)
        terminal.table(table)
    for label, text in _lines(result):
        terminal.line(f"{label} ", text, "bold")
    terminal.notes(result.notes)
    terminal.line("Report", result.report)
    for gate in result.missed_gates:
        terminal.line("Missed", gate, "bold red")


def _percent(share: float) -> str:
    """What is neither none nor all is never rounded to that."""
    text = f"{100 * share:.1f}"
    return f"{100 * share:.6g}" if text in ("0.0", "100.0") else text


def _cells(rate: Rate) -> list[str]:
    interval = f"{100 * rate.low:.1f} to {100 * rate.high:.1f} %" * bool(rate.count)
    return [f"{_percent(rate.value)} %", interval, f"{rate.count:,}"]


def _lines(result: RiskResult) -> list[tuple[str, str]]:
    def sentence(rate: Rate) -> str:
        value, interval, _ = _cells(rate)
        return f"{value}{f' ({interval})' * bool(interval)}: {rate.name}."

    verdict = "Flagged" if result.flagged else "No flag"
    return [
        ("Rate", sentence(result.rate)),
        ("Control", sentence(result.control)),
        (verdict, result.finding),
    ]


def _rows(result: RiskResult) -> list[list[str]]:
    def name(title: str, rate: Rate) -> str:
        return f"{title}: {rate.name}" + (f", {rate.at:.1f}" if result.kind == "backdoor" else "")

    return [
        [name(title, rate), *_cells(rate)]
        for title, own in result.series.items()
        for rate in own[:MOST_ROWS]
    ]


def _html(suite: Suite, result: RiskResult) -> str:
    shown = [case for case in suite.cases.values() if "caption" in case.details][:MOST_CARDS]
    return documents.TEMPLATES.get_template("risk.html.j2").render(
        suite=suite,
        name=digest.model_name(suite),
        result=result,
        said=_lines(result),
        cells=_cells,
        series={"": [result.rate, result.control]}
        | {k: own[:MOST_ROWS] for k, own in result.series.items()},
        cards=[gallery.card_of(suite, case, 0) for case in shown],
        answer=lambda value: answer_text(value, suite.model.get("classes", [])),
    )


def _junit(suite: Suite, result: RiskResult) -> str:
    summary = "\n".join(f"{label}: {text}" for label, text in _lines(result))
    rows = [
        (
            "risk",
            result.kind,
            PASSED if result.passed else FAILED,
            "\n".join([*result.missed_gates, summary]),
        )
    ]
    return documents.junit(digest.model_name(suite), rows, result.search_seconds, result.notes)


def _markdown(suite: Suite, result: RiskResult) -> str:
    title, table = f"risk {result.kind}: {digest.model_name(suite)}", [HEADS, *_rows(result)]
    return documents.markdown(title, result.missed_gates, _lines(result), table, result.notes)
