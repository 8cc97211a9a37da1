"""Finding and reading the Python files that the argument TARGET names. Nothing is imported."""

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import decode_source
from pathlib import Path

from deepwitness.core.errors import InputError, first_line

_TESTS = re.compile(r"test_.*|.*_test\.py|conftest\.py|tests?")
"""The names of test files and folders, which are not measured."""
RECURSION_LIMIT = 20_000


@dataclass(frozen=True)
class File:
    path: str
    """The absolute path, with all links resolved."""
    name: str
    """The name that reports show."""
    text: str

    @classmethod
    def read(cls, path: Path, name: str) -> "File":
        try:
            return cls(os.path.realpath(path), name, decode_source(path.read_bytes()))
        except (OSError, SyntaxError, ValueError) as error:
            raise InputError(f"{path} cannot be read as Python: {first_line(error)}.") from None

    def parse(self) -> ast.Module:
        """Return the syntax tree. Compiling first finds errors that parsing alone does not."""
        try:
            with compiling():
                compile(self.text, self.path, "exec", dont_inherit=True)
                return ast.parse(self.text, self.path)
        except (SyntaxError, ValueError) as error:
            where = f" in line {line}" if (line := getattr(error, "lineno", None)) else ""
            cause = getattr(error, "msg", error)
            raise InputError(f"{self.name} has a syntax error{where}: {cause}.") from None


@dataclass(frozen=True)
class Target:
    """The code under test: some files, and optionally one function in them."""

    text: str
    """The target as the user wrote it."""
    location: str
    """The target as text that means the same from any working folder."""
    files: list[File]
    function: str | None


@contextmanager
def compiling() -> Iterator[None]:
    """Hide warnings about the user's code, and allow the recursion that long `elif` chains need."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, RECURSION_LIMIT))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        sys.setrecursionlimit(limit)


def find(target: str | os.PathLike[str]) -> Target:
    """Read a file, a folder or an importable name. `:function` may follow a file or module."""
    text = os.fspath(target)
    name, colon, function = text.rpartition(":")
    if not colon or Path(text).exists() or not function.replace(".", "_").isidentifier():
        name, function = text, ""
    path = Path(name) if name and Path(name).exists() else _importable(name)
    if path is None:
        raise InputError(
            f"{name!r} is no file, folder or module.\nName the code as file.py, file.py:function "
            "or a package's folder."
        )
    path = path.resolve()
    if path.is_dir() and function:
        path /= "__init__.py"
    paths = list(_sources(path)) if path.is_dir() else [path]
    if not paths:
        raise InputError(f"{name} holds no Python files but tests.\nName the code under test.")
    files = [File.read(source, source.relative_to(path.parent).as_posix()) for source in paths]
    unique = {file.path: file for file in files}
    location = f"{path}:{function}" if function else str(path)
    return Target(text, location, list(unique.values()), function or None)


def _importable(name: str) -> Path | None:
    """Return the file or folder of a module's dotted name, or None if there is none."""
    search_path, location = [str(Path.cwd()), *sys.path], None
    for part in name.split("."):
        if not part.isidentifier() or not (spec := PathFinder.find_spec(part, search_path)):
            return None
        search_path = list(spec.submodule_search_locations or ())
        location = search_path[0] if search_path else spec.origin
    return Path(location) if location and (search_path or location.endswith(".py")) else None


def _sources(folder: Path) -> Iterator[Path]:
    """Yield the Python files below a folder, without tests and virtual environments."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or _TESTS.fullmatch(path.name):
            continue
        if path.is_dir() and not path.is_symlink() and not (path / "pyvenv.cfg").exists():
            yield from _sources(path)
        elif path.suffix == ".py" and path.is_file():
            yield path
