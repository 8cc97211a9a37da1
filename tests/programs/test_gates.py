"""A gate on generated tests does not pass when none was run."""

from pathlib import Path


def test_max_failures_is_undecided_without_a_test(cli):
    Path("subject.py").write_text("def inverse(x: int):\n    return 1 / x\n")
    arguments = (
        "subject.py:inverse",
        "--pre",
        "x == 7919",
        "--max-steps",
        "0",
        "--max-failures",
        "0",
    )
    status, printed, _ = cli("code", "test", *arguments)
    assert status == 4
    assert "no test was run" in printed
