"""Methods in a user's own file or package get the judge, the suite, replay and the report."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import deepwitness
from deepwitness.criteria import CRITERIA
from deepwitness.extend import contracts, register_criterion
from deepwitness.oracles import ORACLES
from deepwitness.tasks import TASKS
from tests import networks, tiny_detector, tiny_segmenter
from tests.independent import exported

METHODS = '''
from __future__ import annotations

import numpy as np
import torch

from deepwitness.extend import *


class Off(Criterion):
    def __init__(self, model, *, below: float = 0.0):
        super().__init__()
        self.groups = {layer.name: layer.size for layer in model.layers}
        self.below = below

    def values(self, trace):
        return torch.cat([layer.flatten(1) for layer in trace.pre_activations], dim=1)

    def hits(self, trace, covered):
        return Hits.among_open(self.values(trace) < self.below, covered)


class FirstRowOnly(Off):
    def values(self, trace):
        return super().values(trace)[:1]


class Raising(Off):
    def values(self, trace):
        return 1 / 0


@attack(norms=("linf",), needs=Access.LABELS)
def corners(trial, *, steps=100):
    for _ in trial.steps(steps):
        trial.evaluate(trial.box.random_corners(trial.rng))


@attack(norms=("linf",), needs=Access.LABELS)
def unseeded(trial):
    for _ in trial.steps(100):
        trial.evaluate(trial.box.random_corners(np.random.default_rng()))


class Uniform:
    def __init__(self, setting):
        pass

    def propose(self, search):
        seeds = search.random_seeds(16)
        points = search.region.box(seeds).uniform(search.rng)
        return Proposal("uniform", points, search.corpus.seed_tests[seeds])


class Outside(Uniform):
    def propose(self, search):
        proposal = super().propose(search)
        return Proposal("outside", proposal.points + 5, proposal.parents)


class FirstScore(Oracle):
    has_targets = False

    def __init__(self, context, *, most=0.5):
        super().__init__(context)
        self.most = most

    def margin(self, trace, seeds, targets=None):
        return trace.scores[:, 0] - self.most

    def confirm(self, inputs, seeds):
        failed = self.model.original_outputs(inputs)[:, 0] > self.most
        return Verdicts(failed, self.model.original_answers(inputs))

    def statement(self):
        return f"the first score exceeds {self.most}"


class Backwards(FirstScore):
    def margin(self, trace, seeds, targets=None):
        return -super().margin(trace, seeds)


class Signs(OutputTask):
    """Outcome k + 1 says that output k has the wrong sign."""

    def outcome_scores(self, scores, expected):
        wrong = scores * torch.from_numpy(np.where(expected > 0, -1.0, 1.0))
        return torch.nn.functional.pad(wrong, (1, 0)), torch.zeros(len(scores), dtype=torch.int64)

    def outcome_count(self, outputs):
        return outputs + 1

    def describe_difference(self, reference):
        return f"an output has another sign than {reference}"


class Lenient(Signs):
    def differs(self, answers, expected):
        return np.zeros(len(answers), dtype=bool)


class WrongGoals(Off):
    has_neuron_goals = True

    def goals(self, requirements=None):
        ids = np.arange(self.total) if requirements is None else requirements
        layers = np.searchsorted(self.starts, ids, side="right") - 1
        return Goals(ids, layers, ids - self.starts[layers], ids * 0.0, ids + np.inf)


class Loose(Off):
    def __init__(self, model, *, below: float = 0, shift=None, reduce=np.mean):
        super().__init__(model, below=below + (shift or 0))
'''


@pytest.fixture(autouse=True)
def _methods():
    Path("mine.py").write_text(METHODS)


def forget_loaded_files(monkeypatch):
    for registry in (CRITERIA, ORACLES, TASKS):
        monkeypatch.setattr(registry, "_from_files", {})


@pytest.mark.parametrize(
    ("check", "sound", "faulty", "rule"),
    [
        (contracts.check_criterion, "Off", "FirstRowOnly", "order does not matter"),
        (contracts.check_criterion, "Loose", "WrongGoals", "lies within the goal"),
        (contracts.check_attack, "corners", "unseeded", "repeats exactly"),
        (contracts.check_generator, "Uniform", "Outside", "is in the region"),
        (contracts.check_oracle, "FirstScore", "Backwards", "margin is positive"),
        (contracts.check_task, "Signs", "Lenient", "differs exactly"),
    ],
)
def test_each_contract_passes_a_sound_method_and_catches_a_faulty_one(check, sound, faulty, rule):
    check(f"mine.py:{sound}")
    with pytest.raises(AssertionError, match=rule):
        check(f"mine.py:{faulty}")


def test_built_in_methods_pass_the_exported_contracts():
    contracts.check_criterion("kmnc:k=5")
    contracts.check_attack("pgd")
    contracts.check_generator("concolic")
    contracts.check_oracle("robustness")


@pytest.mark.parametrize("task", [*TASKS.names(), "embedding:threshold=0.5"])
def test_every_task_passes_its_contract(task):
    detector, segmenter = tiny_detector.example(3), tiny_segmenter.example(3)
    particulars = {
        "regression": {"tolerance": 0.5},
        "detection": {"model": detector[0], "data": detector[1], "boxes": "yolov5"},
        "segmentation": {"model": segmenter[0], "data": segmenter[1]},
    }
    contracts.check_task(task, **particulars.get(task, {}))


ABLE = """
from deepwitness.tasks.regression import Regression

