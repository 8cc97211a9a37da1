"""Reads which layer of a functional model is called on which tensors, in Keras 2 and 3."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from deepwitness.models.keras.config import CallKey, TensorReference
from deepwitness.models.pytorch.nested import leaves, map_leaves

MODELS = ("Functional", "Model", "Sequential")


@dataclass(frozen=True)
class Call:
    """The arguments of one call of a layer, with a `TensorReference` in place of each tensor."""

    args: list[Any]
    kwargs: dict[str, Any]

    def sources(self) -> list[CallKey]:
        """Return the calls whose results this one reads."""
        return _call_keys([self.args, self.kwargs])

    def map_references(self, function: Callable[[TensorReference], Any]) -> "Call":
        def convert(leaf: Any) -> Any:
            return function(leaf) if isinstance(leaf, TensorReference) else leaf

        return Call(map_leaves(convert, self.args), map_leaves(convert, self.kwargs))


@dataclass(frozen=True)
class Wiring:
    inputs: dict[str, TensorReference]
    """The inputs in their order, by the key under which a dict would pass them."""
    calls: dict[CallKey, Call]
    """The calls, in an order in which they can run."""
    outputs: list[TensorReference]
    output_keys: list[str]
    """The keys of the outputs, if the model returns them as a flat dict."""


def read_wiring(config: dict[str, Any], version: int) -> Wiring:
    """Read the wiring from a model's configuration, given the major `version` of Keras."""
    kinds = {entry["name"]: entry["class_name"] for entry in config["layers"]}
    if len(kinds) != len(config["layers"]):
        raise ValueError("two layers have the same name")
    calls = {
        (entry["name"], index): _parse_call(node)
        for entry in config["layers"]
        for index, node in enumerate(entry["inbound_nodes"])
    }
    stored_inputs = _parse_references(config["input_layers"])
    references = _flatten(stored_inputs)
    is_dict = isinstance(stored_inputs, dict)
    names = sorted(stored_inputs) if is_dict else [ref.layer for ref in references]
    inputs = dict(zip(names, references, strict=True))
    stored_outputs = _parse_references(config["output_layers"])
    outputs = _flatten(stored_outputs)
    has_keys = isinstance(stored_outputs, dict) and len(stored_outputs) == len(outputs)
    if version == 3:
        # Keras 3 counts the calls of a nested functional model from 1, but only in this list.
        outputs = [
            _previous_call(ref) if kinds[ref.layer] == "Functional" else ref for ref in outputs
        ]
    else:
        renumber = _renumbering(kinds, _call_keys(outputs), calls)
        calls = {key: call.map_references(renumber) for key, call in calls.items()}
        outputs = list(map(renumber, outputs))
    calls = _in_running_order(calls, _call_keys(inputs), _call_keys(outputs))
    return Wiring(inputs, calls, outputs, sorted(stored_outputs) if has_keys else [])


def _parse_call(node: Any) -> Call:
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:
        return Call(list(node["args"]), dict(node["kwargs"]))
    kwargs: dict[str, Any] = {}
    first = _parse_references(node, kwargs)
    # A layer's one input is stored as a list of one.
    return Call(first if isinstance(node, list) and len(node) == 1 else [first], kwargs)


def _parse_references(value: Any, kwargs: dict[str, Any] | None = None) -> Any:
    """Turn each [layer, call, output] into a reference. Keras 2's keywords go to `kwargs`."""
    match value:
        case [str(layer), int(call), output, *rest]:
            if rest and kwargs is not None:
                kwargs.update(_parse_references(rest[0]))
            return output if layer == "_CONSTANT_VALUE" else TensorReference(layer, call, output)
        case list():
            return [_parse_references(item, kwargs) for item in value]
        case dict():
            return {key: _parse_references(item, kwargs) for key, item in value.items()}
    return value


def _renumbering(
    kinds: dict[str, str], outputs: list[CallKey], calls: dict[CallKey, Call]
) -> Callable[[TensorReference], TensorReference]:
    """Return a function that makes the references of a Keras 2 file count calls from 0.

    Keras 2 counts the calls of a nested model from 1 or 0, depending on its version and on how the
    model was built. Every stored call is used, so the lowest number in use is the first.
    """
    used = defaultdict(set)
    for layer, index in [*outputs, *(key for call in calls.values() for key in call.sources())]:
        used[layer].add(index)

    def renumber(reference: TensorReference) -> TensorReference:
        counts_from_one = kinds[reference.layer] in MODELS and 0 not in used[reference.layer]
        return _previous_call(reference) if counts_from_one else reference

    return renumber


def _in_running_order(
    calls: dict[CallKey, Call], inputs: list[CallKey], outputs: list[CallKey]
) -> dict[CallKey, Call]:
    """Sort the calls topologically, and refuse those that are unused, missing or in a cycle."""
    sources = {key: call.sources() for key, call in calls.items()}
    used = {*outputs, *(key for keys in sources.values() for key in keys)}
    if mismatched := (used - set(inputs)) ^ calls.keys():
        layer, index = min(mismatched)
        state = "never used" if (layer, index) in calls else "used, but not stored"
        raise ValueError(f"call {index} of layer {layer!r} is {state}")
    try:
        order = TopologicalSorter(sources).static_order()
        return {key: calls[key] for key in order if key in calls}
    except CycleError as error:
        raise ValueError(f"layer {error.args[1][0][0]!r} depends on its own output") from None


def _previous_call(reference: TensorReference) -> TensorReference:
    return replace(reference, call=reference.call - 1)


def _flatten(value: Any) -> list[TensorReference]:
    """List the references in Keras's order, which takes a dict by its sorted keys."""
    if isinstance(value, TensorReference):
        return [value]
    items = [value[key] for key in sorted(value)] if isinstance(value, dict) else value
    if not isinstance(items, list):
        raise ValueError(f"{value!r:.40} stands in the place of a tensor")
    return [reference for item in items for reference in _flatten(item)]


def _call_keys(value: Any) -> list[CallKey]:
    return [leaf.key for leaf in leaves(value) if isinstance(leaf, TensorReference)]
