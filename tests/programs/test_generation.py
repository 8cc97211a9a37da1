import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from deepwitness import InputError, code, replay
from tests import networks
from tests.programs.writing import PYTEST, counts, entries, run, texts, write

FOUR = """
def f(a: int, b: int, c: int, d: int):
    if a <= b:
        c += 1
    else:
        d += 1
        if c == 2 * d:
            assert a > d
"""


def generate(source, **options):
    return code.test(write("subject.py", source) + ":f", **{"max_steps": 300} | options)


def check_file(result):
    """The written tests pass, and cover what was reported."""
    again = code.cover("subject.py:f", [*PYTEST, result.test_file])
    assert again.passed, result.test_file.read_text()
    for key in result.criteria:
        assert texts(again, key, "covered") == texts(result, key, "covered")


@pytest.mark.parametrize("generator", ["auto", "guided", "depth-first", "breadth-first"])
def test_the_published_program_of_four_variables(generator):
    result = generate(FOUR, generator=generator)
    assert (result.stop_reason, result.tests) == ("complete", 4)
    assert [(own.kind, own.line) for own in result.findings] == [("assertion", 7)]
    a, b, c, d = eval(result.findings[0].call[1:])
    assert b < a <= d + 1 == c / 2
    assert counts(result, "mcdc") == (6, 0, 0)


@pytest.mark.parametrize(
    ("parameters", "condition"),
    [
        ("x: int, y: int", "x * 37 + 11 == 1000 * y and y > 5000"),
        ("x: int", "x // -7 == 1234 and x % -7 == -3"),
        ("x: int", "x & 0xF0F0 == 0x3050 and x >> 16 == 77"),
        ("x: float", "x * 3.0 > 1000.5 and x * 3.0 < 1000.6"),
        ("x: float", "not x < 0.0 and not x >= 0.0"),
        ("x: float", "x + 1.0 == x and x < 1e30 and x > 0.0"),
        ("s: str", "s[::-1].upper() == 'OLLEH' and s[0].islower()"),
        ("s: str", "[int(own) for own in s.split(':') if own.isdigit()] == [41, 7]"),
        ("v: list[int]", "len(v) == 4 and sum(v) == 98765 and v == sorted(v) and v[0] > 999"),
        ("v: tuple[int, str], on: bool", "on and len(v[1]) == 1 and ord(v[1]) == v[0] - 4321"),
        ("x: int | None, *, k: int = 0", "x is not None and x - k == 98765 * 3"),
    ],
)
def test_the_solver_finds_a_needle(parameters, condition):
    result = generate(
        f"def f({parameters}):\n    if {condition}:\n        return 1",
        generator="guided",
        criterion="branch",
        max_steps=600,
    )
    assert counts(result, "branch") == (2, 0, 0)


def test_unreachable_after_a_complete_exploration_and_replay_proves_it_again():
    source = """
    def f(x: int, y: int):
        if x > y and y > 3:
            if x < 5:
                return "never"
        return "fine"
    """
    result = generate(source)
    assert [own.line for own in entries(result, "node", "unreachable")] == [4]
    assert replay(result.suite).passed
    check_file(result)


