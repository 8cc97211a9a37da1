"""The pytest plugin. It imports nothing heavy until a test or an option asks for it."""

import hashlib
import re
import sys
from typing import TYPE_CHECKING, NoReturn

import pytest

from deepwitness.core.errors import InputError
from deepwitness.core.printable import printable_lines

if TYPE_CHECKING:
    from deepwitness.pytest_plugin.code_coverage import CodeCoverage
    from deepwitness.pytest_plugin.witness import Witness


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        "deepwitness_dir", "Where failures are kept, for the next run.", default=".deepwitness"
    )
    group = parser.getgroup("deepwitness", "coverage of Python code, as by deepwitness code cover")
    for name, metavar, help in (
        ("cover", "TARGET", "A file, file.py:function, a folder, or a package's name."),
        ("criterion", "NAMES", "By default node,branch,mcdc."),
        ("features", "NAMES", "The functions that are features."),
        ("out", "DIR", "The suite's folder; by default a new one in deepwitness-runs."),
        ("fail-under", "PERCENT", "Fail below this share of what is not unreachable."),
    ):
        action = "append" if metavar == "NAMES" else "store"  # A repeated list adds up.
        group.addoption(f"--deepwitness-{name}", action=action, metavar=metavar, help=help)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    """Start measuring before any conftest can import the target. The workers of xdist are measured
    as child processes."""
    is_measured_already = "_deepwitness_probes" in sys.modules
    if early_config.known_args_namespace.deepwitness_cover and not is_measured_already:
        from deepwitness.pytest_plugin.code_coverage import CodeCoverage

        try:
            session = CodeCoverage(early_config.known_args_namespace, args)
        except InputError as error:
            raise pytest.UsageError(str(error)) from None
        early_config.add_cleanup(session.close)
        early_config.pluginmanager.register(_Measuring(session))


class _Measuring:
    """The hooks that store and show the code coverage when pytest ends."""

    def __init__(self, session: "CodeCoverage") -> None:
        self._session, self._text = session, ""

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        passed, self._text = self._session.finish(int(exitstatus))
        if not passed and exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.section("deepwitness")
        terminalreporter.write(self._text)


@pytest.fixture
def witness(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> "Witness":
    """Provide assertions on a model: `assert_coverage`, `assert_robust` and `assert_relations`."""
    from deepwitness.pytest_plugin.witness import Witness

    config, test = request.config, request.node.nodeid
    # Each test has a folder of its own, so workers never meet.
    name = re.sub(r"[^A-Za-z0-9_]+", "-", request.node.name).strip("-")[:60]
    name += f"-{hashlib.sha256(test.encode(errors='replace')).hexdigest()[:8]}"
    store = config.rootpath / config.getini("deepwitness_dir") / name
    return Witness(store, tmp_path_factory.mktemp("deepwitness"), _fail)


def _fail(message: str) -> NoReturn:
    pytest.fail(printable_lines(message), pytrace=False)
