"""Writing generated tests as a pytest file, which does not import deepwitness.

A test is a call's arguments and their outcome. `outcome.expects` says what can be asserted: a check
(`==`, `is`, `repr`, `type` or `raises`) and its operand. The *contract* holds the user's
conditions, and a reference function that must give the same results.
"""

import builtins
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from deepwitness.programs.generation import literals
from deepwitness.programs.generation.loader import importable
from deepwitness.programs.generation.messages import Contract, Signature
from deepwitness.programs.generation.search import Test

REFERENCE_PREFIX = "reference_"
HEADER = '"""Tests that deepwitness has generated'
"""A file that starts like this may be overwritten by a later run."""


@dataclass(frozen=True)
class CallWriter:
    """Writes the calls of one function, and tests around them, as source."""

    file: str
    function: str
    signature: Signature
    contract: Contract

    def call(self, test: Test, by_name: Sequence[str] = (), function: str | None = None) -> str:
        """Return the call. The arguments `by_name` are written as variables, not as literals."""
        arguments = []
        named_values = zip(self.signature.kinds, test.arguments, strict=True)
        for index, (name, value) in enumerate(named_values):
            text = name if name in by_name else literals.source(value)
            arguments.append(text if index < self.signature.positional else f"{name}={text}")
        return f"{function or self.function}({', '.join(arguments)})"

    def body(self, test: Test) -> tuple[list[str], list[str]]:
        """Return a test's decorators and its statements."""
        outcome, failure = test.outcome, test.outcome.failure
        values = dict(zip(self.signature.kinds, map(literals.source, test.arguments), strict=True))
        if failure is None:
            changed = dict(outcome.changed)
            lines = [f"{name} = {values[name]}" for name in changed]
            lines += _assertion(self._result(test, list(changed)), *outcome.expects)
            return [], lines + [f"assert {name} == {text}" for name, text in changed.items()]
        result = self._result(test)
        if failure.kind == "reference":
            reference = (self.contract.reference or "").rpartition(":")[2]
            expected = self._result(test, function=REFERENCE_PREFIX + reference)
            if outcome.expects[0] == "raises":
                lines = _assertion(result, *outcome.expects)
                lines += _assertion(expected, *outcome.expects)
            else:
                lines = [f"assert {result} == {expected}"]
        elif failure.kind in ("postcondition", "relation"):
            lines = [f"{name} = {text}" for name, text in values.items()]
            lines += [f"result = {result}", f"assert {failure.subject}"]
        else:
            lines = [result]
        marker = "xfail" if outcome.terminates else "skip"
        return [f"@pytest.mark.{marker}(reason={literals.source(failure.message)})"], lines

    def imports(self, test: Test) -> Iterator[tuple[str, str, str]]:
        """Yield the file, the name and the alias of everything that a test must import."""
        failure, (check, operand) = test.outcome.failure, test.outcome.expects
        if check == "raises" and not hasattr(builtins, operand):
            yield self.file, operand, operand
        for name in self.signature.imports if failure else ():
            yield self.file, name, name
        name = self.function.split(".")[0]
        yield self.file, name, _alias(name)
        if failure and failure.kind == "reference":
            file, _, reference = (self.contract.reference or "").rpartition(":")
            name = reference.split(".")[0]
            yield file, name, REFERENCE_PREFIX + name

    def _result(self, test: Test, by_name: Sequence[str] = (), function: str | None = None) -> str:
        """Return the call, wrapped so that a generator or coroutine runs to its end."""
        call = self.call(test, by_name, function or _alias(self.function))
        return f"{self.signature.wrapper}({call})" if self.signature.wrapper else call


GeneratedTests = list[tuple[CallWriter, Test, str]]
"""For each test: the writer of its calls, the test itself, and its docstring."""


def render(tests: GeneratedTests, target: Path) -> str:
    """Return the text of the pytest file that will be written to `target`."""
    functions = []
    names_by_file: dict[str, dict[str, str]] = {}
    for number, (writer, test, purpose) in enumerate(tests, 1):
        decorators, lines = writer.body(test)
        if purpose:
            lines.insert(0, '"""' + purpose.replace("\\", "\\\\").replace('"', "'") + '"""')
        header = f"def test_{writer.function.replace('.', '_').strip('_')}_{number}():"
        functions.append("\n".join([*decorators, header, *(f"    {line}" for line in lines)]))
        for file, name, alias in writer.imports(test):
            names_by_file.setdefault(file, {})[alias] = name
    body = "\n\n\n".join(functions)
    lines = [
        line for file, names in names_by_file.items() for line in _imports(file, names, target)
    ]
    user_imports = "\n".join(dict.fromkeys(lines))
    standard_imports = [
        f"import {module}"
        for module in ("asyncio", "math", "sys")
        if re.search(rf"\b{module}\.", f"{body} {user_imports}")
    ]
    if "spec_from" in user_imports:
        standard_imports.append(
            "from importlib.util import module_from_spec, spec_from_file_location"
        )
    if "Path(" in user_imports:
        standard_imports.append("from pathlib import Path")
    sections = [
        f'{HEADER}.\n\nThey expect what the code did then, so read them. Failures are marked.\n"""',
        "\n".join(standard_imports),
        "import pytest" if "pytest." in body else "",
        user_imports,
    ]
    head = "\n\n".join(filter(None, sections))
    return f"{head}\n\n\n{body}\n" if body else f"{head}\n"


def _alias(name: str) -> str:
    """Return the name to import a function under, so that pytest does not take it for a test."""
    return f"_{name}" if name.lower().startswith("test") else name


def _assertion(call: str, check: str, operand: str) -> list[str]:
    """Return the statements that check a call. Without a check, it is only called."""
    if check == "raises":
        return [f"with pytest.raises({operand}):", f"    {call}"]
    subject = {"repr": f"repr({call})", "type": f"type({call}).__name__"}.get(check, call)
    return [f"assert {subject} {'is' if check == 'is' else '=='} {operand}" if check else call]


def _imports(file: str, names: dict[str, str], target: Path) -> list[str]:
    """Return the statements that import `names`, a mapping from alias to name, from a file.

    Within the working folder the path is relative, so that the file and its tests can move
    together.
    """
    root, module = importable(file)

    def path_source(path: Path) -> str:
        here = target.resolve().parent
        if not all(p.is_relative_to(Path.cwd().resolve()) for p in (here, path)):
            return literals.source(str(path))
        relative = Path(os.path.relpath(path, here)).as_posix()
        return f"str(Path(__file__).parent / {literals.source(relative)})"

    package = module.split(".")[0]
    lines = [f"sys.path.insert(0, {path_source(root)})"]
    if package.isidentifier() and (package not in sys.stdlib_module_names or "." in module):
        listed = ", ".join(
            name if name == alias else f"{name} as {alias}" for alias, name in sorted(names.items())
        )
        return [*lines, f"from {module} import {listed}  # noqa: E402"]
    # The file's name is no identifier, or would clash with the standard library.
    variable = re.sub(r"\W", "_", module) + "_module"
    return [
        *lines,
        f'_spec = spec_from_file_location("{variable}", {path_source(Path(file))})',
        f'sys.modules["{variable}"] = _{variable} = module_from_spec(_spec)',
        f"_spec.loader.exec_module(_{variable})",
        *(f"{alias} = _{variable}.{name}" for alias, name in sorted(names.items())),
    ]
