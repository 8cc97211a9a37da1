"""Choosing a method by its name and parameters, such as `nc:threshold=0.5` or `mine.py:Off`."""

import inspect
import math
import pkgutil
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, get_args, get_origin

from deepwitness.core.errors import InputError, first_line, unknown_name

T = TypeVar("T")
Factory = TypeVar("Factory", bound=Callable[..., Any])

ENTRY_POINT_GROUP = "deepwitness"
_IN_FILE = re.compile(r"(?P<reference>.+?\.py:[^\W\d]\w*)(?P<parameters>:.*)?")
_TRUTH = {"": True, "true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class Choice(Generic[T]):
    """A method, with a value for each of its parameters."""

    name: str
    """Its registered name, or `/absolute/file.py:NAME` for a method in a user's file."""
    text: str
    """The choice as the user wrote it."""
    parameters: dict[str, Any]
    factory: Callable[..., T]
    kind: str
    """The kind of method, such as `criterion`."""

    @property
    def short_name(self) -> str:
        return short_name(self.name)

    def build(self, *context: Any) -> T:
        if _is_built_in(self.factory):
            return self.factory(*context, **self.parameters)
        from deepwitness.core.method_checks import build_checked  # It imports PyTorch.

        built: T = build_checked(self.kind, self.short_name, self.factory, context, self.parameters)
        return built


class Registry(Generic[T]):
    """The methods of one kind, such as the criteria.

    They come from the modules of a package, from installed extensions, and from files that the user
    names. The keyword-only arguments of a method's class or function are its parameters.
    """

    def __init__(self, kind: str, package: str, base_class: type | None = None) -> None:
        self.kind, self._package, self._base_class = kind, package, base_class
        self._factories: dict[str, Callable[..., T]] = {}
        self._from_files: dict[str, Callable[..., T]] = {}

    def register(self, name: str) -> Callable[[Factory], Factory]:
        """Return a decorator that makes a class or function known under this name."""

        def add(factory: Factory) -> Factory:
            if not factory.__module__.startswith(f"{self._package}."):
                _import_modules(self._package)
            owner = self._factories.get(name, factory).__module__
            if owner != factory.__module__:
                raise InputError(f"the {self.kind} {name} exists already.\nChoose another name.")
            self._factories[name] = factory
            return factory

        return add

    def names(self) -> list[str]:
        """Return the names of the built-in and the installed methods."""
        _import_modules(self._package)
        _import_extensions()
        return sorted(self._factories)

    def is_built_in(self, name: str) -> bool:
        """Return whether deepwitness itself has a method of this name."""
        _import_modules(self._package)
        return name in self._factories and _is_built_in(self._factories[name])

    def summary(self, name: str) -> str:
        """Return the first paragraph of a method's docstring."""
        return " ".join((inspect.getdoc(self.choose(name).factory) or "").split("\n\n")[0].split())

    def choose(self, text: str) -> Choice[T]:
        """Read `name` or `file.py:NAME`, followed by any `:key=value`. A bare key is a switch."""
        if in_file := _IN_FILE.fullmatch(text.strip()):
            name, settings = self.load(in_file["reference"]), in_file["parameters"] or ""
        else:
            name, colon, rest = text.partition(":")
            name, settings = name.strip(), colon + rest
            if name.endswith(".py"):
                raise InputError(
                    f"{text} names a file, but no {self.kind} in it.\nWrite it as {name}:NAME."
                )
            if not self._knows(name):
                raise unknown_name(self.kind, name, self.names())
        choice = self.restore(name, {})
        declared = _parameters(choice.factory)
        for setting in settings.split(":")[1:]:
            key, _, value = (part.strip() for part in setting.partition("="))
            if key not in declared and key in inspect.signature(choice.factory).parameters:
                raise InputError(
                    f"the argument {key} of {choice.short_name} cannot be set.\nA parameter must "
                    "be keyword-only (after `*`), with a number, text, bool or None as its default."
                )
            if key not in declared:
                raise unknown_name(f"parameter of {choice.short_name}", key, declared)
            choice.parameters[key] = _parse(value, declared[key], f"{choice.short_name}:{key}")
        return replace(choice, text=text.strip())

    def choose_all(self, texts: list[str]) -> list[Choice[T]]:
        """Read several choices, and leave out those that repeat an earlier one."""
        choices: list[Choice[T]] = []
        for choice in map(self.choose, texts):
            if all((c.name, c.parameters) != (choice.name, choice.parameters) for c in choices):
                choices.append(choice)
        return choices

    def restore(self, name: str, parameters: dict[str, Any]) -> Choice[T]:
        """Return a choice that a suite stores. Parameters that it lacks get their defaults.

        This never runs a file: a method in one must have been loaded with the user's consent.
        """
        if is_in_file(name) and name not in self._from_files:
            raise InputError(
                f"the suite was made with the {self.kind} {name}, and loading that runs its code.\n"
                "Pass --trust if you know where the suite comes from."
            )
        if not is_in_file(name) and not self._knows(name):
            raise InputError(
                f"the suite was made with the {self.kind} {name!r}, which is not installed.\n"
                "Install the package that provides it, or a newer deepwitness."
            )
        factory = self._from_files.get(name) or self._factories[name]
        defaults = {key: parameter.default for key, parameter in _parameters(factory).items()}
        return Choice(name, name, defaults | parameters, factory, self.kind)

    def load(self, reference: str, stands_for: str | None = None) -> str:
        """Run the file of `file.py:NAME`, and return the name under which its method is now known.

        If the file has moved since a suite named it, it `stands_for` that stored name.
        """
        from deepwitness.core import user_code  # It imports PyTorch.

        factory = user_code.find_cached(reference)
        wrong_class = inspect.isclass(factory) and not issubclass(
            factory, self._base_class or object
        )
        if wrong_class or not callable(factory):
            raise InputError(
                f"{reference} is no {self.kind}.\ndocs/how-to/extending.md shows how to write one."
            )
        name = stands_for or user_code.absolute(reference)
        self._from_files[name] = factory
        return name

    def _knows(self, name: str) -> bool:
        """Return whether a name is registered. A built-in one loads no installed extension."""
        if name not in self._factories:
            _import_modules(self._package)
        return name in self._factories or name in self.names()


def is_in_file(name: str) -> bool:
    """Return whether a method's name has the form `file.py:NAME`."""
    return _IN_FILE.fullmatch(name) is not None


def short_name(name: str) -> str:
    """Return a method's name for display, without the folders of its file."""
    return Path(name).name


def require_parameter(holds: bool, parameter: str, rule: str, value: object) -> None:
    """Refuse a method's parameter unless a condition holds. `rule` completes "It must be ..."."""
    if not holds:
        raise InputError(f"{parameter} must be {rule}, but it is {value}.")


@cache
def _import_modules(package: str) -> None:
    for module in pkgutil.iter_modules(import_module(package).__path__):
        import_module(f"{package}.{module.name}")


@cache
def _import_extensions() -> None:
    """Import the modules that installed packages name as entry points. They register themselves."""
    from importlib import metadata  # Slow to import, and `--help` does without.

    for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except Exception as error:  # Another package's code may raise anything.
            raise InputError(
                f"the installed extension {entry_point.name} cannot be loaded "
                f"({first_line(error)}).\nUpdate or uninstall its package."
            ) from error


@cache
def _parameters(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the keyword-only arguments that a command line can set and a suite can store."""
    try:
        signature = inspect.signature(factory, eval_str=True)
    except Exception:  # A user's annotation may name something that only a type checker imports.
        signature = inspect.signature(factory)
    parameters = {}
    for key, parameter in signature.parameters.items():
        if parameter.kind is not parameter.KEYWORD_ONLY:
            continue
        if parameter.default is parameter.empty:
            raise InputError(
                f"the parameter {key} of {getattr(factory, '__name__', factory)} has no default.\n"
                f"Give it one, as in `{key}=0.5`."
            )
        if isinstance(parameter.default, int | float | str | None):
            parameters[key] = parameter
    return parameters


def _is_built_in(factory: Callable[..., Any]) -> bool:
    return factory.__module__.startswith("deepwitness.")


def _parse(text: str, parameter: inspect.Parameter, what: str) -> Any:
    """Convert a parameter's text to the type of its annotation, or else to that of its default."""
    annotation = parameter.annotation
    if get_origin(annotation) is Literal:
        allowed = get_args(annotation)
        require_parameter(text in allowed, what, " or ".join(allowed), text)
        return text
    if annotation is parameter.empty or isinstance(annotation, str):
        annotation = _type_of_text(text) if parameter.default is None else type(parameter.default)
    kind = (get_args(annotation) or [annotation])[0]
    if kind is bool:
        if text.lower() not in _TRUTH:
            raise InputError(f"{what} must be true or false, but it is {text!r}.")
        return _TRUTH[text.lower()]
    if kind not in (int, float):
        return text
    try:
        if math.isfinite(value := kind(text)):
            return value
    except (ValueError, OverflowError):
        pass
    raise InputError(f"{what} must be a finite {kind.__name__}, but it is {text!r}.")


def _type_of_text(text: str) -> type:
    for kind in (int, float):
        with suppress(ValueError):
            kind(text)
            return kind
    return str
