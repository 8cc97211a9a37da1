"""Loading what the user gives beside the model: other models, and functions of their own."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from deepwitness.core import user_code
from deepwitness.core.batch import Batch
from deepwitness.core.errors import InputError, untrusted
from deepwitness.core.task_fitting import FittedTask
from deepwitness.core.text import AUDIO, TEXT
from deepwitness.core.urls import is_url, url_needed_error
from deepwitness.core.user_function import UserFunction
from deepwitness.data.label_names import places
from deepwitness.models.outputs import with_output_or_only
from deepwitness.models.source import Source
from deepwitness.models.source_choice import open_source
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.links import LABELS
from deepwitness.preparation.pictures import answers_for
from deepwitness.preparation.second_models import load_second, load_with
from deepwitness.preparation.second_normalisations import FirstModel
from deepwitness.preparation.second_tasks import class_count, require_same_classes, with_own_gallery
from deepwitness.tasks.choice import stored_task


def several(value: Any) -> list[Any]:
    """Return an option that takes one value or a list as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def user_function(value: Any, flag: str, factory: bool = False) -> UserFunction:
    """Load a function that is given as an object or as `file.py:name`.

    For a `factory`, return what it makes.
    """
    if isinstance(value, str | os.PathLike) and user_code.is_reference(os.fspath(value)):
        reference = os.fspath(value)
        location: str | None = user_code.absolute(reference)
        name = reference.rpartition(":")[2]
        function = user_code.find(reference)
    else:
        function, location = value, None
        name = getattr(value, "__name__", type(value).__name__)
    if not callable(function):
        raise InputError(f"{flag} takes file.py:name or a Python object, but it is {function!r}.")
    return UserFunction(user_code.made_by(function, name) if factory else function, name, location)


def other_models(
    entries: Sequence[Any],
    model: LoadedModel,
    samples: Batch,
    seeds: Batch,
    unit_range: bool,
    trust: bool,
    stored: Sequence[dict[str, Any]] = (),
) -> list[LoadedModel]:
    """Load the models of `--against`, for the `seeds` of `model`. The `samples` are some of them.

    Those that a suite has `stored` are set up as they were in its run.
    """
    first = FirstModel(
        described=model.describe(),
        task=model.task,
        inputs=samples.inputs,
        context=samples.context,
        answers=answers_for(model, samples),
        unit_range=unit_range,
    )

    def load(index: int, entry: Any, output: str | None) -> LoadedModel:
        source = open_source(entry, output=output, trust=trust)
        source = source.for_input(model.source.input_name)
        source.columns = model.source.columns
        source.expect(TEXT if model.source.takes_text else AUDIO if source.rate else None)
        if source.rate not in (None, model.source.rate or source.rate):
            raise InputError(f"{source.name} takes another sample rate than {model.source.name}.")
        order = places(list(source.class_names), model.class_names)
        if set(order) == set(range(len(order))) and order != list(range(len(order))):
            raise InputError(
                f"{source.name} has the classes of {model.source.name} in another order.\n"
                "Pass a model whose outputs are in the same order as --against."
            )
        if index < len(stored) and stored[index]["fingerprint"] == source.fingerprint:
            other = _as_stored(source, first, stored[index])
        else:
            other = with_own_gallery(load_second(source, first), len(seeds), [seeds])
        if LABELS not in (model.link, other.link):
            require_same_classes(other, class_count(model.task, model.classes), model.source.name)
        # Two models that answer with names must number them alike.
        return replace(other, class_names=model.class_names)

    return [
        with_output_or_only(partial(load, index, entry), model.source.origin.output)
        for index, entry in enumerate(entries)
    ]


def _as_stored(source: Source, first: FirstModel, stored: dict[str, Any]) -> LoadedModel:
    """Set a model up as a suite records it.

    An older suite has no record of the preprocessing, and gave all models the same `--mean` and
    `--std`.
    """
    # `probe` holds the outputs on fixed inputs, by which a suite recognises a model.
    if np.shape(stored["probe"])[1:] == (1,):
        source.keep_label_output()  # The suite compared with its label, and not with its scores.
    if "task" in stored:
        first = replace(first, task=stored_task(stored))
    if (steps := stored.get("preprocessing")) is None:
        return load_with(source, first, first.normalisation)
    source.arrange_as(steps)
    return load_with(source, first, (steps["mean"], steps["std"]))


def describe_model(other: LoadedModel) -> dict[str, Any]:
    """Return what a suite stores about a model of `--against`."""
    described = other.describe()
    keys = ["name", "location", "fingerprint", "probe", "preprocessing"]
    if isinstance(other.task, FittedTask):
        keys.append("task")
    return {key: described[key] for key in keys}


def stored_location(described: dict[str, Any], flag: str, suite: Path, trust: bool) -> str:
    """Return the location of a model or function that a suite names, if it is safe to load."""
    location = described["location"]
    if location is None:
        raise InputError(
            f"the suite cannot load {described['name']}, which was a Python object.\n"
            f"Pass it in Python, as in deepwitness.replay(suite, {flag.lstrip('-')}=...)."
        )
    if is_url(location):
        raise url_needed_error(suite, location, flag)
    if user_code.is_reference(location) and not trust:
        raise untrusted(suite, f"names {location}", f"Pass {flag} {location}")
    return str(location)