class Near(Regression):
    def __init__(self):
        super().__init__(0.5)

class HalfMeasured(Near):
    def metrics(self, answers, expected):
        return {"near": float((~self.differs(answers, expected)).mean())}

class Measured(HalfMeasured):
    def class_metrics(self, answers, expected):
        return {}

class ErrorRate(Measured):
    def metrics(self, answers, expected):
        return {"far": float(self.differs(answers, expected).mean())}

class Flat(Measured):
    def damage(self, answers, expected):
        return self.differs(answers, expected).astype(float)

    def damage_loss(self, scores, expected):
        return scores.detach().sum(1)
"""


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("HalfMeasured", "all the methods of MeasuredTask, or none"),
        ("ErrorRate", "higher for better answers"),
        ("Flat", "the damage loss has a gradient"),
    ],
)
def test_the_contract_checks_each_ability_of_a_task(name, rule):
    Path("able.py").write_text(ABLE)
    with pytest.raises(AssertionError, match=rule):
        contracts.check_task(f"able.py:{name}")


def test_a_criterion_measures_what_it_defines():
    module, inputs = (
        networks.dense(([[1.0], [-1], [0]], [0, 0, 1]), ([[1, 1, 1]] * 2, [0, 1])),
        [[0.5]],
    )
    for below, covered in ((-1, 0), (0, 1), (0.75, 2), (2, 3)):
        result = deepwitness.cover(module, inputs, criterion=f"mine.py:Off:below={below}")
        assert result.criteria["mine.py:Off"].covered == covered
    result = deepwitness.cover(module, inputs, criterion="mine.py:Loose:below=0.25:shift=0.5")
    assert result.criteria["mine.py:Loose"].covered == 2


def test_a_task_finds_the_inputs_whose_signs_can_flip():
    module, seeds = torch.nn.Linear(2, 2), torch.tensor([[0.55, 0.9], [0.9, 0.42], [0.9, 0.1]])
    module.load_state_dict({"weight": torch.eye(2), "bias": torch.full((2,), -0.5)})
    result = deepwitness.attack(module, seeds, 0.1, task="mine.py:Signs")
    assert [found.row for found in result.breaks] == [0, 1]
    arrays = exported(result)
    x, seed_x = arrays["x"][arrays["failed"]], arrays["seed_x"][arrays["failed"]]
    assert ((x > 0.5) != (seed_x > 0.5)).any(1).all()


@pytest.mark.parametrize(
    "option", ["criterion=mine.py:Off", "oracle=mine.py:FirstScore:most=0", "task=mine.py:Signs"]
)
def test_a_suite_runs_its_file_only_with_trust_and_reports_without_it(
    option, small, cli, monkeypatch
):
    data = "inputs.npy"
    np.save(data, np.load(small[1])["x"])
    arguments = small[0], data, "--eps=0.2", "--max-steps=3", "--out=run", f"--{option}"
    assert cli("test", *arguments)[0] == cli("test", *arguments, "--resume")[0] == 0
    result = json.loads(Path(deepwitness.report("run", "before.json").report).read_text())
    assert "deepwitness replay . --trust" in Path("run/report.html").read_text()
    shutil.move("mine.py", "run")
    forget_loaded_files(monkeypatch)
    code, _, errors = cli("replay", "run")
    assert (code, "Pass --trust" in errors) == (2, True)
    assert cli("report", "run")[0] == cli("export", "run", "e.npz")[0] == 0
    assert json.loads(Path(deepwitness.report("run", "after.json").report).read_text()) == result
    assert cli("combine", "run", "run", "--trust")[0] == 0
    forget_loaded_files(monkeypatch)
    assert cli("replay", "run", "--trust")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cover --criterion=mine.py:Uniform", "is no criterion"),
        ("cover --criterion=mine.py:Of", "Did you mean 'Off'"),
        ("cover --criterion=mine.py:Off:below=x", "must be a finite float"),
        ("cover --criterion=mine.py", "mine.py:NAME"),
        ("cover --criterion=mine.py:Off:model=1", "keyword-only"),
        ("cover --criterion=yours.py:Off", "yours.py does not exist"),
        ("cover --criterion=mine.py:Raising", "your own code"),
        ("attack --eps=0.1 --attack=mine.py:Uniform", "@attack"),
    ],
)
def test_a_mistake_in_a_method_is_not_called_our_bug(arguments, message, small, cli):
    command, *options = arguments.split()
    code, _, errors = cli(command, *small, *options)
    assert (code, message in errors) == (2, True)


MET = "Hits.among_open(self.values(trace) < self.below, covered)"
MARGIN = "trace.scores[:, 0] - self.most"
PROPOSAL = 'Proposal("uniform", points, search.corpus.seed_tests[seeds])'


@pytest.mark.parametrize(
    ("method", "right", "wrong", "message"),
    [
        ("criterion=Off", "super().__init__()", "pass", "must call super"),
        ("criterion=Off", "self.groups =", "self.group =", "must set self.groups"),
        ("criterion=Off", "below: float = 0.0", "below", "has no default"),
        ("criterion=Off", "def hits", "def hit", "hits is not implemented"),
        ("criterion=Off", MET, "self.values(trace) < 0", "must return Hits"),
        ("criterion=Off", " < self.below", "", "takes booleans"),
        ("criterion=Off", " < self.below", ".repeat(1, 2) < 0", "takes booleans of shape"),
        ("criterion=Off", MET, "Hits(np.array([0]), np.array([self.total]))", "requirements from"),
        ("criterion=Off", "import torch", "torch", "at line 5 of mine.py"),
        ("generator=Uniform", "(self, setting)", "(self)", "does not take the arguments"),
        ("generator=Uniform", PROPOSAL, "points", "must return a Proposal"),
        ("generator=Uniform", '"uniform", points', '"u", points.flatten(1)', "tensor of shape"),
        ("generator=Uniform", '"uniform", points', '"u", points.double()', "torch.float32"),
        ("oracle=FirstScore", "super().__init__(context)", "pass", "must call super"),
        ("oracle=FirstScore", MARGIN, "trace.scores[:, :1]", "margins as a tensor of shape"),
        ("oracle=FirstScore", "Verdicts(failed", "(failed", "must return Verdicts"),
        ("task=Signs", "Signs(OutputTask)", "Signs", "subclass of OutputTask"),
        ("task=Signs", ", dtype=torch.int64", "", "as torch.int64"),
    ],
)
def test_a_broken_rule_is_named(method, right, wrong, message, small):
    Path("mine.py").write_text(METHODS.replace(right, wrong, 1))
    kind, name = method.split("=")
    with pytest.raises(deepwitness.InputError, match=message):
        deepwitness.test(
            small[0], np.load(small[1])["x"], 0.1, max_steps=2, **{kind: f"mine.py:{name}"}
        )


def test_coverage_is_not_resumed_under_an_edited_criterion(small, cli):
    arguments = "cover", *small, "--criterion=mine.py:Off", "--out=run"
    assert cli(*arguments)[0] == cli(*arguments, "--resume")[0] == 0
    Path("mine.py").write_text(METHODS.replace("< self.below", "< -1e9"))
    assert "its record does not hold" in cli(*arguments, "--resume")[2]


def test_a_projects_paths_start_at_its_own_folder(small, cli, monkeypatch):
    Path("names.txt").write_text("a\nb\nc\nd\n")
    Path("pyproject.toml").write_text(
        '[tool.deepwitness]\ncriterion = ["nc", "mine.py:Off:below=0.1"]\nclasses = "names.txt"'
    )
    files = [Path(file).resolve() for file in small]
    Path("below").mkdir()
    monkeypatch.chdir("below")
    assert list(json.loads(cli("cover", *files, "--json")[1])["criteria"]) == ["nc", "mine.py:Off"]


def test_a_suite_asks_for_the_package_that_it_was_made_with():
    with pytest.raises(deepwitness.InputError, match="'off', which is not installed"):
        CRITERIA.restore("off", {})


def test_a_built_in_name_cannot_be_taken_over():
    with pytest.raises(deepwitness.InputError, match="nc exists already"):
        register_criterion("nc")(type("Fake", (), {}))


def test_an_installed_package_registers_its_methods(small):
    Path("site/mine-1.dist-info").mkdir(parents=True)
    Path("site/mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    Path("site/mine-1.dist-info/entry_points.txt").write_text("[deepwitness]\nmine = methods\n")
    Path("site/methods.py").write_text(METHODS + "\nregister_criterion('off')(Off)\n")
    script = (
        "import sys, deepwitness\n"
        "result = deepwitness.cover(*sys.argv[1:], criterion='off')\n"
        "print(*result.criteria, 'off' in deepwitness.list().criteria)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(["site", *sys.path])}
    command = [sys.executable, "-c", script, *small]
    assert subprocess.check_output(command, env=environment, text=True) == "off True\n"


def test_replay_does_not_take_a_criterions_goals_for_its_hits(small):
    sound = METHODS.replace("ids * 0.0, ids + np.inf", "ids - np.inf, ids * 0.0")
    Path("mine.py").write_text(sound)
    suite = deepwitness.cover(*small, criterion="mine.py:WrongGoals").suite
    assert deepwitness.replay(suite, trust=True).passed
    Path("mine.py").write_text(sound.replace("< self.below", "< -1e9"))
    (problem,) = deepwitness.replay(suite, trust=True).problems
    assert "of what it is said to cover" in problem


@pytest.mark.parametrize(
    ("decorator", "changes", "message"),
    [
        ("@attack", "trial.zeros()", "@attack needs its norms"),
        ("@attack(norms=('linf',))", "trial.zeros()[1:]", "Keep tensors in trial.state"),
    ],
)
def test_a_mistake_in_an_attack_is_named(decorator, changes, message, small):
    source = f"{decorator}\ndef faulty(trial):\n    trial.evaluate({changes})\n"
    Path("mine.py").write_text(f"{METHODS}\n{source}")
    with pytest.raises(deepwitness.InputError, match=message):
        deepwitness.attack(*small, 0.1, attack="mine.py:faulty")
