"""What all commands share in reading their options: repeated options, and project defaults."""

from collections.abc import Callable
from typing import Any, TypeVar

import typer
from typer.core import TyperCommand

from deepwitness.cli import config
from deepwitness.core.errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])

LISTS = frozenset(
    {"attack", "criterion", "layers", "relations", "edits", "until", "mean", "std"}
    | {"label", "classes", "ignore", "one_hot", "frozen", "integer", "limits"}
    | {"features", "raises", "types"}
)
"""The options that take a comma-separated list. Repeating one adds to its list."""
QUESTIONS = frozenset({"holds", "property", "sensitive", "reference"})
"""Each of these names the one thing that a run checks, so the last must not hide the others."""


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        repeated = self._repeated_options(ctx, args)
        rest = super().parse_args(ctx, args)
        for name, values in repeated.items():
            if name in LISTS:
                ctx.params[name] = ",".join(values)
            elif len(set(values)) > 1:
                raise InputError(
                    f"--{name} is given {len(values)} times, but a run checks only one.\n"
                    "Run the command once for each."
                )
        return rest

    def invoke(self, ctx: Any) -> Any:
        with config.applying_defaults(ctx):
            return super().invoke(ctx)

    def _repeated_options(self, ctx: Any, args: list[str]) -> dict[str, list[str]]:
        """Return every value of the repeated options, of which the usual parse keeps the last."""
        options = [param for param in self.params if param.name in LISTS | QUESTIONS]
        for option in options:
            option.multiple = True
        parser = self.make_parser(ctx)
        for option in options:
            option.multiple = False
        found = parser.parse_args(args=list(args))[0]
        names = (str(option.name) for option in options)
        return {name: found[name] for name in names if len(found.get(name) or ()) > 1}


class App(typer.Typer):
    """A Typer application whose commands are all `Command`s."""

    def command(self, name: str | None = None, **settings: Any) -> Callable[[Function], Function]:
        return super().command(name, cls=Command, **settings)
