"""Defaults for options, from `[tool.deepwitness]` in the nearest `pyproject.toml`."""

import tomllib
from pathlib import Path
from typing import Any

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


def read_defaults() -> dict[str, Any]:
    here = Path.cwd()
    files = (folder / "pyproject.toml" for folder in (here, *here.parents))
    if (file := next((file for file in files if file.is_file()), None)) is None:
        return {}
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
