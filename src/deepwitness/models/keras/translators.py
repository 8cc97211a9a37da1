"""From a layer's entry in the configuration to its module, still without weights."""

import inspect
from functools import partial
from typing import Any

from deepwitness.core import limits
from deepwitness.models.keras import (
    activations,
    convolutions,
    dense,
    merging,
    networks,
    normalization,
    pooling,
    recurrent,
    shapes,
)
from deepwitness.models.keras.layer import Layer, Run
from deepwitness.models.keras.operations import OPERATIONS, SYNONYMS
from deepwitness.models.keras.spec import Spec, Translator, is_built_in

LAYERS: dict[str, Translator] = {
    **activations.LAYERS,
    **convolutions.LAYERS,
    **dense.LAYERS,
    **merging.LAYERS,
    **networks.LAYERS,
    **normalization.LAYERS,
    **pooling.LAYERS,
    **recurrent.LAYERS,
    **shapes.LAYERS,
}
_OTHER_FLOATS = ("float16", "float64", "mixed_float16", "mixed_bfloat16")
_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "bool")
_POLICIES = ("DTypePolicy", "FloatDTypePolicy", "Policy")
"""The others quantise."""


def translate(spec: Spec) -> Layer:
    """What we lack is collected in the translation, so that one message can name all of it."""
    translation, layer = spec.translation, spec.layer
    translation.layers += 1
    limits.check_nodes(translation.name, translation.layers)
    limits.check_nesting(translation.name, spec.depth)
    stated = spec.config.get("batch_shape") or spec.config.get("batch_input_shape")
    layer.shape = tuple(stated[1:]) if stated else None
    run = _run(spec)
    layer.run = run or _refused
    if run:
        _check_type(spec)
        spec.refuse_unread()
    limits.check_nodes(translation.name, layer.calls)
    return layer


def _run(spec: Spec) -> Run | None:
    if not is_built_in(spec.entry):
        spec.refuse(f"the custom class {spec.kind}")
    elif spec.kind in ("TFOpLambda", "SlicingOpLambda"):
        return _operation(spec, spec["function"], "tf.")
    elif _is_operation(spec):
        return _operation(spec, spec.kind, "keras.ops.")
    elif spec.kind in LAYERS:
        return LAYERS[spec.kind](spec)
    else:
        spec.refuse(spec.kind)
    return None


def _is_operation(spec: Spec) -> bool:
    """`Add` and others name both an operation and a layer, and only a layer can be trainable."""
    if "module" in spec.entry:
        return ".ops" in spec.entry["module"]
    plain = "trainable" not in spec.config and spec.translation.version == 3
    return plain and spec.kind in OPERATIONS


def _operation(spec: Spec, name: str, library: str) -> Run | None:
    if name not in OPERATIONS:
        spec.refuse(library + name)
        return None
    spec.layer.kind = spec.kind = library + name
    run = OPERATIONS[name]
    # TensorFlow's options are all in the call, and its `dtype` here is the layer's.
    stated = [key for key in spec.config if library != "tf."]
    known = inspect.signature(run).parameters
    options = {
        SYNONYMS.get(key, key): spec[key] for key in stated if SYNONYMS.get(key, key) in known
    }
    return partial(run, **options)


def _check_type(spec: Spec) -> None:
    policy = spec.get("dtype", "float32")
    name = policy["config"].get("name") if isinstance(policy, dict) else policy
    if isinstance(policy, dict) and policy["class_name"] not in _POLICIES:
        name = policy["class_name"]
    if name in _OTHER_FLOATS:
        spec.translation.notes[f"Keras computes this model in {name}, and we in float32."] = None
        if name != "float64":
            spec.translation.low_precision = name.removeprefix("mixed_")
    elif name in _INTEGERS and spec.kind in ("InputLayer", "Embedding"):
        note = f"Keras takes this model's input as {name}, and would drop any fractions."
        spec.translation.notes[note] = None
    elif name != "float32":
        spec.refuse(f"the number type {name}")


def _refused(layer: Layer, *args: Any, **kwargs: Any) -> None:
    """Stands in until the refusal is raised."""
