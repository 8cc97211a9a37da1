"""Reads a `.pt2` archive without running any of it.

`torch.export.load` unpickles the sample inputs, evaluates the symbolic sizes as Python, and loads
shared libraries. The graph is JSON and the weights are raw bytes, so none of that is needed.
"""

import json
import math
import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from deepwitness.core import limits
from deepwitness.models.pytorch.aten_calls import AtenTranslator
from deepwitness.models.pytorch.interpreter import Block, Step, Variable
from deepwitness.models.pytorch.program_graph import (
    METADATA_CHECK,
    Axis,
    Program,
    ProgramInput,
    check_inputs,
    input_names,
    output_container,
)
from deepwitness.models.pytorch.program_operators import safe_function
from deepwitness.models.pytorch.program_values import NeedsTrustError, ValueDecoder, dtype_of, untag

_SCHEMA_VERSION = 8
_SYMBOL = re.compile(r"Symbol\('(\w+)'[^()]*\)")
_WEIGHTS = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}


class _Archive:
    """The members of a `.pt2` zip file, by their paths below its one top folder."""

    def __init__(self, path: Path, file: zipfile.ZipFile) -> None:
        self.path = path
        self.file = file
        self.members = {name.partition("/")[2]: name for name in file.namelist()}
        self._storages: dict[str, Tensor] = {}

    def read(self, name: str) -> bytes:
        if name not in self.members:
            raise ValueError(f"it lacks {name}")
        return self.file.read(self.members[name])

    def parse(self, text: str | bytes) -> Any:
        try:
            return json.loads(text)
        except RecursionError:
            limits.check_nesting(self.path, limits.NESTING + 1)
            raise

    def document(self) -> tuple[str, dict[str, Any]]:
        """Return the program's name in the archive, and its parsed JSON."""
        matches = (re.fullmatch(r"models/(.+)\.json", member) for member in self.members)
        names = [match[1] for match in matches if match]
        if not names and any("aotinductor/" in name for name in self.file.namelist()):
            raise NeedsTrustError("holds only compiled code")
        name = names[0] if len(names) == 1 else "model"
        if names and name not in names:
            raise NeedsTrustError("holds several programs")
        if not names or f"data/weights/{name}.pt" in self.members:
            raise NeedsTrustError("has the layout of an older PyTorch, with pickled weights")
        if "byteorder" in self.members and self.read("byteorder").decode() != sys.byteorder:
            raise ValueError("its bytes are not in this machine's order")
        document = self.parse(self.read(f"models/{name}.json"))
        if document["schema_version"]["major"] != _SCHEMA_VERSION:
            raise NeedsTrustError("has a layout that only PyTorch's own loader reads")
        return name, document

    def payloads(self, model: str) -> dict[str, tuple[str, dict[str, Any]]]:
        """Map each weight's or constant's name to the member with its bytes, and its JSON entry."""
        payloads = {}
        for folder in ("constants", "weights"):
            config = self.parse(self.read(f"data/{folder}/{model}_{folder}_config.json"))
            for name, entry in config["config"].items():
                payloads[name] = f"data/{folder}/{entry['path_name']}", entry
        return payloads

    def tensor(self, member: str, entry: dict[str, Any]) -> Tensor:
        if entry["use_pickle"]:
            raise NeedsTrustError("holds pickled weights")
        meta = entry["tensor_meta"]
        sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
        if 0 in sizes:
            return torch.zeros(sizes, dtype=dtype_of(meta["dtype"]))
        if member not in self._storages:
            data = bytearray(self.read(member))
            if not data:
                raise ValueError(f"{member} holds no values")
            self._storages[member] = torch.frombuffer(data, dtype=torch.uint8).clone()
        flat = self._storages[member].view(dtype_of(meta["dtype"]))
        if math.prod(sizes) > len(flat):  # Strides of zero make a large tensor of few bytes.
            limits.check_values(self.path, math.prod(sizes))
        return flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])


