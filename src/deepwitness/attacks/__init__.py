"""Adversarial attacks, a file for each paper, and the `parts` that they are handed. Internal."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from deepwitness.core.model import Access
from deepwitness.core.registry import Factory, Registry
from deepwitness.regions.rendered import Renderer

ATTACKS = Registry[Any]("attack", __name__)


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What an attack needs, and how it is to be run."""

    norms: tuple[str, ...]
    needs: Access = Access.GRADIENTS
    etsi: str | None = None
    """Its clause in ETSI TR 104 066."""
    minimal: bool = False
    """It looks for the nearest failure, anywhere in the range. Otherwise it stays within the
    radius, and leaves an input at the first failure."""
    targeted: bool = True
    regression: bool = True
    pictures: bool = False
    """Whether it works on nothing else."""
    whole: bool = False
    """It takes the `AttackJob` and yields `Counterexamples`. Other attacks take a `Trial`."""
    joint: bool = False
    """It learns from some inputs for the others, so they cannot be attacked in parts."""
    width: int = 8
    """About how many vectors it holds for each input."""
    renderer: Callable[..., Renderer] | None = None
    """For one that moves a transformation's amounts: from the layout, the range and the
    attack's parameters."""


TRAITS: dict[str, Traits] = {}


def attack(name: str, **traits: Any) -> Callable[[Factory], Factory]:
    """Register a function. Its whole parameters must be positive, and the others not negative."""
    TRAITS[name] = Traits(**traits)
    return ATTACKS.register(name)
