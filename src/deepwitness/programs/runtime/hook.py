"""The import hook that runs instrumented code in place of a measured file's own.

deepwitness leaves that code in a folder, with a *plan* that lists the measured files. The added
expressions (*probes*) report what has run to a `Recorder`, and this hook appends it to a log there.
"""

import atexit
import marshal
import os
import sys
from importlib.machinery import SourceFileLoader
from io import FileIO
from os.path import join, realpath
from types import CodeType
from typing import Any

from .recorder import Recorder

VARIABLE = "DEEPWITNESS_PROBES"
"""The environment variable that names the folder with the plan, the compiled files and the log."""
STARTED, FOREIGN, UNMEASURED = "started", "foreign", "unmeasured"
"""The logged events: measuring began, a process ran another Python, and a file was missed."""


class Hook:
    def __init__(self, folder: str) -> None:
        self._folder, self._instrumented = folder, set[str]()
        self._usable = self._read("python") == str(sys.implementation.cache_tag).encode()
        self._original = SourceFileLoader.get_code

    def install(self) -> None:
        self._log((STARTED,) if self._usable else (FOREIGN, sys.implementation.cache_tag))
        if not self._usable:
            return
        plan = marshal.loads(self._read("plan"))
        self._files: dict[str, int] = plan["files"]
        self._recorder = Recorder(plan, self._log)
        # Under a name, the probes are pickled by reference along with a function's code.
        sys.modules[self._recorder.probes.__name__] = self._recorder.probes

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            return self._code(loader.path) or self._original(loader, name)

        SourceFileLoader.get_code = get_code  # type: ignore[assignment]
        if sys.argv and realpath(sys.argv[0]) in self._files:
            sys.addaudithook(self._run_script)
        atexit.register(self.report_unmeasured)

    def uninstall(self) -> None:
        self.report_unmeasured()
        atexit.unregister(self.report_unmeasured)
        SourceFileLoader.get_code = self._original  # type: ignore[method-assign]
        del sys.modules[self._recorder.probes.__name__]

    def report_unmeasured(self) -> None:
        """Log the measured files that were imported too early, or by another loader."""
        names = {os.path.basename(file) for file in self._files.keys() - self._instrumented}  # noqa: PTH119
        for module in list(sys.modules.values()) if names else ():
            file = vars(module).get("__file__") if type(module) is type(sys) else None
            if isinstance(file, str) and file.endswith(tuple(names)):
                file = realpath(file)
                if file in self._files and file not in self._instrumented:
                    self._log((UNMEASURED, file))

    def _code(self, path: str) -> CodeType | None:
        """Return a file's instrumented code, or None if the file is not measured."""
        if (file := realpath(path)) not in self._files:
            return None
        try:
            versions = marshal.loads(self._read(str(self._files[file])))
        except OSError:  # This process has outlived the measurement.
            return None
        self._instrumented.add(file)
        return self._recorder.bind(versions[min(sys.flags.optimize, 2)], file, path)

    def _run_script(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Run the instrumented script and exit. This is an audit hook, since `python file.py` uses
        no loader."""
        if event != "cpython.run_file" or not (code := self._code(arguments[0])):
            return
        path = arguments[0]
        names = vars(sys.modules["__main__"])
        names.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        try:
            exec(code, names)
        except Exception as error:
            user_frames = error.__traceback__ and error.__traceback__.tb_next
            sys.excepthook(type(error), error.with_traceback(user_frames), user_frames)
            sys.exit(1)
        sys.exit(0)

    def _read(self, name: str) -> bytes:
        with FileIO(join(self._folder, name)) as stream:  # noqa: PTH118
            return stream.readall()

    def _log(self, entry: object) -> None:
        """Append to the log at once, so that a crash, a kill or a fork loses nothing."""
        try:
            with FileIO(f"{self._folder}/log", "a") as stream:
                stream.write(f"{entry!r}\n".encode())
        except FileNotFoundError:
            pass
