"""Running the user's file as a module, and reading how its function is called.

The *contract* holds the types and conditions that the user states in options such as --pre. A
`Kind` is a type of argument that can be generated.
"""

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
    """Return the folder that must be on `sys.path`, and the module's dotted name from there."""
    path = Path(file)
    root, names = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root, names = root.parent, [root.name, *names]
    return root, ".".join(names) or path.stem


def load(file: str, code: CodeType, extra_globals: Mapping[str, Any] = {}) -> ModuleType:
    """Run `code` as a new copy of the file's module. A module of that name that is already imported
    stays in `sys.modules`."""
    root, name = importable(file)
    sys.path[:0] = [folder for folder in (str(root), str(Path.cwd())) if folder not in sys.path[:2]]
    spec = spec_from_loader(name, None, is_package=file.endswith("__init__.py"))
    assert spec is not None
    module = module_from_spec(spec)
    vars(module).update(extra_globals, __file__=file)
    if hasattr(module, "__path__"):
        module.__path__ = [str(Path(file).parent)]
    original = sys.modules.get(name)
    try:
        if package := name.rpartition(".")[0]:
            import_module(package)
        original, sys.modules[name] = sys.modules.get(name), module
        exec(code, vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(
            f"importing {Path(file).name} raised {type(error).__name__} ({first_line(error)})."
        ) from None
    finally:
        sys.modules[name] = original or module
    return module


def function_in(module: ModuleType, name: str) -> Callable[..., Any]:
    """Return the function with this dotted name."""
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
    """Return how to call the function. A type comes from --types, an annotation or a default."""
    function = function_in(module, name)
    parameters = inspect.signature(function).parameters
    namespace = vars(typing) | vars(module)
    stated_types = _parse_types(contract.types)
    if unknown := stated_types.keys() - parameters.keys():
        raise unknown_name(f"parameter of {name}", unknown.pop(), parameters)
    kinds: dict[str, Kind] = {}
    positional = 0
    for index, (key, parameter) in enumerate(parameters.items()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        hint = stated_types.get(key, parameter.annotation)
        if hint is parameter.empty and type(parameter.default) in (int, float, bool, str):
            hint = type(parameter.default)
        try:
            # `get_type_hints` resolves an annotation that is text, but needs an object to read.
            holder = type("Holder", (), {"__annotations__": {"hint": hint}})
            kinds[key] = Kind.of(typing.get_type_hints(holder, namespace, namespace)["hint"])
        except Exception:  # An annotation may be any expression.
            if parameter.default is parameter.empty or key in stated_types:
                text = hint if isinstance(hint, str) else inspect.formatannotation(hint)
                cause = "has no annotation" if hint is parameter.empty else f"is annotated {text}"
                raise NotCallableError(
                    f"the parameter {key!r} of {name} {cause}, so it cannot be generated.\n"
                    f"The supported types are {SUPPORTED}. "
                    f"Pass one as --types '{key}: int'."
                ) from None
        if key in kinds and positional == index and parameter.kind != parameter.KEYWORD_ONLY:
            positional += 1
    body, wrapper = inspect.unwrap(function), ""
    if inspect.isgeneratorfunction(body):
        wrapper = "list"
    elif inspect.iscoroutinefunction(body):
        wrapper = "asyncio.run"
    left_out = [key for key in parameters if key not in kinds]
    return Signature(kinds, positional, left_out, wrapper, _imports(module, contract, list(kinds)))


def _parse_types(text: str | None) -> dict[str, str]:
    """Return the source of each parameter's type in the text of --types."""
    try:
        (function,) = ast.parse(f"def f({text or ''}): pass").body
        parameters = function.args.args  # type: ignore[attr-defined]
        return {parameter.arg: ast.unparse(parameter.annotation) for parameter in parameters}
    except (SyntaxError, ValueError, AttributeError):
        raise InputError(
            f"--types takes text such as 'x: int, s: list[str]', not {text!r}."
        ) from None


def _imports(module: ModuleType, contract: Contract, parameters: list[str]) -> list[str]:
    """Return the module's names that the contract's conditions use.

    A mistyped name is refused here, since it would make every test fail.
    """
    used = set()
    for flag in ("pre", "post", "relation"):
        for text in getattr(contract, flag):
            try:
                nodes = list(ast.walk(ast.parse(text, mode="eval")))
            except (SyntaxError, ValueError):
                raise InputError(f"--{flag} takes a Python expression, not {text!r}.") from None
            names = [node for node in nodes if isinstance(node, ast.Name)]
            bound = {node.id for node in names if isinstance(node.ctx, ast.Store)}
            bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
            known = parameters if flag == "pre" else [*parameters, "result"]
            for name in {node.id for node in names} - bound - set(known):
                if name in vars(module):
                    used.add(name)
                elif name != math.__name__ and name not in vars(module)["__builtins__"]:
                    public = (key for key in vars(module) if key[0] != "_")
                    raise unknown_name(f"value for --{flag}", name, [*known, *public])
    return sorted(used)