@pytest.mark.parametrize(
    "source",
    [
        "import zlib\ndef f(x: int):\n    if zlib.crc32(b'%d' % x) == 12345:\n        return 1",
        "def f(x: int):\n    if hash((x, 1)) == 12345:\n        return 1",
        "import os\ndef f(x: int):\n    if os.environ.get('RARE'):\n        return 1",
        "seen = []\ndef f(x: int):\n    if seen:\n        return 1",
        "n = 0\ndef f(x: int):\n    global n\n    n += 1\n    if n > 10**9:\n        return 1",
        "def f(x: int, other=None):\n    if other:\n        return 1",
        "def f(s: str):\n    if len(s) > 100:\n        return 1",
        "def f(n: int):\n    k = 0\n    while k < n < 10**9:\n        k += 1\n"
        "    if k == 77777777:\n        return 1",
        "def f(s: str):\n    if len(s) == 1 and s.isdigit() and ord(s) > 70000:\n        return 1",
        "def f(x: float):\n    if x > 1.0 and (x + 0.1) - 0.1 != x:\n        return 1",
        *(
            f"def f(x: {kind}):\n    try:\n        {text}\n    except Exception:\n        return 1"
            for kind, text in [
                ("float", "'%d%%' % x"),
                ("int", "f'{x:c}'"),
                ("int", "'{:.1f}'.format(x)"),
            ]
        ),
        *(
            f"import math\ndef f(x: int):\n    try:\n        {text}\n    except OverflowError:\n"
            "        return 1"
            for text in ["chr(x)", "x < 0 and math.sqrt(x)"]
        ),
        "def f(x: int):\n    if isinstance(OSError(x, ''), FileNotFoundError):\n        return 1",
        "def f(x: int):\n    if float(x) != x:\n        return 1",
        "import math\ndef f(x: float):\n    if 0.0 < x < 9.0 and math.sin(x) == 0.123456:\n"
        "        return 1",
    ],
)
def test_what_some_call_could_reach_is_never_called_unreachable(source):
    result = generate(source, max_steps=40, generator="guided", timeout=0.2)
    assert [own.unreachable for own in result.criteria.values()] == [0, 0, 0]


def test_a_proof_up_to_a_length_says_so():
    result = generate("def f(s: str):\n    if len(s) > 3:\n        return 1", max_length=3)
    assert counts(result, "branch") == (1, 1, 0)
    assert "up to a length of 3" in result.notes[0]


ABSOLUTE = """
def f(x: int):
    if x == 4321:
        raise KeyError(x)
    return -x if x < -1 else x

def right(x):
    return abs(x)
"""


@pytest.mark.parametrize(
    ("options", "found"),
    [
        ({}, ["exception f(4321)"]),
        ({"raises": "LookupError"}, []),
        ({"pre": "x < 100", "post": "result >= 0"}, ["postcondition f(-1)"]),
        ({"pre": "0 < x < 100", "relation": "f(-x) == result"}, ["relation f(1)"]),
        ({"pre": "x < 100", "reference": "subject.py:right"}, ["reference f(-1)"]),
    ],
)
def test_each_oracle(options, found):
    result = generate(ABSOLUTE, **options)
    assert [f"{own.kind} {own.call}" for own in result.findings] == found
    check_file(result)
    assert run([*PYTEST, "--runxfail", result.test_file]).returncode == len(found)


def test_a_hang_an_exit_and_a_crash_are_findings():
    source = """
    import os, sys
    def f(x: int):
        print("noise")
        while x == 11:
            pass
        if x == 22:
            sys.exit(1)
        if x == 33:
            os.kill(os.getpid(), 9)
        return x
    """
    result = generate(source, timeout=0.3, max_steps=20, max_failures=0)
    assert {own.kind: own.call for own in result.findings} == {
        "hang": "f(11)",
        "exit": "f(22)",
        "crash": "f(33)",
    }
    assert not result.passed
    check_file(result)


@pytest.mark.parametrize(
    "source",
    [
        "def f(v: list[int]):\n    if len(v) > 1:\n        v.pop()",
        "def f(n: int):\n    if n > 3:\n        yield n",
        "async def f(s: str):\n    return s.strip() or None",
        "def f(x: float):\n    return {x} if x > 1 else object() if x < 0 else x * float('nan')",
        "import random\ndef f(x: int):\n    return random.random() if x else 0",
    ],
)
def test_the_written_file_passes_for_any_kind_of_result(source):
    check_file(generate(source, max_steps=12))


