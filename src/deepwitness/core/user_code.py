"""Loads a model or a method from the user's own code.

A *reference* names it as `file.py:name` or `package.module:name`. The part before the colon is its
*home*.
"""

import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from deepwitness.core.errors import InputError, first_line, unknown_name
from deepwitness.core.precision import full_precision
from deepwitness.core.user_function import MODULE_PREFIX

_REFERENCE = re.compile(r"(?P<home>.+\.py|[^\W\d][\w.]+):(?P<name>[^\W\d][\w.]*)")


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def absolute(reference: str) -> str:
    """Return the reference with an absolute path to its file, if it names one."""
    home, _, name = reference.rpartition(":")
    return f"{Path(home).resolve()}:{name}" if home.endswith(".py") else reference


def load_reference(reference: str) -> Any:
    """Return the named object or, if it is a factory, what it makes."""
    with _importing_for(reference):
        return made_by(find(reference), reference)


def find(reference: str) -> Any:
    """Import the reference's home, and return the named object."""
    home, _, name = reference.rpartition(":")
    with _importing_for(reference):
        with _running(f"importing {home}"):
            module = (
                _run_file(Path(home)) if home.endswith(".py") else importlib.import_module(home)
            )
        try:
            return reduce(getattr, name.split("."), module)
        except AttributeError:
            known = (key for key, item in vars(module).items() if callable(item) and key[0] != "_")
            raise unknown_name(f"object in {home}", name, known) from None


def find_cached(reference: str) -> Any:
    """Return the object of `file.py:name`. The file runs again only if its text has changed."""
    file = Path(reference.rpartition(":")[0])
    if not file.is_file():
        return find(reference)  # It raises the usual error.
    return _find_in_version(absolute(reference), file.read_bytes())


@cache
def _find_in_version(reference: str, _text: bytes) -> Any:
    """Cache `find`. The file's text is an argument only so that it is part of the cache's key."""
    return find(reference)


def made_by(target: Any, name: str) -> Any:
    """Call a class, or a function without parameters. Anything else is a model already."""
    if not inspect.isclass(target) and (isinstance(target, nn.Module) or _takes_inputs(target)):
        return target
    with _running(f"calling {name}()"):
        return target()


def _takes_inputs(function: Any) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return True
    return any(p.default is p.empty and p.kind is not p.VAR_KEYWORD for p in parameters)


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path} does not exist.\nCheck its path.")
    name = MODULE_PREFIX + path.stem
    specification = importlib.util.spec_from_file_location(name, path)
    assert specification is not None
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return module


@contextmanager
def _importing_for(reference: str) -> Iterator[None]:
    """Let the user's code import its neighbours, as when Python runs it as a script."""
    home = reference.rpartition(":")[0]
    folder = Path(home).resolve().parent if home.endswith(".py") else Path.cwd()
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        with suppress(ValueError):
            sys.path.remove(str(folder))


@contextmanager
def _running(what: str) -> Iterator[None]:
    """Run the user's code in the block, and report its errors as a failure of `what`."""
    try:
        # Standard output is kept for results. Training scripts often turn TF32 on when imported.
        with redirect_stdout(sys.stderr), full_precision():
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:  # The user's code may raise anything.
        finding = f"{what} failed ({type(error).__name__}: {first_line(error)}){_place(error)}."
        # Only a call that was refused for its arguments ends in this very module.
        if isinstance(error, TypeError) and _last_file(error) == __file__:
            finding += "\nName a function or class that makes the model without arguments."
        raise InputError(finding) from error


def _last_file(error: BaseException) -> str:
    return traceback.extract_tb(error.__traceback__)[-1].filename


def _place(error: BaseException) -> str:
    """Return the last line of a user's `file.py` that an error passed through, in words."""
    places = [
        f" at line {line} of {Path(frame.f_code.co_filename).name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(MODULE_PREFIX)
    ]
    return places[-1] if places else ""
