"""Finds each Keras layer's translator, and builds the layer's module, still without weights.

A translator reads a layer's stored options, its `spec`, and returns its forward function.
"""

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
from deepwitness.models.keras.layer import Forward, Layer
from deepwitness.models.keras.operations import OPERATIONS, SYNONYMS
from deepwitness.models.keras.spec import LayerSpec, Translator, is_built_in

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
"""These dtype policies only choose a type. Keras's other policies quantise the weights."""


def translate(spec: LayerSpec) -> Layer:
    """Build a layer's module. Unsupported features are recorded in `spec.translation`."""
    translation, layer = spec.translation, spec.layer
    translation.layer_count += 1
    limits.check_nodes(translation.name, translation.layer_count)
    limits.check_nesting(translation.name, spec.depth)
    batch_shape = spec.config.get("batch_shape") or spec.config.get("batch_input_shape")
    layer.shape = tuple(batch_shape[1:]) if batch_shape else None
    run = _forward_function(spec)
    layer.run = run or _refused
    if run:
        _check_dtype(spec)
        spec.refuse_unread()
    limits.check_nodes(translation.name, layer.call_count)
    return layer


def _forward_function(spec: LayerSpec) -> Forward | None:
    if not is_built_in(spec.entry, spec.translation.version):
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


def _is_operation(spec: LayerSpec) -> bool:
    """Return whether this is a `keras.ops` operation, not a layer of the same name like `Add`."""
    if "module" in spec.entry:
        return ".ops" in spec.entry["module"]
    is_layer = "trainable" in spec.config
    return not is_layer and spec.translation.version == 3 and spec.kind in OPERATIONS


def _operation(spec: LayerSpec, name: str, library: str) -> Forward | None:
    if name not in OPERATIONS:
        spec.refuse(library + name)
        return None
    spec.layer.kind = spec.kind = library + name
    run = OPERATIONS[name]
    if library == "tf.":  # Its options are all in the call, and the `dtype` here is the layer's.
        return run
    parameters = inspect.signature(run).parameters
    keys = [key for key in spec.config if SYNONYMS.get(key, key) in parameters]
    return partial(run, **{SYNONYMS.get(key, key): spec[key] for key in keys})


def _check_dtype(spec: LayerSpec) -> None:
    """Add a note if Keras computes the layer in another type than float32, or refuse that type."""
    policy = spec.get("dtype", "float32")
    name = policy["config"].get("name") if isinstance(policy, dict) else policy
    if isinstance(policy, dict) and policy["class_name"] not in _POLICIES:
        name = policy["class_name"]
    if name in _OTHER_FLOATS:
        note = f"Keras computes this model in {name}, and deepwitness computes it in float32."
        spec.translation.notes[note] = None
        if name != "float64":
            spec.translation.low_precision = name.removeprefix("mixed_")
    elif name != "float32" and not (name in _INTEGERS and spec.kind in ("InputLayer", "Embedding")):
        spec.refuse(f"the number type {name}")


def _refused(layer: Layer, *args: Any, **kwargs: Any) -> None:
    """Stand in for the forward function of a refused layer. It is never called."""
