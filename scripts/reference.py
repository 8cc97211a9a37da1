"""Write docs/reference from the registrations, the commands and the result types.

python scripts/reference.py
"""

import json
import typing
from collections.abc import Iterable, Iterator
from operator import attrgetter
from pathlib import Path

from pydantic import TypeAdapter

import deepwitness
from deepwitness.attacks import ATTACKS, traits_of
from deepwitness.cli.app import JSON_HELP
from deepwitness.conditions import CONDITIONS
from deepwitness.criteria import CRITERIA
from deepwitness.generators import GENERATORS
from deepwitness.hardening import METHODS
from deepwitness.options.catalogue import COMMANDS
from deepwitness.options.declaration import Section, declarations
from deepwitness.oracles import ORACLES
from deepwitness.programs.criteria import CODE_CRITERIA
from deepwitness.risks import RISKS
from deepwitness.tasks import TASKS
from deepwitness.validity import FILTERS

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- scripts/reference.py writes this page. -->"
REGISTRIES = {
    "Tasks": ("--task", TASKS),
    "Criteria": ("--criterion", CRITERIA),
    "Generators": ("--generator", GENERATORS),
    "Attacks": ("--attack", ATTACKS),
    "Oracles": ("--oracle", ORACLES),
    "Validity filters": ("--validity", FILTERS),
    "Hardening": ("harden --method", METHODS),
    "Risks": ("risk KIND", RISKS),
    "Conditions": ("--conditions", CONDITIONS),
    "Criteria for code": ("code cover --criterion", CODE_CRITERIA),
}


def function_of(command: str) -> typing.Any:
    return attrgetter(command.replace(" ", "."))(deepwitness)


def table(heads: list[str], rows: Iterable[list[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    escaped = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped)


def methods() -> Iterator[str]:
    yield "# Methods\n\nParameters follow a name, as in `pgd:steps=40`. Each has its default here."
    for title, (flag, registry) in REGISTRIES.items():
        heads, rows = ["name", "what it is", "parameters"], []
        for name in registry.names():
            defaults = (f"`{k}={v}`" for k, v in registry.choose(name).parameters.items())
            rows.append([f"`{name}`", registry.summary(name), ", ".join(defaults)])
            if registry is ATTACKS:
                own = traits_of(name)
                rows[-1] += [", ".join(own.norms), ", ".join(own.needs.words), own.etsi or ""]
        heads += ["norms", "needs", "ETSI"] * (registry is ATTACKS)
        yield f"## {title}\n\nFor `{flag}`.\n\n{table(heads, rows)}"


def options() -> Iterator[str]:
    yield "# Commands and options"
    uses: dict[tuple[Section, str, str, str], list[str]] = {}
    for name, command in COMMANDS.items():
        usage, flags = [name], []
        for declared in declarations(command):
            option = declared.option
            if declared.is_argument:
                usage.append(option.metavar)
                continue
            flags.append(f"`{declared.flag}`")
            spelling = f"{declared.flag} {option.metavar}".strip()
            row = declared.section, f"`{spelling}`", declared.help, "yes" if option.project else ""
            uses.setdefault(row, []).append(name)
        yield f"## `{' '.join(usage)}`\n\n{command.__doc__}\n\n{' '.join(flags)}".strip()
    uses[Section.OUTPUT, "`--json`", JSON_HELP, ""] = ["all"]
    heads = ["option", "meaning", "in `pyproject.toml`", "commands"]
    for section in Section:
        rows = ([*row[1:], ", ".join(uses[row])] for row in sorted(uses) if row[0] is section)
        yield f"## {section}\n\n{table(heads, rows)}"


def schema() -> str:
    """Later releases may add keys, so it forbids none."""
    results = {
        name.replace(" ", "-"): TypeAdapter(typing.get_type_hints(function_of(name))["return"])
        for name in COMMANDS
    }
    references, definitions = TypeAdapter.json_schemas(
        [(name, "serialization", own) for name, own in results.items()]
    )
    for definition in definitions["$defs"].values():
        for field in definition["properties"].values():
            field.pop("title", None)
    commands = {name: reference for (name, _), reference in references.items()}
    whole = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "What deepwitness prints for --json",
        "description": "$defs has an entry under each command's name, as in code-test.",
        "anyOf": [{"$ref": f"#/$defs/{name}"} for name in commands],
        "$defs": commands | definitions["$defs"],
    }
    return json.dumps(whole, indent=1) + "\n"


def pages() -> dict[str, str]:
    texts = {"methods.md": methods(), "options.md": options()}
    written = {name: "\n\n".join([NOTICE, *blocks]) + "\n" for name, blocks in texts.items()}
    return written | {"results.schema.json": schema()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for file, text in pages().items():
        (FOLDER / file).write_text(text, encoding="utf-8")