def parse_program(path: Path) -> Program:
    """Read a program. Raise `NeedsTrustError` if only PyTorch's own loader can read it."""
    with zipfile.ZipFile(path) as file:
        archive = _Archive(path, file)
        model, document = archive.document()
        module = document["graph_module"]
        graph, signature = module["graph"], module["signature"]
        limits.check_nodes(path, len(graph["nodes"]))
        decoder = ValueDecoder(path)
        weights, inputs = _inputs(archive, model, signature["input_specs"], decoder)
    check_inputs(path, inputs, sum("as_tensor" in argument for argument in inputs))
    parameters = [decoder.define(argument) for argument in inputs]
    aten = AtenTranslator(path)
    steps = [_step(node, decoder, aten) for node in graph["nodes"]]
    steps = [step for step in steps if step.name != METADATA_CHECK]
    # The other outputs are new values for buffers, which stay as they are.
    specs = zip(signature["output_specs"], graph["outputs"], strict=True)
    outputs = iter([decoder.value(output) for spec, output in specs if "user_output" in spec])
    _, tree = archive.parse(module["module_call_graph"][0]["signature"]["out_spec"])
    result = _result(archive, tree, outputs)
    if list(outputs):
        raise ValueError("it has more outputs than it declares")
    return Program(Block(parameters, steps, result), weights, _user_inputs(document), aten.notes)


def _user_inputs(document: dict[str, Any]) -> list[ProgramInput]:
    """Describe the tensors that the caller gives."""
    module = document["graph_module"]
    placeholders = [
        spec["arg"]["as_tensor"]["name"] if kind == "user_input" else None
        for kind, spec in map(untag, module["signature"]["input_specs"])
        if kind in ("user_input", "constant_input")
    ]
    arguments = module["module_call_graph"][0]["signature"].get("forward_arg_names")
    names = input_names(placeholders, arguments)
    inputs = []
    for name, placeholder in zip(names, filter(None, placeholders), strict=True):
        meta = module["graph"]["tensor_values"][placeholder]
        axes = [_axis(size, document["range_constraints"]) for size in meta["sizes"]]
        inputs.append(ProgramInput(name, axes, dtype_of(meta["dtype"])))
    return inputs


def _inputs(
    archive: _Archive, model: str, specs: list[Any], decoder: ValueDecoder
) -> tuple[dict[Variable, Tensor], list[Any]]:
    """Return the graph's weights, and the JSON of the inputs that the caller gives."""
    payloads = archive.payloads(model)
    weights, inputs = {}, []
    for kind, spec in map(untag, specs):
        if kind in _WEIGHTS:
            var = decoder.define({"as_tensor": spec["arg"]})
            weights[var] = archive.tensor(*payloads[spec[_WEIGHTS[kind]]])
        elif kind == "user_input":
            inputs.append(spec["arg"])
        elif kind != "constant_input":  # Export has written those into the graph.
            raise NeedsTrustError("holds custom objects or side effects")
    return weights, inputs


def _step(node: dict[str, Any], decoder: ValueDecoder, aten: AtenTranslator) -> Step:
    function = safe_function(node["target"])
    if function is None:
        raise NeedsTrustError(f"calls {node['target'][:80]!r}, which is no plain tensor operator")
    arguments = {item["name"]: decoder.value(item["arg"]) for item in node["inputs"]}
    defined = [decoder.define(output) for output in node["outputs"]]
    results = defined[0] if len(defined) == 1 else defined or None
    if isinstance(function, OpOverload):
        return aten.step(function, arguments, results)
    return Step(function, tuple(arguments.values()), results)


def _result(archive: _Archive, tree: Any, outputs: Iterator[Any], depth: int = 0) -> Any:
    """Nest the flat outputs in the containers that the original module returned."""
    limits.check_nesting(archive.path, depth)
    if tree["type"] is None:
        return next(outputs)
    children = [_result(archive, child, outputs, depth + 1) for child in tree["children_spec"]]
    context = tree["context"]
    if isinstance(context, dict):
        context = context.get("dict_context")  # A defaultdict stores its keys there.
    elif isinstance(context, str) and context.startswith("["):
        context = archive.parse(context)
    return output_container(context, children)


def _axis(size: dict[str, Any], ranges: dict[str, Any]) -> Axis:
    """Return the axis for a size in the JSON, which is a number or a symbol with a range."""
    if "as_int" in size:
        return Axis(size["as_int"])
    symbol = _SYMBOL.fullmatch(size["as_expr"]["expr_str"])
    bounds = ranges.get(symbol[1], {}) if symbol else {}
    least, most = bounds.get("min_val") or 0, bounds.get("max_val") or math.inf
    hint = size["as_expr"].get("hint") or {"as_int": max(least, 2)}
    return Axis(hint["as_int"], True, float(least), float(most))
