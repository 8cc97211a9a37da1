"""Adversarial attacks, a file for each paper, and the `parts` that they are handed. Internal."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from deepwitness.core.errors import InputError
from deepwitness.core.model import Access
from deepwitness.core.registry import Choice, Factory, Registry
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


def attack(name: str | None = None, **traits: Any) -> Callable[[Factory], Factory]:
    """Return a decorator that marks a function as an attack with these `Traits`.

    With a `name`, the attack is also registered. Its integer parameters must be positive, and its
    other numbers must not be negative.
    """

    def decorate(function: Factory) -> Factory:
        vars(function)["traits"] = Traits(**traits)
        return function if name is None else ATTACKS.register(name)(function)

    return decorate


def traits_of(attack: str | Choice[Any]) -> Traits:
    """Return the traits of an attack, which is given as a choice or by its name."""
    choice = ATTACKS.choose(attack) if isinstance(attack, str) else attack
    traits: Traits | None = getattr(choice.factory, "traits", None)
    if traits is None:
        raise InputError(
            f"{choice.short_name} is no attack.\nDecorate it with @attack from deepwitness.extend."
        )
    return traits
