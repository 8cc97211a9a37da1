"""`code cover`, `code test`, `code mutate` and `code translate`."""

import os
import platform
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deepwitness.api import folders, options
from deepwitness.api.options import Names, PathLike
from deepwitness.core.budget import Budget
from deepwitness.core.code_results import CodeResult, MutateResult, TranslateResult
from deepwitness.core.errors import InputError
from deepwitness.core.results import Interrupted
from deepwitness.programs import covering, targets
from deepwitness.programs.generation.messages import Contract
from deepwitness.programs.program import Program
from deepwitness.reports import files
from deepwitness.reports import programs as reports
from deepwitness.reports.lines import Lines
from deepwitness.suite.programs import ProgramSuite, Record, store

if TYPE_CHECKING:
    from deepwitness.programs.generation.search import Settings
    from deepwitness.programs.testing import Written

CRITERIA = "node,branch,mcdc"
COMMAND_SECONDS, TEST_SECONDS, MUTATE_SECONDS = 3600, 10, 60
STANDARD_ERROR = 2


def cover(
    target: PathLike,
    command: str | Sequence[PathLike],
    *,
    criterion: Names = CRITERIA,
    features: Names | None = None,
    budget: float | None = None,
    out: PathLike | None = None,
    fail_under: float | None = None,
    verbose: bool = False,
) -> CodeResult:
    """Run `command`, and measure what it covers of `target`: a file, `file.py:function`, a folder
    or an importable name. It passes if the command does, within `budget` seconds (an hour)."""
    if not (words := _words(command)):
        raise InputError("the command is missing.\nGive it after --, such as: -- python -m pytest")
    program, settings = prepare_cover(target, criterion, features, fail_under, out)
    seconds = options.number(COMMAND_SECONDS if budget is None else budget, "--budget", 0)
    settings |= {"command": words, "budget": seconds}
    output = None if verbose else STANDARD_ERROR
    record = covering.cover(program, words, seconds, output, settings["folder"])
    return conclude("code cover", program, settings, record, out, verbose)


def test(
    target: PathLike,
    *,
    criterion: Names = CRITERIA,
    features: Names | None = None,
    types: str | None = None,
    pre: Names | None = None,
    post: Names | None = None,
    raises: Names | None = None,
    reference: str | None = None,
    relation: Names | None = None,
    generator: str = "auto",
    max_length: int | None = None,
    timeout: float = 2.0,
    budget: float | None = None,
    max_steps: int | None = None,
    random_seed: int = 0,
    out: PathLike | None = None,
    test_file: PathLike | None = None,
    fail_under: float | None = None,
    max_failures: int | None = None,
    verbose: bool = False,
) -> CodeResult:
    """Generate arguments for `file.py:function` from its annotations, or from `types`.

    `pre`, `post` and `relation` are Python expressions over the parameters, the module's names and
    `result`. An exception is a failure unless `raises` names it. `reference` is another function,
    which must agree. The tests are written for pytest, to `test_file` or into `out`.
    """
    from deepwitness.programs.testing import generate

    given = dict(locals())
    found, (contract, search, limits, settings) = (
        targets.find(target),
        _generation(given, TEST_SECONDS),
    )
    if found.function is None:
        raise InputError(f"{found.text} names no function.\nGive one, as in {found.text}:name.")
    _check_test_file(found, "code test", out, test_file)
    settings["features"] = options.names(features)
    program = Program(
        found, options.names(criterion) or [""], settings["features"], for_search=True
    )
    record, written = generate(program, contract, search, limits)
    return conclude("code test", program, settings, record, out, verbose, written, test_file)


test.__test__ = False  # type: ignore[attr-defined]


def mutate(
    target: PathLike,
    command: str | Sequence[PathLike] | None = None,
    *,
    types: str | None = None,
    pre: Names | None = None,
    max_length: int | None = None,
    timeout: float = 2.0,
    budget: float | None = None,
    max_steps: int | None = None,
    random_seed: int = 0,
    out: PathLike | None = None,
    test_file: PathLike | None = None,
    fail_under: float | None = None,
    verbose: bool = False,
) -> MutateResult:
    """Run `command` once for each mutant of `target`, and generate tests for those that survive.

    `budget` (a minute) is for that generation alone. Without a command all mutants survive.
    """
    from deepwitness.programs.mutating import Mutation

    given = dict(locals())
    found, (contract, search, limits, settings) = (
        targets.find(target),
        _generation(given, MUTATE_SECONDS),
    )
    if found.function is None and (contract.types or contract.pre):
        raise InputError(
            f"--types and --pre are about one function.\nName it, as in {found.text}:name."
        )
    _check_test_file(found, "code mutate", out, test_file)
    settings |= {"command": _words(command or ()), "folder": str(Path.cwd())}
    mutation = Mutation(Program(found, ["node"]), contract, search)
    record = mutation.run(settings["command"], settings["folder"], limits)
    result = conclude(
        "code mutate", mutation.program, settings, record, out, verbose, mutation.written, test_file
    )
    assert isinstance(result, MutateResult)
    return result


