"""Fusing the linear layers, layer norms and attention that exporters write as several nodes.

Each public function gets one node, and returns the nodes that replace it, or None to keep it. The
`matcher` looks up the graph's constants, and the node that made each value.
"""

from dataclasses import replace

from deepwitness.models.onnx.twin.fusions.matching import Matcher, either_order
from deepwitness.models.onnx.twin.graph import Node


def fuse_linear(matcher: Matcher, node: Node) -> list[Node] | None:
    """Fuse `x @ weight + bias`."""
    for product, bias_name in either_order(node) if node.operator == "Add" else ():
        matmul = matcher.only_made_by(product, "MatMul")
        weight = matcher.constants.get(matmul.inputs[1]) if matmul else None
        bias = matcher.constants.get(bias_name)
        if matmul is None or weight is None or bias is None:
            continue
        if weight.is_floating_point() and weight.dim() == 2 and bias.shape == weight.shape[1:]:
            return [
                Node("fused.Linear", [*matmul.inputs, bias_name], node.outputs, {}, matmul.name)
            ]
    return None


def fuse_layer_norm(matcher: Matcher, node: Node) -> list[Node] | None:
    """Fuse `(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon)` over the last axis."""
    if node.operator != "Div":
        return None
    centred, root = node.inputs[0], matcher.made_by(node.inputs[1], "Sqrt")
    x = _before_centring(matcher, centred)
    guarded = root and matcher.made_by(root.inputs[0], "Add")
    for variance, epsilon_name in either_order(guarded) if x and guarded else ():
        square = matcher.made_by(_before_mean(matcher, variance) or "", "Pow", "Mul")
        epsilon = matcher.number(epsilon_name)
        if x is None or square is None or epsilon is None:
            continue
        base, other = square.inputs
        is_square = matcher.number(other) == 2 if square.operator == "Pow" else other == base
        if is_square and _before_centring(matcher, base) == x:
            return [Node("LayerNormalization", [x], node.outputs, {"epsilon": epsilon}, node.name)]
    return None


def fuse_norm_parameters(matcher: Matcher, node: Node) -> list[Node] | None:
    """Fuse `layer_norm(x) * scale + bias`."""
    for scaled, bias in either_order(node) if node.operator == "Add" else ():
        product = matcher.only_made_by(scaled, "Mul")
        for normalised, scale in either_order(product) if product else ():
            norm = matcher.only_made_by(normalised, "LayerNormalization")
            if norm and len(norm.inputs) == 1 and {scale, bias} <= matcher.constants.keys():
                return [replace(norm, inputs=[*norm.inputs, scale, bias], outputs=node.outputs)]
    return None


def fuse_nan_guard(matcher: Matcher, node: Node) -> list[Node] | None:
    """Fuse `where(isnan(x), 0, x)`, which exporters add for wholly masked rows of attention."""
    test = matcher.made_by(node.inputs[0], "IsNaN") if node.operator == "Where" else None
    if test and test.inputs == node.inputs[2:] and matcher.number(node.inputs[1]) == 0:
        return [Node("fused.ZeroForNaN", test.inputs, node.outputs, name=node.name)]
    return None


def fuse_attention(matcher: Matcher, node: Node) -> list[Node] | None:
    """Fuse `softmax(query @ key * scale + bias) @ value`, wherever the scale is applied."""
    if node.operator != "MatMul":
        return None
    weights, value = node.inputs
    guard = matcher.only_made_by(weights, "fused.ZeroForNaN")
    softmax = matcher.only_made_by(guard.inputs[0] if guard else weights, "Softmax")
    if softmax is None:
        return None
    axis = softmax.attributes.get("axis", -1 if softmax.opset >= 13 else 1)
    masked = matcher.only_made_by(softmax.inputs[0], "Add")
    for scores, bias in either_order(masked) if masked else [(softmax.inputs[0], "")]:
        scores, scale = _factored(matcher, scores)
        if product := matcher.only_made_by(scores, "MatMul"):
            (query, query_scale), (key, key_scale) = (_factored(matcher, x) for x in product.inputs)
            inputs = [query, key, value, bias, query_scale, key_scale, scale]
            attributes = {
                "axis": axis,
                "zeroes_nan": guard is not None,
                "flattens": softmax.opset < 13,
            }
            return [Node("fused.Attention", inputs, node.outputs, attributes, softmax.name)]
    return None


def _before_mean(matcher: Matcher, name: str) -> str | None:
    """Return the value whose mean over the last axis this is."""
    mean = matcher.made_by(name, "ReduceMean")
    if mean is None or not mean.attributes.get("keepdims", 1):
        return None
    axes_are_operand = len(mean.inputs) > 1
    axes = [matcher.number(mean.inputs[1])] if axes_are_operand else mean.attributes.get("axes")
    return mean.inputs[0] if axes == [-1] else None


def _before_centring(matcher: Matcher, name: str) -> str | None:
    """Return `x`, if this value is `x - mean(x)`."""
    difference = matcher.made_by(name, "Sub")
    if difference and _before_mean(matcher, difference.inputs[1]) == difference.inputs[0]:
        return difference.inputs[0]
    return None


def _factored(matcher: Matcher, name: str) -> tuple[str, str]:
    """Return two values whose product this is. The second is likely to be a single number."""
    node = matcher.only_made_by(name, "Mul", "Div")
    if node and node.operator == "Mul":
        first, second = node.inputs
        return (second, first) if matcher.number(first) is not None else (first, second)
    if node and (divisor := matcher.number(node.inputs[1])):
        return node.inputs[0], matcher.add_constant(f"{name}#factor", 1 / divisor)
    return name, matcher.add_constant(f"{name}#factor", 1.0)
