"""Reading the tensors that an ONNX file stores."""

from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper
from torch import Tensor

from deepwitness.models.onnx.twin.element_types import as_tensor
from deepwitness.models.onnx.twin.errors import UnsupportedFormError


def constant_of(attribute: AttributeProto) -> Any:
    """Return the stored tensor that the one attribute of a `Constant` node stands for."""
    value = helper.get_attribute_value(attribute)
    if attribute.type in (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR):
        return value
    if attribute.type in (AttributeProto.STRING, AttributeProto.STRINGS):
        raise UnsupportedFormError("on strings")
    is_float = attribute.type in (AttributeProto.FLOAT, AttributeProto.FLOATS)
    return numpy_helper.from_array(np.array(value, np.float32 if is_float else np.int64))


def stored_tensor(stored: onnx.TensorProto | onnx.SparseTensorProto) -> Tensor:
    """Return a dense or a sparse stored tensor as a dense one."""
    if isinstance(stored, onnx.TensorProto):
        return as_tensor(numpy_helper.to_array(stored))
    values, indices = stored_tensor(stored.values), stored_tensor(stored.indices)
    dense = values.new_zeros(tuple(stored.dims))
    if indices.dim() == 1:
        dense.view(-1)[indices] = values
    else:
        dense[indices.unbind(1)] = values
    return dense
