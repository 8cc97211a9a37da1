"""Whether an attack can work with a model, a norm and data, before any work starts."""

from dataclasses import dataclass
from typing import Any

from deepwitness.attacks import ATTACKS, traits_of
from deepwitness.core.errors import InputError
from deepwitness.core.model import Access, Model
from deepwitness.core.registry import Choice, require_parameter


@dataclass(frozen=True)
class Situation:
    model: Model
    norm: str
    pictures: bool
    targeted: bool

    def check(self, choice: Choice[Any]) -> None:
        if need := self._lack(choice):
            others = [name for name in ATTACKS.names() if not self._lack(ATTACKS.choose(name))]
            raise InputError(
                f"{choice.short_name} {need}.\nThese attacks work here: {', '.join(others)}."
            )

    def _lack(self, choice: Choice[Any]) -> str | None:
        traits, model = traits_of(choice), self.model
        needs = Access.GRADIENTS if choice.parameters.get("method") == "gradient" else traits.needs
        if missing := needs & ~model.access:
            offers = ", ".join(model.access.words)
            return f"needs {' and '.join(missing.words)}, but the model offers only {offers}"
        faults = {
            f"works with --norm {' or '.join(traits.norms)}": self.norm not in traits.norms,
            "needs a model with neurons": Access.ACTIVATIONS in needs and not model.layers,
            "works only on pictures": traits.pictures and not self.pictures,
            "has no targeted mode": self.targeted and not traits.targeted,
            "needs class probabilities, which a regression lacks": not traits.regression
            and not model.task.has_classes,
        }
        return next((words for words, holds in faults.items() if holds), None)


def check_parameters(choice: Choice[Any]) -> None:
    for key, value in choice.parameters.items():
        if type(value) in (int, float):
            least = int(isinstance(value, int))
            require_parameter(
                least <= value <= 10**6,
                f"{choice.short_name}:{key}",
                f"from {least} to a million",
                value,
            )
