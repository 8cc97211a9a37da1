"""`replay`, `report` and `export`: using a stored suite. None of them changes it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from deepwitness.api import options
from deepwitness.api.options import PathLike
from deepwitness.api.searching import read_relations
from deepwitness.campaign import replaying
from deepwitness.core.errors import InputError
from deepwitness.core.precision import plain_torch
from deepwitness.core.results import ExportResult, ReplayResult, ReportResult
from deepwitness.reports import export as exporting
from deepwitness.reports import failure_files, programs, risks, wording
from deepwitness.reports.files import EXPORT, check_destination
from deepwitness.reports.formats import write_report
from deepwitness.reports.terminal import Terminal
from deepwitness.risks.parts import record
from deepwitness.suite.programs import ProgramSuite, is_program_suite
from deepwitness.suite.reader import Suite


@plain_torch()
def replay(
    suite: PathLike,
    *,
    model: Any = None,
    weights: PathLike | None = None,
    trust: bool = False,
    against: Any = None,
    holds: Any = None,
    relations: Any = None,
    decoder: Any = None,
    case: int | None = None,
    verbose: bool = False,
) -> ReplayResult:
    """Run every stored case again. `suite` is a run's folder, or its `suite.db`.

    On the suite's own model it passes if the record holds: every label, distance, covered
    requirement and proof. On any other `model` it passes if no case fails, unless that model is
    useless on the seeds. `against`, `holds`, `relations` and `decoder` stand in for those of the
    run, if the suite cannot or may not load them. `case` is the id of the only one to run, as a
    report shows it. For a suite about Python code, `model` is where that code is now.
    """
    case = options.whole(case, "--case", least=1)
    if is_program_suite(suite):
        from deepwitness.programs.replaying import replay

        with ProgramSuite(suite) as program:
            result = replay(program, model, trust, case)
        Terminal(verbose).replay(result, "code")
        return result
    functions = None if relations is None else read_relations(relations)[1]
    given = replaying.Given(model, weights, against, holds, functions, decoder, trust)
    with Suite(suite, for_replay=True) as stored:
        result = (record.replay if stored.risk else replaying.replay)(stored, given, case)
        if not result.same_model:
            stored.integrity.require_whole()
        elif stored.integrity.problems:
            problems = list(dict.fromkeys([*result.problems, *stored.integrity.problems]))
            result = replace(result, passed=False, problems=problems)
    Terminal(verbose).replay(result)
    return result


def report(suite: PathLike, file: PathLike | None = None, *, verbose: bool = False) -> ReportResult:
    """Write a suite's report, which needs no model: by default as HTML, beside the suite.

    A `file` ends in `.html`, `.json`, `.xml` for JUnit, or `.md`.
    """
    path = None if file is None else Path(file)
    if is_program_suite(suite):
        with ProgramSuite(suite) as program:
            result = ReportResult(report=programs.write_report(program, path))
    else:
        with Suite(suite) as stored:
            write = risks.write_report if stored.risk else write_report
            result = ReportResult(report=write(stored, path))
    Terminal(verbose).line("Report", result.report)
    return result


def export(
    suite: PathLike, file: PathLike, *, criterion: str | None = None, verbose: bool = False
) -> ExportResult:
    """Write every case, seeds included, to an `.npz` file.

    It holds `x`, `seed_x`, `y`, `failed` and `seed_misclassified`, with a row per case. `criterion`
    adds `covered` and `unreachable`, with a boolean per requirement. A `.csv` file gets the
    failures alone, and a folder their pictures.
    """
    path = Path(file)
    if path.suffix in (".npz", ".csv"):
        check_destination(path, EXPORT)
    with Suite(suite) as stored:
        failures, notes = len(stored.failures), list[str]()
        if path.suffix == ".npz":
            exporting.export(stored, path, criterion)
        elif criterion is not None:
            raise InputError("--criterion adds arrays to an .npz file.\nName one, or leave it out.")
        else:
            notes = failure_files.export(stored, path)
        tests = len(stored.cases) if path.suffix == ".npz" else failures
        result = ExportResult(file=path, tests=tests, failures=failures, notes=notes)
    counts = f"{wording.count(result.tests, 'test')}, {result.failures:,} failing"
    (terminal := Terminal(verbose)).line("Exported", f"{result.file} ({counts})")
    terminal.notes(notes)
    return result
