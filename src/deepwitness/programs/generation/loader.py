"""Running a file as a module, and learning how its function is called."""

import ast
import inspect
import math
import sys
import typing
from collections.abc import Callable, Mapping
from functools import reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from deepwitness.core.errors import InputError, first_line, unknown_name
from deepwitness.programs.generation.kinds import SUPPORTED, Kind
from deepwitness.programs.generation.messages import Contract, NotCallableError, Signature


def importable(file: str) -> tuple[Path, str]:
    """The folder that must be on the path, and the module's name from there."""
    path = Path(file)
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    return root, ".".join(parts) or path.stem


def load(file: str, code: CodeType, names: Mapping[str, Any] = {}) -> ModuleType:
    """A copy of its own, whatever else goes by that name."""
    root, name = importable(file)
    sys.path[:0] = [own for own in (str(root), str(Path.cwd())) if own not in sys.path[:2]]
    spec = spec_from_loader(name, None, is_package=file.endswith("__init__.py"))
    assert spec is not None
    vars(module := module_from_spec(spec)).update(names, __file__=file)
    if hasattr(module, "__path__"):
        module.__path__ = [str(Path(file).parent)]
    other = sys.modules.get(name)
    try:
        if package := name.rpartition(".")[0]:
            import_module(package)
        other, sys.modules[name] = sys.modules.get(name), module
        exec(code, vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(
            f"importing {Path(file).name} raised {type(error).__name__} ({first_line(error)})."
        ) from None
    finally:
        sys.modules[name] = other or module
    return module


def function_in(module: ModuleType, name: str) -> Callable[..., Any]:
    try:
        function: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        function = None
    if not callable(function) or isinstance(function, type):
        raise NotCallableError(
            f"{name} is no function that can be called from outside its module.\n"
            "Name one at the top of the file, or a static method."
        )
    return function  # type: ignore[no-any-return]


def signature_of(module: ModuleType, name: str, contract: Contract) -> Signature:
    function = function_in(module, name)
    parameters, names = inspect.signature(function).parameters, vars(typing) | vars(module)
    hints, kinds, positional = _given_types(contract.types), dict[str, Kind](), 0
    if unknown := hints.keys() - parameters.keys():
        raise unknown_name(f"parameter of {name}", unknown.pop(), parameters)
    for place, own in enumerate(parameters.values()):
        if own.kind in (own.VAR_POSITIONAL, own.VAR_KEYWORD):
            continue
        hint = hints.get(own.name, own.annotation)
        if hint is own.empty and type(own.default) in (int, float, bool, str):
            hint = type(own.default)
        try:
            holder = type("Holder", (), {"__annotations__": {"own": hint}})
            kinds[own.name] = Kind.of(typing.get_type_hints(holder, names, names)["own"])
        except Exception:  # An annotation may be any expression.
            if own.default is own.empty or own.name in hints:
                text = hint if isinstance(hint, str) else inspect.formatannotation(hint)
                what = "has no annotation" if hint is own.empty else f"is annotated {text}"
                raise NotCallableError(
                    f"the parameter {own.name!r} of {name} {what}, so it cannot be generated.\n"
                    f"These can: {SUPPORTED}. Pass one as --types '{own.name}: int'."
                ) from None
        positional += own.name in kinds and positional == place and own.kind != own.KEYWORD_ONLY
    body = inspect.unwrap(function)
    wrapper = "list" * inspect.isgeneratorfunction(
        body
    ) or "asyncio.run" * inspect.iscoroutinefunction(body)
    left_out = [own for own in parameters if own not in kinds]
    return Signature(kinds, positional, left_out, wrapper, _imports(module, contract, list(kinds)))


def _given_types(text: str | None) -> dict[str, str]:
    try:
        (function,) = ast.parse(f"def f({text or ''}): pass").body
        given = function.args.args  # type: ignore[attr-defined]
        return {own.arg: ast.unparse(own.annotation) for own in given}
    except (SyntaxError, ValueError, AttributeError):
        raise InputError(
            f"--types takes text such as 'x: int, s: list[str]', not {text!r}."
        ) from None


def _imports(module: ModuleType, contract: Contract, parameters: list[str]) -> list[str]:
    """A mistyped name is refused here, or it would make every test fail."""
    found = set()
    for flag in ("pre", "post", "relation"):
        for text in getattr(contract, flag):
            try:
                nodes = list(ast.walk(ast.parse(text, mode="eval")))
            except (SyntaxError, ValueError):
                raise InputError(f"--{flag} takes a Python expression, not {text!r}.") from None
            names = [own for own in nodes if isinstance(own, ast.Name)]
            bound = {own.id for own in names if isinstance(own.ctx, ast.Store)}
            bound |= {own.arg for own in nodes if isinstance(own, ast.arg)}
            known = [*parameters, *["result"] * (flag != "pre")]
            for name in {own.id for own in names} - bound - set(known):
                if name in vars(module):
                    found.add(name)
                elif name != math.__name__ and name not in vars(module)["__builtins__"]:
                    public = (own for own in vars(module) if own[0] != "_")
                    raise unknown_name(f"value for --{flag}", name, [*known, *public])
    return sorted(found)
