"""Run benchmarks, and put what each prints into its section of docs/benchmarks.md.

A benchmark that crashes changes nothing. One that finds a wrong result is still published.
In both cases the other benchmarks run, and the exit code is 1.
"""

import argparse
import os
import subprocess
import sys
import time

from benchmarks.page import PAGE, section_names, with_section
from benchmarks.running import TRIAL_VARIABLE, WRONG_RESULT


def run(name: str, trial: bool) -> bool:
    """Run one benchmark in a fresh process, and return whether all went well."""
    lines, started = [], time.perf_counter()
    command = [sys.executable, "-u", "-m", f"benchmarks.{name}"]
    environment = os.environ | {TRIAL_VARIABLE: "1" if trial else "", "PYTHONUTF8": "1"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, encoding="utf-8", env=environment, cwd=PAGE.parents[1]
    ) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode in (0, WRONG_RESULT) and not trial:
        PAGE.write_text(with_section(PAGE.read_text("utf-8"), name, lines), "utf-8")
    print(f"\n{name} took {time.perf_counter() - started:.0f} s.\n", file=sys.stderr)
    return process.returncode == 0


def main() -> None:
    known = section_names(PAGE.read_text("utf-8"))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default, all of {', '.join(known)}")
    parser.add_argument("--trial", action="store_true", help="use a few inputs, and write nothing")
    chosen = parser.parse_args()
    if unknown := set(chosen.names) - set(known):
        parser.error(f"there is no benchmark {unknown.pop()}. Choose from {', '.join(known)}.")
    failed = [name for name in chosen.names or known if not run(name, chosen.trial)]
    if failed:
        sys.exit(f"These benchmarks crashed or found a wrong result: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
