"""Repeated options, and the defaults that a project sets."""

import json
from pathlib import Path

import pytest

from deepwitness.cli import execution
from deepwitness.options.declaration import declarations
from scripts.reference import COMMANDS

LIST_METAVARS = {"NAMES", "COLUMNS", "RANGES", "AIMS", "A,B,C", "LAYER..."}


@pytest.fixture
def received(cli, monkeypatch):
    """Runs a command line, and returns the arguments that its Python function would get."""
    calls = []
    monkeypatch.setattr(execution, "call", lambda _, **options: calls.append(options))

    def run(*words):
        status, _, error = cli(*words)
        assert status == 0, error
        return calls.pop()

    return run


@pytest.mark.parametrize("name", COMMANDS)
def test_every_list_option_adds_up(received, name):
    words, expected = name.split(), {}
    for parameter in declarations(COMMANDS[name]):
        flag = parameter.flag
        if parameter.option.metavar in LIST_METAVARS:
            words += [flag, "1,2", f"{flag}=3"]
            expected[parameter.name] = "1,2,3"
        elif parameter.is_required:
            words += ["x"] if parameter.is_argument else [flag, "x"]
    assert received(*words).items() >= expected.items()


def test_the_users_own_command_is_left_alone(received):
    own = ["python", "--criterion", "a", "--criterion", "b"]
    arguments = received("code", "cover", "f.py", "--criterion", "node", "--", *own)
    assert (arguments["criterion"], list(arguments["command"])) == ("node", own)


def test_a_second_property_is_not_dropped(cli):
    status, _, error = cli("verify", "m.onnx", "--property", "a.vnnlib", "--property", "b.vnnlib")
    assert status == 2
    assert "--property is given 2 times" in error


def test_the_command_line_replaces_a_projects_list(received):
    Path("pyproject.toml").write_text('[tool.deepwitness]\nfrozen = ["a", "b"]\n')
    assert received("attack", "m", "d")["frozen"] == "a,b"
    assert received("attack", "m", "d", "--frozen", "c", "--frozen", "d")["frozen"] == "c,d"


def test_a_run_names_the_project_whose_defaults_it_took(cli, small, monkeypatch):
    project = Path("pyproject.toml").resolve()
    project.write_text("[tool.deepwitness]\nfirst = 2\neps = 0.1\n")
    Path("below").mkdir()
    monkeypatch.chdir("below")
    note = f"Defaults from {project}: --first 2"
    assert cli("inspect", *small)[1].splitlines()[0] == note
    result = json.loads(cli("inspect", *small, "--json")[1])
    assert (result["inputs"], result["notes"][0]) == (2, note)
    assert "pyproject.toml" not in cli("inspect", *small, "--first", "3")[1]
