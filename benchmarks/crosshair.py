"""`code test` beside CrossHair, with coverage.py counting the branches of both."""

import ast
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

from benchmarks import program_subjects
from benchmarks.environments import peer_python, peer_version
from benchmarks.measuring import timed
from benchmarks.python_processes import COVERAGE_PY, PYTEST, judged, quietly, source_of
from benchmarks.running import exit_if_wrong, paragraph, row, sized
from deepwitness import code

SECONDS = sized(10, 2)
OPTIONS = ["--coverage_type=path", f"--per_condition_timeout={SECONDS}"]
"""With a time limit, CrossHair no longer stops after a few paths that find nothing new."""
LIBRARY = {
    "colorsys.rgb_to_hls": "float float float",
    "colorsys.hsv_to_rgb": "float float float",
    "difflib._format_range_context": "int int",
    "email._parseaddr._parsedate_tz": "str",
    "fnmatch.translate": "str",
    "html.unescape": "str",
    "ntpath.splitdrive": "str",
    "nturl2path.url2pathname": "str",
    "posixpath.commonpath": "list[str]",
    "subprocess.list2cmdline": "list[str]",
    "textwrap.dedent": "str",
    "urllib.parse._splitparams": "str",
}
EXAMPLES = """
import signal
from contextlib import suppress
import subject
signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
for line in open("examples.txt"):
    signal.alarm(2)
    with suppress(Exception):
        eval(line, vars(subject))
"""


def subjects():
    """Both tools get the same file. A library's function gains annotations there."""
    for name, types in LIBRARY.items():
        module, _, function = name.rpartition(".")
        tree = ast.parse(source_of(module))
        (definition,) = (node for node in tree.body if getattr(node, "name", "") == function)
        for parameter, hint in zip(definition.args.args, types.split(), strict=True):
            parameter.annotation = ast.parse(hint, mode="eval").body
        yield name, function, ast.unparse(tree)
    text = source_of(program_subjects.__name__)
    yield from ((node.name, node.name, text) for node in ast.parse(text).body[1:])


def branches(*command: object) -> int:
    return judged("subject.py", *command)["totals"]["covered_branches"]


def compare(name: str, function: str) -> tuple[int, int, bool]:
    """Print the function's row. Return both counts, and whether our test file does as we say."""
    target = f"subject.py:{function}"
    command = [peer_python("crosshair"), "-m", "crosshair", "cover", *OPTIONS]
    with ThreadPoolExecutor(1) as beside:
        running = beside.submit(timed, quietly, *command, f"subject.{function}")
        ours, our_time = timed(code.test, target, criterion="branch", budget=SECONDS)
        theirs, their_time = running.result()
    if theirs.returncode:
        sys.exit(f"CrossHair failed on {name}: {theirs.stderr}")
    Path("examples.txt").write_text(theirs.stdout)
    again = code.cover(target, [sys.executable, *PYTEST, ours.test_file], criterion="branch")
    on_import = branches("import_only.py")
    counts = branches(*PYTEST, ours.test_file) - on_import, branches("examples.py") - on_import
    row(f"`{name}`", *counts, f"{our_time:.1f} s", f"{their_time:.1f} s")
    same = again.criteria["branch"].covered == ours.criteria["branch"].covered
    return *counts, again.passed and same


def main() -> None:
    peer = f"CrossHair {peer_version('crosshair', 'crosshair-tool')}"
    paragraph(
        f"Both tools run at the same time, each on one core. Ours has `--criterion branch --budget "
        f"{SECONDS}`, and {peer} has `cover {' '.join(OPTIONS)}`. The branches are counted by "
        f"{COVERAGE_PY}."
    )
    row("function", "branches that we cover", f"that {peer} covers", "our time", "its time")
    results = {}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("examples.py").write_text(EXAMPLES)
        Path("import_only.py").write_text("import subject")
        for name, function, text in [*subjects()][:: sized(1, 10)]:
            Path("subject.py").write_text(text)
            results[name] = compare(name, function)
    ours, theirs, _ = zip(*results.values(), strict=True)
    row(f"all {len(results)}", sum(ours), sum(theirs), "", "")
    wrong = [name for name, (*_, right) in results.items() if not right]
    exit_if_wrong([f"Our tests of `{name}` fail, or cover other branches." for name in wrong])


if __name__ == "__main__":
    main()
