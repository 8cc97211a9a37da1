"""Measuring code coverage from inside the pytest process, as `code cover` does from outside."""

import io
import os
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from unittest.mock import patch

from deepwitness.options.code import CodeCoverOptions
from deepwitness.programs import coverage
from deepwitness.programs.commands.conclusion import conclude
from deepwitness.programs.commands.cover import prepare_cover
from deepwitness.programs.measurement import ExitStatus, ProbeFolder, describe_exit
from deepwitness.programs.runtime.hook import Hook


class CodeCoverage:
    """Measures from its creation until `finish`. An import hook adds *probes* to the code, which
    log what runs."""

    def __init__(self, pytest_options: Namespace, arguments: Sequence[str]) -> None:
        # Under `replay` the same options do nothing, as the process is measured already.
        self._command = [sys.executable, "-m", "pytest", *arguments]
        self._options = CodeCoverOptions(
            pytest_options.deepwitness_cover,
            self._command,
            criterion=pytest_options.deepwitness_criterion,
            features=pytest_options.deepwitness_features,
            fail_under=pytest_options.deepwitness_fail_under,
            out=pytest_options.deepwitness_out and os.path.realpath(pytest_options.deepwitness_out),
            verbose=True,
        )
        self._program, self._settings = prepare_cover(self._options)
        self._stack, self._started = ExitStack(), time.perf_counter()
        self._probes = self._stack.enter_context(
            ProbeFolder(self._program.plan, self._program.code)
        )
        self._stack.enter_context(patch.dict(os.environ, self._probes.environment))
        self._hook = Hook(str(self._probes.folder))
        self._hook.install()
        self._stack.callback(self._hook.uninstall)

    def finish(self, code: int) -> tuple[bool, str]:
        """Store the suite with pytest's exit `code`, and return whether it passed and a summary."""
        self._hook.report_unmeasured()
        kind, message = describe_exit(code) if code else (None, "")
        status = ExitStatus(kind, message, time.perf_counter() - self._started)
        record = coverage.record(self._program, self._command, status, self._probes.log())
        self.close()
        with redirect_stdout(io.StringIO()) as text:
            result = conclude("code cover", self._options, self._program, self._settings, record)
        return result.passed, text.getvalue()

    def close(self) -> None:
        self._stack.close()
