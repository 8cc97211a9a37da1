"""Defaults for options, from `[tool.deepwitness]` in the nearest `pyproject.toml`."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import typer

from deepwitness.core.errors import InputError, first_line, unknown_name

_COLUMNS = ("label", "classes", "ignore", "one_hot", "frozen", "integer", "limits")
_LISTS = ("attack", "criterion", "layers", "mean", "std", *_COLUMNS)
_PAIRS = ("range", "size")
KINDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("attack", "criterion", "layers"), (str, list)),
    **dict.fromkeys(("mean", "std"), (int, float, str, list)),
    **dict.fromkeys(
        ("norm", "neurons", "generator", "oracle", "validity", "until", "device"), (str,)
    ),
    **dict.fromkeys(
        ("first", "queries", "max_steps", "random_seed", "max_failures", "workers"), (int,)
    ),
    **dict.fromkeys(("budget", "fail_under", "tolerance"), (int, float)),
    **dict.fromkeys(("task", "resize"), (str,)),
    **dict.fromkeys(("min_robust", "min_accuracy"), (int, float)),
    "eps": (int, float, str),
    "output": (int, str),
    **dict.fromkeys(_COLUMNS, (int, str, list)),
    **dict.fromkeys(_PAIRS, (list,)),
}
COMMANDS = frozenset(
    {"test", "audit", "harden", "attack", "verify", "radius", "cover", "inspect", "select", "risk"}
)
"""The commands that take defaults from the file."""

notes_on_defaults: ContextVar[tuple[str, ...]] = ContextVar("notes_on_defaults", default=())
"""While a command runs, the sentence that names the defaults that it took, if it took any."""


def use_defaults(context: typer.Context) -> None:
    """Give the command that is about to be parsed the defaults of the nearest project."""
    if context.invoked_subcommand in COMMANDS and (file := _project_file()) is not None:
        context.default_map = {context.invoked_subcommand: _read_defaults(file)}


@contextmanager
def applying_defaults(context: typer.Context) -> Iterator[None]:
    """Around a parsed command: drop the defaults that do not apply to it, and name the others."""
    taken = []
    for parameter in context.command.params:
        name = str(parameter.name)
        source = context.get_parameter_source(name)
        if source is None or source.name != "DEFAULT_MAP":
            continue
        if _applies(name, context):
            value = context.params[name]
            words = " ".join(map(str, value)) if name in _PAIRS else value
            taken.append(f"{parameter.opts[0]} {words}")
        else:
            context.params[name] = parameter.default
    notes = [f"Defaults from {_project_file()}: {' '.join(taken)}"] if taken else []
    token = notes_on_defaults.set(tuple(notes))
    try:
        yield
    finally:
        notes_on_defaults.reset(token)


def _applies(name: str, context: typer.Context) -> bool:
    if context.info_name == "risk":
        # The radius of a project's searches would change what a risk is measured on.
        return name != "eps"
    if context.info_name != "verify" or name in ("budget", "device"):
        return True
    # The project's defaults are about its data. A property is about the model as it is.
    if context.params["data"] is None:
        return False
    return context.params["mode"] in (None, "robustness") or name not in ("eps", "norm")


def _project_file() -> Path | None:
    here = Path.cwd()
    files = (folder / "pyproject.toml" for folder in (here, *here.parents))
    return next((file for file in files if file.is_file()), None)


def _read_defaults(file: Path) -> dict[str, Any]:
    try:
        table = (
            tomllib.loads(file.read_text(encoding="utf-8-sig"))
            .get("tool", {})
            .get("deepwitness", {})
        )
        entries = list(table.items())
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"{file} cannot be read as UTF-8 TOML ({first_line(error)}).") from None

    defaults = {}
    for written, value in entries:
        key = written.replace("-", "_")
        if key not in KINDS:
            raise unknown_name(f"setting for {file}", written, (k.replace("_", "-") for k in KINDS))
        pair = key not in _PAIRS or (
            isinstance(value, list) and [type(v) in (int, float) for v in value] == [True, True]
        )
        if type(value) not in KINDS[key] or not pair:
            kinds = (
                "a list of two numbers"
                if key in _PAIRS
                else " or ".join(k.__name__ for k in KINDS[key])
            )
            raise InputError(f"{written} in {file} must be {kinds}, but it is {value!r}.")
        defaults[key] = (
            ",".join(map(str, value)) if key in _LISTS and isinstance(value, list) else value
        )
    return defaults
