"""Shapes and types on the wire, against a server on loopback that is as strict as Triton."""

import json
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from deepwitness.core.text import encode
from deepwitness.models.source_choice import open_source

JSON_LENGTH = "Inference-Header-Content-Length"
HALVES = ("FP16", "BF16")


def pack(values, datatype):
    if datatype == "BYTES":
        return b"".join(struct.pack("<I", len(own.encode())) + own.encode() for own in values)
    if datatype == "BF16":
        return b"".join(struct.pack("<f", own)[2:] for own in values)
    return struct.pack(f"<{len(values)}{'e' if datatype == 'FP16' else 'f'}", *values)


def unpack(data, datatype):
    pairs = [data[start : start + 2] for start in range(0, len(data), 2)]
    if datatype == "BF16":
        return [struct.unpack("<f", bytes(2) + own)[0] for own in pairs]
    return [struct.unpack("<e", own)[0] for own in pairs]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.reply(200, {"inputs": [self.server.input], "outputs": self.server.outputs})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        end = int(self.headers.get(JSON_LENGTH, len(body)))
        request = json.loads(body[:end])
        (tensor,), declared = request["inputs"], self.server.input
        sizes = zip(declared["shape"], tensor["shape"], strict=False)
        if len(tensor["shape"]) != len(declared["shape"]) or any(
            a not in (-1, b) for a, b in sizes
        ):
            return self.reply(400, {"error": "unexpected shape"})
        if tensor["datatype"] in HALVES:
            if "data" in tensor or tensor["parameters"]["binary_data_size"] != len(body) - end:
                return self.reply(400, {"error": "half precision needs the binary format"})
            tensor["data"] = unpack(body[end:], tensor["datatype"])
        results = self.server.model(np.reshape(tensor["data"], tensor["shape"]))
        outputs, binary = [], b""
        for output, result in zip(self.server.outputs, results, strict=True):
            output, values = output | {"shape": result.shape}, result.ravel().tolist()
            if request.get("parameters", {}).get("binary_data_output"):
                binary += (data := pack(values, output["datatype"]))
                outputs.append(output | {"parameters": {"binary_data_size": len(data)}})
            elif output["datatype"] in HALVES:
                return self.reply(400, {"error": "half precision needs the binary format"})
            else:
                outputs.append(output | {"data": values})
        return self.reply(200, {"outputs": outputs}, binary)

    def reply(self, status, content, binary=b""):
        text = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(text + binary))
        if binary:
            self.send_header(JSON_LENGTH, len(text))
        self.end_headers()
        self.wfile.write(text + binary)


@pytest.fixture
def serve():
    """Return a function that serves a model with the given (datatype, shape) of each tensor."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:

        def start(model, taken, output=None, **outputs):
            tensors = {"x": taken, **outputs}.items()
            server.input, *server.outputs = (
                {"name": name, "datatype": kind, "shape": shape} for name, (kind, shape) in tensors
            )
            server.model = model
            return open_source(f"http://127.0.0.1:{server.server_port}/v2/models/m", output=output)

        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield start
        server.shutdown()


@pytest.mark.parametrize(
    ("taken", "returned", "data_shape"),
    [
        ([3, 4, 4], [2], (3, 4, 4)),
        ([3, 4, 4], [3], (3, 4, 4)),
        ([3, -1, -1], [1, 2], (3, 4, 4)),
        ([2, 3, 4, 4], [2], (2, 3, 4, 4)),
        ([6], [2], (6,)),
        ([-1], [2], (6,)),
        ([-1, 4], [2], (6, 4)),
        ([1, 6], [2], (6,)),
        ([-1, 6], [-1, 2], (6,)),
        ([3, 6], [3, 2], (6,)),
        ([3, 6], [3], (6,)),
    ],
)
def test_each_input_is_sent_in_the_declared_shape(serve, taken, returned, data_shape):
    inputs = np.random.default_rng(0).random((5, *data_shape), np.float32)
    scores = abs(np.prod(returned)) // (abs(taken[0]) if len(taken) > len(data_shape) else 1)

    def first_values(x):
        return [x.reshape(-1, inputs[0].size)[:, :scores].reshape(returned)]

    source = serve(first_values, ("FP32", taken), y=("FP32", returned))
    steps = source.fit(data_shape)
    np.testing.assert_array_equal(source.run(steps(inputs)), inputs.reshape(5, -1)[:, :scores])


@pytest.mark.parametrize("taken", [[1], [1, 1], [-1]])
def test_a_model_of_one_text_at_a_time(serve, taken):
    source = serve(lambda x: [np.array([len(x.item()), 0])], ("BYTES", taken), y=("FP32", [2]))
    assert source.run(encode(["tea", "soup"], 8)).tolist() == [[3, 0], [4, 0]]


@pytest.mark.parametrize(
    ("taken", "returned"), [("FP16", "FP16"), ("FP16", "FP32"), ("FP32", "FP16"), ("BF16", "BF16")]
)
@pytest.mark.parametrize("output", ["scores", "label"])
def test_half_precision_travels_as_binary_data(serve, taken, returned, output):
    def model(x):
        return np.where(x[:, :1] > 0, "caf\xe9", "tea"), 2 * x

    outputs = {"label": ("BYTES", [-1, 1]), "scores": (returned, [-1, 2])}
    source = serve(model, (taken, [-1, 2]), output, **outputs)
    expected = {"scores": [[1, -2.5], [-6, 0]], "label": [["caf\xe9"], ["tea"]]}
    assert source.run(np.float32([[0.5, -1.25], [-3, 0]])).tolist() == expected[output]
