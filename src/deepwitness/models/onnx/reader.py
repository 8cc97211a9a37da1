"""Reading an ONNX file, plain or gzipped, and refusing one that is damaged or huge."""

import gzip
import hashlib
import math
import zlib
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from deepwitness.core import limits
from deepwitness.core.errors import InputError, first_line

_GZIP = b"\x1f\x8b"
_BLOCK_BYTES = 2**24


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_GZIP)) == _GZIP


def read_onnx(path: Path) -> tuple[onnx.ModelProto, str]:
    """Return the model, and a SHA-256 of its file followed by the graph's external weights.

    A gzipped file counts as the one that it unpacks to.
    """
    content = _unpacked(path) if is_gzipped(path) else path.read_bytes()
    try:
        model = onnx.load_model_from_string(content)
        if not model.graph.output or not model.opset_import or not _has_text_names(model.graph):
            raise DecodeError
    except DecodeError:
        raise InputError(
            f"{path} is not an ONNX model, or it is truncated.\n"
            "Give an .onnx, .tflite, .h5, .keras, .pt2, .nnet or .rlv file, or file.py:factory."
        ) from None
    limits.check_nodes(path, len(_all_nodes(path, model)))
    _sort_nodes(path, model.graph)
    if model.functions:
        limits.check_nodes(path, _inlined_size(path, model))
        _pass_defaults(path, model)
        # Where that fails, the calls stay, and ONNX Runtime alone runs them.
        with suppress(Exception):
            model = onnx.inliner.inline_local_functions(model)
    _check_sizes(path, model)
    digest = hashlib.sha256(content)
    external = [tensor for tensor in model.graph.initializer if uses_external_data(tensor)]
    for tensor in filter(uses_external_data, _tensors(path, model)):
        _load_external(path, tensor)
    for tensor in external:
        digest.update(tensor.raw_data)
    return model, digest.hexdigest()


def _unpacked(path: Path) -> bytes:
    content = bytearray()
    try:
        with gzip.open(path) as stream:
            while block := stream.read(_BLOCK_BYTES):
                content += block
                limits.check_unpacked(path, len(content), path.stat().st_size)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} is truncated or damaged ({first_line(error)}).\nSave or copy it again."
        ) from None
    return bytes(content)


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _all_nodes(path: Path, model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return the nodes of the graph, of the model's local functions, and of all subgraphs."""
    function_nodes = [node for function in model.functions for node in function.node]
    return list(_nodes(path, [*model.graph.node, *function_nodes]))


def _nodes(path: Path, nodes: list[onnx.NodeProto], depth: int = 0) -> Iterator[onnx.NodeProto]:
    limits.check_nesting(path, depth)
    for node in nodes:
        yield node
        for graph in _subgraphs(node):
            yield from _nodes(path, list(graph.node), depth + 1)


def _sort_nodes(path: Path, graph: onnx.GraphProto) -> None:
    """Put each node after those that it reads from, as some converters fail to do."""
    producers = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
    earlier = {}
    for index, node in enumerate(graph.node):
        for body in _subgraphs(node):
            _sort_nodes(path, body)
        read = {name for inner in _nodes(path, [node]) for name in inner.input}
        earlier[index] = {producers[name] for name in read if name in producers}
    if all(other < index for index, others in earlier.items() for other in others):
        return
    with suppress(CycleError):  # ONNX Runtime says what is wrong with such a graph.
        nodes = [graph.node[index] for index in TopologicalSorter(earlier).static_order()]
        del graph.node[:]
        graph.node.extend(nodes)


def _pass_defaults(path: Path, model: onnx.ModelProto) -> None:
    """Give each call of a local function its default attributes, which ONNX's inliner drops."""
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    for node in _all_nodes(path, model):
        given = {attribute.name for attribute in node.attribute}
        wanted = defaults.get((node.domain, node.op_type, node.overload), ())
        node.attribute.extend(attribute for attribute in wanted if attribute.name not in given)


def _inlined_size(path: Path, model: onnx.ModelProto) -> int:
    """Return the number of nodes once the model's local functions are inlined.

    Functions that each call the next one twice would double the graph at every level.
    """
    bodies = {(f.domain, f.name): list(f.node) for f in model.functions}
    sizes: dict[tuple[str, str], int] = {}

    def size(nodes: list[onnx.NodeProto], depth: int) -> int:
        limits.check_nesting(path, depth)
        keys = [(node.domain, node.op_type) for node in _nodes(path, nodes)]
        for key in keys:
            if key in bodies and key not in sizes:
                sizes[key] = size(bodies[key], depth + 1)
        return sum(sizes.get(key, 1) for key in keys)

    return size(list(model.graph.node), 0)


def _check_sizes(path: Path, model: onnx.ModelProto) -> None:
    """Refuse huge tensors before anything runs, since a few bytes can ask for any size."""
    graph = model.graph
    # A graph that cannot be inferred is left to ONNX Runtime, which says what is wrong with it.
    with suppress(Exception):
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    weights = {tensor.name for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.name not in weights:
            sizes = [max(axis.dim_value, 1) for axis in value.type.tensor_type.shape.dim]
            limits.check_values(path, math.prod(sizes))
    for sparse in graph.sparse_initializer:
        limits.check_values(path, math.prod(sparse.dims))


def _tensors(path: Path, model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield every tensor that the file stores, in its graphs and in their nodes' attributes."""
    nodes = _all_nodes(path, model)
    attributes = [attribute for node in nodes for attribute in node.attribute]
    graphs = [model.graph, *(graph for node in nodes for graph in _subgraphs(node))]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for attribute in attributes:
        yield from (attribute.t, *attribute.tensors)
        sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
    yield from (tensor for graph in graphs for tensor in graph.initializer)
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def _load_external(path: Path, tensor: onnx.TensorProto) -> None:
    """Read a tensor's values from their file, which must be in the model's folder."""
    folder = path.parent.resolve()
    try:
        for file in (entry.value for entry in tensor.external_data if entry.key == "location"):
            if not (folder / file).resolve().is_relative_to(folder):
                raise InputError(
                    f"{path} keeps weights in {file}, which lies outside its folder.\n"
                    "Keep the model's data file in the model's folder, and not as a link."
                )
        load_external_data_for_tensor(tensor, str(folder))
    except InputError:
        raise
    except (OSError, ValueError, TypeError, RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"the weights of {path} cannot be read ({first_line(error)}).\n"
            "Keep the model's data file in the model's folder."
        ) from None
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _has_text_names(graph: onnx.GraphProto) -> bool:
    """Return whether all names are text. Protobuf hands out a damaged name as bytes."""
    names = [value.name for value in (*graph.input, *graph.output)]
    for node in graph.node:
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
    return all(isinstance(name, str) for name in names)