def test_a_seeded_run_repeats_and_replay_sees_the_mending(cli):
    write("subject.py", ABSOLUTE)
    for name in "ab":
        cli(
            "code",
            "test",
            "subject.py:f",
            "--generator",
            "fuzz",
            "--max-steps",
            30,
            "--out",
            name,
            "--test-file",
            f"test_{name}.py",
        )
    assert Path("test_a.py").read_text() == Path("test_b.py").read_text()
    assert replay("a").passed
    write("subject.py", ABSOLUTE.replace("raise KeyError(x)", "return x"))
    status, out, _ = cli("replay", "a", "--json")
    assert (status, json.loads(out)["fixed"]) == (0, 1)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("def f(x: int, table: dict): pass", {}, "parameter 'table' of f is annotated dict"),
        ("def f(x): pass", {}, "parameter 'x' of f has no annotation"),
        ("import nothing_here\ndef f(x: int): pass", {}, "raised ModuleNotFoundError"),
        (FOUR, {"post": "reslt > 0"}, "result"),
        (FOUR, {"pre": "a > b > a"}, "no arguments meet"),
        (FOUR, {"raises": "Nonsense"}, "--raises"),
        (FOUR, {"test_file": "subject.py"}, "did not write it"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(source, options, message):
    with pytest.raises(InputError, match=message):
        generate(source, out="run", **options)
    assert not Path("run").exists()
    assert Path("subject.py").read_text() == source.lstrip("\n")


@pytest.mark.parametrize("result", ["zip([x + 1])", "(x + i for i in [1])", "lambda: x + 1"])
def test_results_that_cannot_be_compared_prove_no_mutant_equivalent(result):
    write("subject.py", f"def f(x: int):\n    return {result}")
    mutated = code.mutate("subject.py", max_steps=10)
    assert (mutated.equivalent, mutated.survived > 2) == (0, True)


def test_a_weak_test_leaves_mutants_and_the_generated_ones_kill_them():
    write(
        "subject.py",
        "def larger(a: int, b: int) -> int:\n    if a > b:\n        return a\n    return b + 0",
    )
    write(
        "test_weak.py", "from subject import larger\ndef test_it():\n    assert larger(2, 1) == 2"
    )
    result = code.mutate(
        "subject.py", [*PYTEST, "test_weak.py"], max_steps=50, test_file="test_more.py"
    )
    assert {own.change: (own.state, bool(own.test)) for own in result.mutants} == {
        "`a > b` becomes `a >= b`": ("equivalent", False),
        "`a > b` becomes `a <= b`": ("killed", False),
        "`return a` becomes `return None`": ("killed", False),
        "`return b + 0` becomes `return None`": ("survived", True),
        "`b + 0` becomes `b - 0`": ("equivalent", False),
        "`0` becomes `1`": ("survived", True),
    }
    again = code.mutate("subject.py", PYTEST, max_steps=50)
    assert (again.killed, again.survived, again.equivalent) == (4, 0, 2)
    assert replay(result.suite).passed


def test_mutants_need_tests_that_pass():
    write("test_bad.py", "def test_it():\n    assert False")
    with pytest.raises(InputError, match="fails with no mutant"):
        code.mutate(write("subject.py", FOUR), PYTEST)


def test_a_tiny_networks_paths_are_its_activation_patterns():
    module = nn.Sequential(nn.Linear(1, 3), nn.ReLU(), nn.Linear(3, 1))
    with torch.no_grad():
        module[0].weight[:, 0], module[0].bias[:] = (
            torch.tensor([1, -2, 4]),
            torch.tensor([-0.25, 1, -3]),
        )
    code.translate(networks.to_onnx(module, "model.onnx", (1,)), "subject.py")
    grid = torch.linspace(0, 1, 1001)[:, None]
    network = runpy.run_path("subject.py")["network"]
    assert np.allclose([network(x) for (x,) in grid.tolist()], module(grid).detach(), atol=1e-6)
    result = code.test(
        "subject.py:network", criterion="complete-path", pre="0.0 <= x0 <= 1.0", max_steps=100
    )
    lines = Path("subject.py").read_text().splitlines()
    zeroing = [str(n) for n, line in enumerate(lines, 1) if line.startswith("        h")]
    paths = {
        tuple(n not in own.split("-") for n in zeroing)
        for own in texts(result, "complete-path", "covered")
    }
    assert paths == set(map(tuple, (module[0](grid) > 0).tolist()))
    assert counts(result, "complete-path") == (len(paths), 8 - len(paths), 0)


def test_only_dense_networks_are_written_out():
    with pytest.raises(InputError, match=r"limit|Only dense"):
        code.translate(networks.to_onnx(networks.build("pooled"), "model.onnx"), "subject.py")
