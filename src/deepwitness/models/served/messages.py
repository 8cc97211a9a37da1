"""Tensors in the messages of the Open Inference Protocol, as JSON or in its binary extension.

In the extension, the tensors' little-endian bytes follow the JSON, whose length is in a header.
"""

import io
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from deepwitness.core.arrays import Array

JSON_LENGTH = "Inference-Header-Content-Length"
HALF_PRECISION = ("FP16", "BF16")
"""Triton and KServe take and return these types only as binary data."""
_NUMPY_TYPES = {
    "BOOL": "?",
    **{f"INT{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
}


@dataclass(frozen=True)
class Message:
    """A request or a reply: its JSON content, and the bytes of any binary tensors."""

    content: Any
    binary: bytes = b""

    def encode(self) -> tuple[bytes, dict[str, str]]:
        """Return the body and the headers of a request."""
        text = json.dumps(self.content).encode()
        if not self.binary:
            return text, {"Content-Type": "application/json"}
        headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(text))}
        return text + self.binary, headers

    @classmethod
    def decode(cls, body: bytes, json_length: str | None) -> "Message":
        """Read a reply, given the value of its `JSON_LENGTH` header if it has one."""
        end = len(body) if json_length is None else int(json_length)
        return cls(json.loads(body[:end]), body[end:])


def numpy_type(datatype: str) -> np.dtype[Any] | None:
    """Return the NumPy type that holds a numeric type of the protocol, or else None."""
    code = _NUMPY_TYPES.get("FP32" if datatype == "BF16" else datatype)
    return None if code is None else np.dtype(code)


def inference_request(inputs: Mapping[str, tuple[str, Array]], binary: bool) -> Message:
    """Return a request, given each input's datatype and values by its name.

    With `binary`, half-precision inputs travel as bytes, and the server is asked to return its
    outputs as bytes too.
    """
    tensors, payload = [], b""
    for name, (datatype, values) in inputs.items():
        tensor: dict[str, Any] = {"name": name, "datatype": datatype, "shape": values.shape}
        if binary and datatype in HALF_PRECISION:
            data = _to_bytes(values, datatype)
            payload += data
            tensors.append(tensor | {"parameters": {"binary_data_size": len(data)}})
        else:
            tensors.append(tensor | {"data": values.ravel().tolist()})
    options = {"parameters": {"binary_data_output": True}} if binary else {}
    return Message({"inputs": tensors, **options}, payload)


def _to_bytes(values: Array, datatype: str) -> bytes:
    if datatype == "BF16":  # NumPy lacks this type.
        values = torch.tensor(values).bfloat16().view(torch.int16).numpy()
    return values.astype("<i2" if datatype == "BF16" else "<f2").tobytes()


def read_outputs(reply: Message) -> dict[str, Array]:
    """Return each output of an inference reply by its name."""
    outputs, binary = {}, io.BytesIO(reply.binary)
    for tensor in reply.content["outputs"]:
        datatype, shape = str(tensor["datatype"]), tensor["shape"]
        size = (tensor.get("parameters") or {}).get("binary_data_size")
        values = tensor["data"] if size is None else _from_bytes(binary.read(size), datatype)
        is_float = datatype.startswith(("FP", "BF"))
        number_type = float if is_float else int
        kind = str if datatype == "BYTES" else number_type
        if not math.prod(shape):
            raise ValueError("an output is empty")
        outputs[str(tensor["name"])] = np.array(values, dtype=kind).reshape(shape)
    return outputs


def _from_bytes(data: bytes, datatype: str) -> Array | list[str]:
    if datatype == "BF16":  # These are the upper halves of float32 values.
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    if datatype != "BYTES":
        return np.frombuffer(data, _NUMPY_TYPES[datatype])
    texts, stream = [], io.BytesIO(data)
    while length := stream.read(4):
        texts.append(stream.read(int.from_bytes(length, "little")).decode())
    return texts
