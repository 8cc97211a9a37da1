"""Test generators, with one file per method, and the `parts` that they share. Internal.

A *setting* is what a run offers a generator: the model, the region, the criteria and the oracle.
"""

from deepwitness.core.errors import InputError
from deepwitness.core.generator import Generator, Setting, UnsupportedError
from deepwitness.core.registry import Choice, Registry, require_parameter

GENERATORS = Registry[Generator]("generator", __name__)


def check_supported(choice: Choice[Generator], setting: Setting) -> None:
    """Refuse a generator that cannot work in this setting, and name those that can."""
    try:
        choice.build(setting)
    except UnsupportedError as error:
        others = [name for name in GENERATORS.names() if _works(name, setting)]
        raise InputError(
            f"{choice.name} needs {error}.\nThese generators work here: {', '.join(others)}."
        ) from None


def require_positive(generator: str, **parameters: float) -> None:
    for name, value in parameters.items():
        require_parameter(value > 0, f"{generator}:{name}", "above 0", value)


def _works(name: str, setting: Setting) -> bool:
    try:
        GENERATORS.choose(name).build(setting)
    except UnsupportedError:
        return False
    return True
