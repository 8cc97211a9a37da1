"""The risks that `deepwitness risk` measures, a file for each, and the `parts` that they share."""

from collections.abc import Callable
from dataclasses import dataclass

from deepwitness.core.registry import Factory, Registry
from deepwitness.risks.parts.assessment import RiskOutcome

RISKS = Registry[RiskOutcome]("risk", __name__)


@dataclass(frozen=True)
class AcceptedOptions:
    """The names of the options that a risk must have (`needs`), and may have (`takes`)."""

    needs: tuple[str, ...]
    takes: tuple[str, ...]
    several_inputs: bool
    """Whether the model may have several inputs. Not if the risk trains models of its own."""


OPTIONS: dict[str, AcceptedOptions] = {}


def risk(
    name: str, needs: str = "", takes: str = "", several_inputs: bool = False
) -> Callable[[Factory], Factory]:
    """Register a function that measures a risk. Spaces separate the names of its options."""
    OPTIONS[name] = AcceptedOptions(tuple(needs.split()), tuple(takes.split()), several_inputs)
    return RISKS.register(name)
