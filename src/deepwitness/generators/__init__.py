"""Test generators, one file each, and the `parts` that several share. Internal."""

from deepwitness.core.errors import InputError
from deepwitness.core.generator import Generator, Setting, UnsupportedError
from deepwitness.core.registry import Choice, Registry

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


def _works(name: str, setting: Setting) -> bool:
    try:
        GENERATORS.choose(name).build(setting)
    except UnsupportedError:
        return False
    return True
