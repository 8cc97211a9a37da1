"""Matches the arrays in a Keras file to the weights that its layers declare."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from deepwitness.core.arrays import Array, shape_text
from deepwitness.core.errors import InputError
from deepwitness.models.keras.formats import SavedModel
from deepwitness.models.keras.layer import Layer, WeightSpec
from deepwitness.models.keras.wiring import MODELS


@dataclass(frozen=True)
class _Weight:
    layer: Layer
    spec: WeightSpec
    owner: str
    """The name by which the model knows the layer. For a wrapped layer, that is the wrapper's."""

    def __str__(self) -> str:
        return f"the {self.spec.role} of {self.owner!r}"


def load_weights(name: object, model: Layer, saved: SavedModel) -> None:
    """Give each layer its weights. Refuse the file if an array is missing or left over."""
    try:
        find_paths = _paths_in_zip if saved.weight_lists is None else _paths_in_h5
        pairs = list(find_paths(model, saved))
        for weight, path in pairs:
            if path not in saved.arrays:
                raise ValueError(f"{weight} is missing")
            _load_array(name, weight, saved.arrays[path])
        if unused := saved.arrays.keys() - {path for _, path in pairs}:
            raise ValueError(f"no layer uses {min(unused)}")
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"the weights in {name} do not fit its layers: {error}.\n"
            "Save the model again in the .keras format, or export it to ONNX."
        ) from None


def _load_array(name: object, weight: _Weight, array: Array | None) -> None:
    spec = weight.spec
    if array is None or (array.dtype.kind != "f" and spec.role != "count"):
        raise ValueError(f"{weight} does not hold floating-point numbers")
    if spec.shape is not None:
        sizes = zip(spec.shape, array.shape, strict=False)
        if len(spec.shape) != array.ndim or any(size not in (None, n) for size, n in sizes):
            raise ValueError(f"{weight} is {shape_text(array.shape)}, not {shape_text(spec.shape)}")
    with np.errstate(all="ignore"):
        tensor = torch.from_numpy(array.astype(np.float32))
    if not tensor.isfinite().all():
        raise InputError(
            f"{name} has NaN or infinite values in {weight}.\n"
            "Training may have diverged: use an earlier checkpoint."
        )
    converted = spec.convert(tensor) if spec.convert else tensor
    weight.layer.register_buffer(spec.role, converted.clone(memory_format=torch.contiguous_format))


def _paths_in_zip(model: Layer, saved: SavedModel) -> Iterator[tuple[_Weight, str]]:
    """Yield each weight with its path in a `.keras` file, which has a folder for each layer."""
    stored_paths: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for layer, folder, owner in _folders(model, "", model.title):
        seen = Counter[str]()
        for spec in layer.weight_specs:
            path = f"{folder}{spec.folder}vars/{seen[spec.folder]}"
            seen[spec.folder] += 1
            # A layer that several models share is stored only where it comes first.
            namesakes = stored_paths[owner, layer.title, layer.kind, spec.role]
            if path in saved.arrays:
                namesakes.append(path)
            yield _Weight(layer, spec, owner), namesakes[0] if len(namesakes) == 1 else path


def _folders(layer: Layer, folder: str, owner: str) -> Iterator[tuple[Layer, str, str]]:
    """Yield a layer and every layer within it, each with its folder and its owner."""
    yield layer, folder, owner
    children = zip(layer.folders.values(), _children(layer, owner), strict=True)
    for subfolder, (child, child_owner) in children:
        yield from _folders(child, folder + subfolder, child_owner)


def _paths_in_h5(model: Layer, saved: SavedModel) -> Iterator[tuple[_Weight, str]]:
    """Yield each weight with its path in an `.h5` file, which has one list per outermost layer."""
    for layer in map(model.sublayer, model.folders):
        name = layer.title
        if saved.version == 2:
            trainable, frozen = _split_trainable(layer, name)
            weights = trainable + frozen
        else:
            weights = _all_weights(layer, name)
            if layer.trainable:  # Keras 3 also stores the trainable weights first.
                weights.sort(key=lambda w: not (w.spec.trainable and w.layer.trainable))
        paths = (saved.weight_lists or {}).get(name, [])
        if len(paths) != len(weights):
            raise ValueError(f"{name!r} takes {len(weights)} arrays, and has {len(paths)}")
        yield from zip(weights, _sort_by_owner(weights, paths, name), strict=True)


def _children(layer: Layer, owner: str) -> list[tuple[Layer, str]]:
    """Return each sublayer with its owner."""
    children = map(layer.sublayer, layer.folders)
    return [(child, child.title if layer.kind in MODELS else owner) for child in children]


def _all_weights(layer: Layer, owner: str) -> list[_Weight]:
    return [
        _Weight(nested, spec, nested_owner)
        for nested, _, nested_owner in _folders(layer, "", owner)
        for spec in nested.weight_specs
    ]


def _split_trainable(layer: Layer, owner: str) -> tuple[list[_Weight], list[_Weight]]:
    """Return a layer's trainable and frozen weights, each in the order of Keras 2."""
    trainable = [_Weight(layer, spec, owner) for spec in layer.weight_specs if spec.trainable]
    frozen = [_Weight(layer, spec, owner) for spec in layer.weight_specs if not spec.trainable]
    for child, child_owner in _children(layer, owner):
        child_trainable, child_frozen = _split_trainable(child, child_owner)
        trainable += child_trainable
        frozen += child_frozen
    return (trainable, frozen) if layer.trainable else ([], trainable + frozen)


def _sort_by_owner(weights: list[_Weight], paths: list[str], outermost: str) -> list[str]:
    """Put the paths in the order of the weights, provided that every path names its owner.

    Older files do not record that a nested model is frozen, though that changes the order.
    """
    counts = Counter(weight.owner for weight in weights)
    paths_by_owner: dict[str | None, deque[str]] = defaultdict(deque)
    for path in paths:
        scopes = path.removeprefix(f"model_weights/{outermost}/").split("/")[:-1]
        owner = next((scope for scope in reversed(scopes) if scope in counts), None)
        paths_by_owner[owner].append(path)
    if {owner: len(owned) for owner, owned in paths_by_owner.items()} != dict(counts):
        return paths
    return [paths_by_owner[weight.owner].popleft() for weight in weights]
