"""The shape of the program: options are declared once, and commands reach the judge directly."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest

import deepwitness
from deepwitness.engine.judge import Judge
from deepwitness.options import kinds
from deepwitness.options.catalogue import COMMANDS
from deepwitness.options.commands import CoverOptions
from deepwitness.options.declaration import Option, command

MOST_FRAMES = 8
PACKAGE = Path(deepwitness.__file__).parent


def test_one_declaration_gives_a_flag_a_keyword_a_check_and_a_record(cli, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Wider(CoverOptions):
        """Cover."""

        patience: Annotated[int, Option("N", "Wait.", kinds.integer(), recorded=True)] = 3

    @command(Wider)
    def cover(options):
        print(options.recorded()["patience"])

    monkeypatch.setitem(COMMANDS, "cover", Wider)
    monkeypatch.setitem(vars(deepwitness), "cover", cover)
    assert cli("cover", "m", "d", "--patience", "7")[:2] == (0, "7\n")
    assert "Wait. The default is 3." in cli("cover", "--help")[1]
    assert "--patience must be a whole number" in cli("cover", "m", "d", "--patience=-1")[2]
    assert inspect.signature(cover).parameters["patience"].default == 3


def test_help_shows_the_common_options_before_the_named_groups(cli):
    text = cli("audit", "--help")[1]
    places = [
        text.index(words) for words in ("--eps", "--budget", "─ Model", "--weights", "─ Gates")
    ]
    assert max(places[:2]) < places[2] < places[3] < places[4]


@pytest.mark.parametrize(
    ("name", "eps"), [("test", 0.1), ("attack", 0.2), ("audit", 0.2), ("verify", 0.2)]
)
def test_few_frames_lie_between_a_command_and_the_judge(name, eps, forty, monkeypatch):
    depths, judge = [], Judge.judge

    def measuring(self, proposal):
        frame, files = inspect.currentframe(), []
        while frame := frame.f_back:
            files.append(Path(frame.f_code.co_filename))
        ours = [file for file in files if file.is_relative_to(PACKAGE)]
        outermost = max(i for i, file in enumerate(ours) if file.parent.name == "commands")
        depths.append(outermost + 2)  # Both the command's function and the judge count.
        return judge(self, proposal)

    monkeypatch.setattr(Judge, "judge", measuring)
    getattr(deepwitness, name)(*forty, eps, max_steps=10)
    assert 0 < max(depths) <= MOST_FRAMES
