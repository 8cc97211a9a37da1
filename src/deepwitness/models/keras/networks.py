"""Translates sequential and functional models, each into a layer that is made of layers.

Each entry of `LAYERS` reads a layer's stored options, its `spec`, and returns its forward function.
A functional model's *wiring* says which layer is called on which tensors.
"""

import inspect
import re
from collections import Counter
from dataclasses import replace
from typing import Any

from torch import Tensor

from deepwitness.core import limits
from deepwitness.models.keras.config import TensorReference
from deepwitness.models.keras.inputs import keras_input
from deepwitness.models.keras.layer import Forward, Layer
from deepwitness.models.keras.operations import SYNONYMS
from deepwitness.models.keras.spec import LayerSpec, Translator
from deepwitness.models.keras.wiring import Call, Wiring, read_wiring
from deepwitness.models.pytorch.nested import leaves


def _add_sublayers(spec: LayerSpec) -> list[str]:
    """Translate a model's layers, and return their names as submodules."""
    limits.check_nodes(spec.translation.name, len(spec["layers"]))
    names, seen = [], Counter[str]()
    for entry in spec["layers"]:
        nested = spec.nested(entry)
        # A `.keras` file names a folder after the class in snake case, and numbers the repeats.
        base = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", nested.kind).lower()
        folder = f"{base}_{seen[base]}" if seen[base] else base
        names.append(spec.add_sublayer(nested, f"layers/{folder}/"))
        seen[base] += 1
    return names


def _sequential(spec: LayerSpec) -> Forward:
    model = spec.layer
    names = _add_sublayers(spec)
    built_shape = spec.get("build_input_shape")
    if not built_shape:
        built_shape = (spec.entry.get("build_config") or {}).get("input_shape")
    model.shape, model.inputs = model.sublayer(names[0]).shape, model.sublayer(names[0]).inputs
    if model.shape is None and isinstance(built_shape, list):
        model.shape = tuple(built_shape[1:])
    model.call_count += sum(model.sublayer(name).call_count for name in names)

    def run(layer: Layer, x: Any) -> Any:
        for name in names:
            x = layer.sublayer(name)(x)
        return x

    return run


def _functional(spec: LayerSpec) -> Forward:
    model = spec.layer
    spec.ignore("input_layers", "output_layers")
    keras_names = (entry["name"] for entry in spec["layers"])
    module_names = dict(zip(keras_names, _add_sublayers(spec), strict=True))
    wiring = read_wiring(spec.config, spec.translation.version)
    for (name, index), call in wiring.calls.items():
        sublayer = model.sublayer(module_names[name])
        wiring.calls[name, index] = _normalise_call(spec, sublayer, call)
        model.call_count += sublayer.call_count
    if len(wiring.inputs) == 1:
        model.shape = model.sublayer(module_names[leaves(wiring.inputs)[0].layer]).shape
    model.inputs = tuple(
        replace(entry, name=name)
        for name, reference in wiring.inputs.items()
        for entry in model.sublayer(module_names[reference.layer]).inputs
    )
    model.output_aliases = dict(
        zip(_output_names(wiring.outputs), wiring.output_keys, strict=False)
    )
    return _graph_forward(wiring, module_names, spec.depth == 0)


def _graph_forward(wiring: Wiring, module_names: dict[str, str], is_outermost: bool) -> Forward:
    """Return a function that makes the calls in order, and frees each result after its last use."""
    last_use = {source: key for key, call in wiring.calls.items() for source in call.sources()}
    for output in wiring.outputs:
        last_use.pop(output.key, None)
    output_names = wiring.output_keys or _output_names(wiring.outputs)
    is_dict = len(wiring.outputs) > 1 or (is_outermost and bool(wiring.output_keys))

    def run(layer: Layer, inputs: Any) -> Tensor | dict[str, Tensor]:
        if isinstance(inputs, dict):
            inputs = [inputs[name] for name in wiring.inputs]
        results = {
            reference.key: [layer.sublayer(module_names[reference.layer])(x)]
            for reference, x in zip(wiring.inputs.values(), leaves(inputs), strict=True)
        }

        def fetch(reference: TensorReference) -> Any:
            return results[reference.key][reference.output]

        for key, call in wiring.calls.items():
            sublayer = layer.sublayer(module_names[key[0]])
            filled = call.map_references(fetch)
            results[key] = leaves(sublayer(*filled.args, **filled.kwargs))
            for source in call.sources():
                if last_use.get(source) == key:
                    results.pop(source, None)
        outputs: list[Tensor] = list(map(fetch, wiring.outputs))
        return dict(zip(output_names, outputs, strict=True)) if is_dict else outputs[0]

    return run


def _output_names(outputs: list[TensorReference]) -> list[str]:
    """Name each output after its layer, with a suffix where that name is taken."""
    names: dict[str, None] = {}
    for output in outputs:
        name = output.layer
        while name in names:
            name += f"_{len(names)}"
        names[name] = None
    return list(names)


def _normalise_call(spec: LayerSpec, layer: Layer, call: Call) -> Call:
    """Drop the keywords that have no effect, and refuse arguments that the layer does not take."""
    parameters = inspect.signature(layer.run).parameters
    if "kwargs" in parameters:  # Only the stand-in for a refused layer takes any keyword.
        return call
    unsupported = spec.translation.unsupported
    kwargs = {}
    for keyword, value in call.kwargs.items():
        key = keyword if keyword in parameters else SYNONYMS.get(keyword, keyword)
        is_unset = value is None or (key == "mask" and not any(leaves(value)))
        if is_unset or key in ("name", "conjugate") or (key == "training" and not value):
            continue
        if key not in parameters:
            argument = f"{keyword}={value}" if isinstance(value, bool) else keyword
            unsupported.setdefault(f"{layer.kind} called with {argument}", layer.title)
        kwargs[key] = value
    if len(call.args) >= len(parameters):
        unsupported.setdefault(f"{layer.kind} called with {len(call.args)} arguments", layer.title)
    return Call(call.args, kwargs)


def _input(spec: LayerSpec) -> Forward:
    spec.ignore("optional")
    shape = spec.layer.shape
    spec.layer.inputs = (keras_input(spec.layer.title, spec.get("dtype", "float32"), shape),)

    def run(layer: Layer, x: Tensor) -> Tensor:
        # Keras adds or drops a last axis of size 1 where that makes the input fit.
        if shape is not None and x.dim() == len(shape) and shape[-1] == 1:
            return x.unsqueeze(-1)
        if shape is not None and x.dim() == len(shape) + 2 and x.shape[-1] == 1:
            return x.squeeze(-1)
        return x

    return run


LAYERS: dict[str, Translator] = {
    "Functional": _functional,
    "InputLayer": _input,
    "Model": _functional,
    "Sequential": _sequential,
}
