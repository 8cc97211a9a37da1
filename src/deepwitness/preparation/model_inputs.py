"""Settling which of the data's named arrays a model takes, and which of them a search varies.

The model's other inputs are the *context*, which stays as it is for each seed. A `Source` is the
user's model as it was opened.
"""

from deepwitness.core.errors import InputError
from deepwitness.data.named_inputs import LABEL_KEYS, ArrayTypes, InputNames
from deepwitness.models.source import Source


def name_inputs(source: Source, wanted: str | None, offered: ArrayTypes) -> InputNames:
    """Choose the input to vary, given `--input` and the named arrays that the data offers."""
    required = [entry.name for entry in source.inputs if entry.required]
    # A model that takes labels if it is given any would then return its loss.
    types = {name: offered[name] for name in offered if name in required or name not in LABEL_KEYS}
    lacking = [name for name in required if name not in types]
    if len(lacking) == 1 and "x" in types and "x" not in source.input_names:
        types[lacking[0]] = types["x"]
    source.choose_input(wanted, types)
    source.notes += [
        note for note in _unused_array_notes(source, types) if note not in source.notes
    ]
    return InputNames(source.input_name, source.context_names)


def _unused_array_notes(source: Source, types: ArrayTypes) -> list[str]:
    """Return a note if an array may be meant for an input that is left at its default."""
    given = source.input_name, *source.context_names
    at_default = [name for name in source.input_names if name not in (*given, *LABEL_KEYS)]
    unused = [name for name in types if name not in ("x", *given) and types[name].kind in "fiub"]
    is_export = "seed_misclassified" in types
    if not at_default or not unused or is_export:
        return []
    return [
        f"The model does not get the data's {', '.join(unused)}. It takes further inputs only "
        f"under its own names: {', '.join(at_default)}."
    ]


def require_one_input(source: Source, purpose: str) -> None:
    """Refuse a model of several inputs, for a `purpose` that cannot keep a context."""
    if source.context_names:
        raise InputError(
            f"{purpose} needs a model of one input, and {source.name} also takes "
            f"{', '.join(source.context_names)}.\n"
            "Wrap it in a model that fixes those, or that takes all inputs as one tensor."
        )
