"""Tests as a pytest file that needs nothing of ours."""

import builtins
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from deepwitness.programs.generation import literals
from deepwitness.programs.generation.loader import importable
from deepwitness.programs.generation.messages import Contract, Signature
from deepwitness.programs.generation.search import Test

HEADER = '"""Tests that deepwitness has generated'


@dataclass(frozen=True)
class Caller:
    """How one function is called in source."""

    file: str
    function: str
    signature: Signature
    contract: Contract

    def call(self, test: Test, by_name: Sequence[str] = (), function: str | None = None) -> str:
        named = zip(self.signature.kinds, test.arguments, strict=True)
        parts = [
            f"{name}=" * (place >= self.signature.positional)
            + (name if name in by_name else literals.source(value))
            for place, (name, value) in enumerate(named)
        ]
        return f"{function or self.function}({', '.join(parts)})"

    def body(self, test: Test) -> tuple[list[str], list[str]]:
        """A test's decorators and statements."""
        failure, changed = test.outcome.failure, dict(test.outcome.changed)
        values = dict(zip(self.signature.kinds, map(literals.source, test.arguments), strict=True))
        if failure is None:
            lines = [f"{name} = {values[name]}" for name in changed]
            lines += _assertion(self._result(test, list(changed)), *test.outcome.expects)
            return [], lines + [f"assert {name} == {text}" for name, text in changed.items()]
        mark = f"@pytest.mark.{'xfail' if test.outcome.ends else 'skip'}"
        lines = [self._result(test)]
        if failure.kind == "reference":
            reference = (self.contract.reference or "").rpartition(":")[2]
            own = self._result(test, function=_alias(reference))
            raised = test.outcome.expects[0] == "raises"
            lines = _assertion(lines[0], *test.outcome.expects) * raised
            lines += (
                _assertion(own, *test.outcome.expects)
                if raised
                else [f"assert {self._result(test)} == {own}"]
            )
        elif failure.kind in ("postcondition", "relation"):
            lines = [f"{name} = {text}" for name, text in values.items()]
            lines += [f"result = {self._result(test)}", f"assert {failure.subject}"]
        return [f"{mark}(reason={literals.source(failure.message)})"], lines

    def _result(self, test: Test, by_name: Sequence[str] = (), function: str | None = None) -> str:
        call, wrapper = (
            self.call(test, by_name, function or _alias(self.function, "")),
            self.signature.wrapper,
        )
        return f"{wrapper}({call})" if wrapper else call


def render(tests: Sequence[tuple[Caller, Test, str]], target: Path) -> str:
    """Each test comes with its docstring. `target` is where the file will be."""
    blocks, needs = [], dict[str, dict[str, str]]()
    for number, (caller, test, purpose) in enumerate(tests, 1):
        decorators, lines = caller.body(test)
        docstring = ['"""' + purpose.replace("\\", "\\\\").replace('"', "'") + '"""'] * bool(
            purpose
        )
        name = f"test_{caller.function.replace('.', '_').strip('_')}_{number}"
        blocks.append(
            "\n".join([*decorators, f"def {name}():", *(f"    {own}" for own in docstring + lines)])
        )
        how, text = test.outcome.expects
        names = [text] * (how == "raises" and not hasattr(builtins, text))
        names += caller.signature.imports if test.outcome.failure else []
        first = caller.function.split(".")[0]
        needs.setdefault(caller.file, {}).update(
            {own: own for own in names} | {_alias(first, ""): first}
        )
        if test.outcome.failure and test.outcome.failure.kind == "reference":
            file, _, reference = (caller.contract.reference or "").rpartition(":")
            other = reference.split(".")[0]
            needs.setdefault(file, {})[_alias(other)] = other
    body = "\n\n\n".join(blocks)
    loading = "\n".join(
        dict.fromkeys(line for file in needs for line in _imports(file, needs[file], target))
    )
    used = [
        own for own in ("asyncio", "math", "sys") if re.search(rf"\b{own}\.", f"{body} {loading}")
    ]
    standard = [f"import {own}" for own in used]
    standard += ["from importlib.util import module_from_spec, spec_from_file_location"] * (
        "spec_from" in loading
    )
    head = [
        f"{HEADER}.\n\nThey expect what the code did then, so read them. Failures are marked.\n"
        + '"""',
        "\n".join([*standard, *["from pathlib import Path"] * ("Path(" in loading)]),
        "import pytest" * ("pytest." in body),
        loading,
    ]
    return "\n\n".join(filter(None, head)) + f"\n\n\n{body}" * bool(body) + "\n"


def _alias(name: str, prefix: str = "reference_") -> str:
    """pytest would take a function whose name begins with `test` for a test."""
    return (prefix or "_" * name.lower().startswith("test")) + name


def _assertion(call: str, how: str, text: str) -> list[str]:
    if how == "raises":
        return [f"with pytest.raises({text}):", f"    {call}"]
    subject = {"repr": f"repr({call})", "type": f"type({call}).__name__"}.get(how, call)
    return [f"assert {subject} {'is' if how == 'is' else '=='} {text}" if how else call]


def _imports(file: str, names: dict[str, str], target: Path) -> list[str]:
    """Within the project the path is relative, so that the two can be moved together."""
    root, module = importable(file)

    def place(path: Path) -> str:
        here = target.resolve().parent
        if not all(own.is_relative_to(Path.cwd().resolve()) for own in (here, path)):
            return literals.source(str(path))
        relative = Path(os.path.relpath(path, here)).as_posix()
        return f"str(Path(__file__).parent / {literals.source(relative)})"

    first, lines = module.split(".")[0], [f"sys.path.insert(0, {place(root)})"]
    if first.isidentifier() and (first not in sys.stdlib_module_names or "." in module):
        listed = ", ".join(
            own if own == alias else f"{own} as {alias}" for alias, own in sorted(names.items())
        )
        return [*lines, f"from {module} import {listed}  # noqa: E402"]
    own = re.sub(r"\W", "_", module) + "_module"
    return [
        *lines,
        f'_spec = spec_from_file_location("{own}", {place(Path(file))})',
        f'sys.modules["{own}"] = _{own} = module_from_spec(_spec)',
        f"_spec.loader.exec_module(_{own})",
        *(f"{alias} = _{own}.{name}" for alias, name in sorted(names.items())),
    ]
