"""The errors with which a Keras file is refused."""

from deepwitness.core.errors import InputError


class NeedsKerasError(InputError):
    """The file is intact, but has a layer, activation or option that only Keras can run."""


class UnsupportedError(ValueError):
    """A layer met an unsupported feature as it ran. The message is that feature's name."""


def needs_keras(name: object, unsupported: dict[str, str]) -> NeedsKerasError:
    """Return the error for unsupported features, given the first layer that uses each."""
    listed = "; ".join(f"{feature} (in {layer!r})" for feature, layer in unsupported.items())
    return NeedsKerasError(
        f"{name} has what deepwitness does not translate: {listed}.\n"
        "Pass --trust to let Keras itself load the file, which can run code stored in it."
    )


def damaged(name: object, cause: str) -> InputError:
    return InputError(f"{name} is truncated or damaged ({cause}).\nSave or copy it again.")
