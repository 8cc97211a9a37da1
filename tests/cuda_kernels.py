"""Where PyTorch's CUDA kernels differ from its CPU kernels, for the simulated device to follow."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
PRODUCTS = (
    *(aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot),
    aten.convolution,
)
ONLY_FOR_FLOATS = (
    *PRODUCTS,
    *(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices, aten.avg_pool2d, aten.avg_pool3d),
    *(aten.upsample_bilinear2d, aten.upsample_bicubic2d, aten._upsample_bilinear2d_aa),
    aten._upsample_bicubic2d_aa,
)
MISSING = aten.histogram, aten._histogramdd_from_bin_cts, aten._upsample_lanczos2d_aa
TAKING_HOST_SCALARS = {
    *("add", "sub", "rsub", "mul", "div", "floor_divide", "remainder", "fmod", "pow", "copysign"),
    *("eq", "ne", "lt", "le", "gt", "ge", "maximum", "minimum", "fmax", "fmin", "atan2", "xlogy"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "logical_and", "logical_or", "logical_xor"),
    *("where", "fill", "masked_fill", "index_fill", "index", "index_put", "index_put_impl"),
    *("copy", "has_compatible_shallow_copy_type"),
}
"""Only these operators take a host tensor of no dimensions beside device tensors."""
INEXACT = (
    *PRODUCTS,
    *(aten.sum, aten.mean, aten.linalg_vector_norm, aten._softmax, aten._log_softmax),
    *(aten.exp, aten.log, aten.sin, aten.cos, aten.tanh, aten.sigmoid, aten.pow),
    *(aten.addcmul, aten.lerp, aten.grid_sampler_2d, aten.upsample_bilinear2d),
)
"""These add in another order, fuse a product with a sum, or use another approximation."""


def refuse_what_cuda_refuses(operator, operands, options):
    leaves, packet = tree_leaves((operands, options)), operator.overloadpacket
    tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
    if packet in MISSING or (packet in ONLY_FOR_FLOATS and not tensors[0].is_floating_point()):
        raise NotImplementedError(f"CUDA has no {operator} for {tensors[0].dtype}")
    if any(isinstance(leaf, torch.Generator) for leaf in leaves):
        raise RuntimeError(f"Expected a generator of the device but found 'cpu', in {operator}")
    name = packet.__name__
    writes_to_host = name.endswith("_") and packet is not aten.copy_ and tensors[0].is_cpu
    has_host_tensor = any(tensor.is_cpu for tensor in tensors)
    if writes_to_host or (has_host_tensor and name.strip("_") not in TAKING_HOST_SCALARS):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")


def with_reciprocal(operator, operands, options):
    """Return the call that CUDA makes: it divides by a host's number by multiplying."""
    if operator.overloadpacket not in (aten.div, aten.div_) or options:
        return operator, operands
    dividend, divisor = operands
    if torch.is_tensor(divisor) and not (divisor.is_cpu and divisor.dim() == 0):
        return operator, operands
    product = aten.mul if operator.overloadpacket is aten.div else aten.mul_
    return product.Tensor, (dividend, 1 / float(divisor) if divisor else torch.inf)


def rounded_differently(operator, operands, options):
    """Run an operator so that it may round as no CPU kernel does, by going through float64."""
    tensors = [leaf for leaf in tree_leaves(operands) if torch.is_tensor(leaf)]
    is_inexact = operator.overloadpacket in INEXACT and not options.get("dtype")
    if not is_inexact or any(tensor.dtype != torch.float32 for tensor in tensors):
        return operator(*operands, **options)
    return operator(*tree_map_only(torch.Tensor, torch.Tensor.double, operands), **options).float()