def translate(
    model: Any,
    file: PathLike,
    *,
    weights: PathLike | None = None,
    trust: bool = False,
    verbose: bool = False,
) -> TranslateResult:
    """Write a small dense ReLU network as the function `network`, with a float for each input."""
    from deepwitness.api.preparing import prepare_model
    from deepwitness.models.graph_model import GraphModel
    from deepwitness.programs import networks

    path, title = Path(file), "A network that deepwitness has written out."
    files.check_destination(path, files.TRANSLATION)
    unset = dict.fromkeys(("output", "mean", "std", "tolerance", "classes"))
    loaded = prepare_model({"model": model, "weights": weights, "trust": trust, **unset})
    if not isinstance(loaded, GraphModel):
        raise InputError(
            "the model does not fit deepwitness's graph.\n"
            "Only dense layers and ReLUs can be written out."
        )
    source, neurons = networks.as_source(loaded.graph, title)
    with files.replacing(path) as stream:
        stream.write(source.encode())
    Lines(verbose).line("Written", f"{path}:{networks.FUNCTION}, with {neurons:,} neurons")
    return TranslateResult(
        file=path, function=networks.FUNCTION, inputs=loaded.graph.nodes[0].size, neurons=neurons
    )


def prepare_cover(
    target: PathLike,
    criterion: Names,
    features: Names | None,
    fail_under: Any,
    out: PathLike | None,
) -> tuple[Program, dict[str, Any]]:
    folders.refuse_overwriting(out)
    settings: dict[str, Any] = {
        "fail_under": options.optional_number(fail_under, "--fail-under", most=100),
        "features": options.names(features),
        "folder": str(Path.cwd()),
    }
    return Program(
        targets.find(target), options.names(criterion) or [""], settings["features"]
    ), settings


def conclude(
    command: str,
    program: Program,
    settings: dict[str, Any],
    record: Record,
    out: PathLike | None,
    verbose: bool,
    written: "Written | None" = None,
    test_file: PathLike | None = None,
) -> CodeResult:
    """Store it, and report what is read back."""
    folder, target = folders.out_folder(out), program.target
    settings |= {
        "function": target.function,
        "deepwitness": version("deepwitness"),
        "python": platform.python_version(),
    }
    if written:
        file = Path(test_file or _default_test_file(target, folder, command))
        settings["test_file"] = str(file.resolve()) if test_file else file.name
    sources = {own.name: own.text for own in target.files}
    store(
        folder,
        command,
        {"name": target.text, "location": target.location, "sources": sources},
        settings,
        record,
    )
    if written:
        from deepwitness.programs.generation.pytest_file import render

        with files.replacing(file) as stream:
            stream.write(render(written, file).encode(errors="backslashreplace"))
    result = reports.summarise(suite := ProgramSuite(folder))
    reports.write_report(suite)
    reports.show(suite, result, Lines(verbose))
    if result.stop_reason == "interrupted":
        raise Interrupted(result)
    return result


def _generation(
    given: Mapping[str, Any], seconds: float
) -> tuple[Contract, "Settings", Budget, dict[str, Any]]:
    from deepwitness.programs.generation.search import GENERATORS, Settings

    def texts(key: str) -> tuple[str, ...]:
        return tuple(
            own.strip()
            for own in ([given[key]] if isinstance(given.get(key), str) else given.get(key) or ())
        )

    folders.refuse_overwriting(given["out"])
    if reference := given.get("reference"):
        if (other := targets.find(reference)).function is None:
            raise InputError(f"--reference takes file.py:function, not {reference!r}.")
        other.files[0].parse()
        reference = other.location
    raises = tuple(options.names(given.get("raises")))
    contract = Contract(
        given["types"], texts("pre"), texts("post"), texts("relation"), raises, reference
    )
    search = Settings(
        options.one_of(given.get("generator"), "generator for code", GENERATORS) or "auto",
        options.whole(given["max_length"], "--max-length"),
        options.number(given["timeout"], "--timeout", 0.01, 86400),
        options.whole(given["random_seed"], "--random-seed") or 0,
    )
    unlimited = given["budget"] is None and given["max_steps"] is None
    limits: dict[str, Any] = {
        "budget": options.optional_number(seconds if unlimited else given["budget"], "--budget"),
        "max_steps": options.whole(given["max_steps"], "--max-steps"),
        "fail_under": options.optional_number(given["fail_under"], "--fail-under", most=100),
        "max_failures": options.whole(given.get("max_failures"), "--max-failures"),
    }
    return (
        contract,
        search,
        Budget(limits["budget"], limits["max_steps"]),
        asdict(contract) | asdict(search) | limits,
    )


def _default_test_file(target: targets.Target, folder: PathLike, command: str) -> Path:
    name = (target.function or Path(target.location).stem).replace(".", "_").strip("_")
    ending = "mutants" if command == "code mutate" else "generated"
    return Path(folder, f"test_{name}_{ending}.py")


def _check_test_file(
    target: targets.Target, command: str, out: PathLike | None, test_file: PathLike | None
) -> None:
    if test_file is not None:
        files.check_destination(Path(test_file), files.TEST_FILE)
    elif out is not None:
        remedy = "Name another with --test-file, or choose another --out."
        files.check_replaceable(_default_test_file(target, out, command), files.TEST_FILE, remedy)


def _words(command: str | Sequence[PathLike]) -> list[str]:
    return shlex.split(command) if isinstance(command, str) else [os.fspath(own) for own in command]
