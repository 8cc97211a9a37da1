"""Every server here is started by its test, on loopback."""

import json
import logging
import socket
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import deepwitness
from deepwitness import InputError
from deepwitness.core.urls import without_model_paths
from deepwitness.models.served import endpoint
from tests.networks import IMAGE

SQUARE = {"eps": "12/255", "attack": "square:steps=60"}
SECRET = "s3cret/token"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.seen.append((self.path, self.headers["Authorization"], time.monotonic(), 0))
        self.reply(200, {"inputs": self.server.inputs})

    def do_POST(self):
        own, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        (tensor,) = body["inputs"]
        own.seen.append(
            (self.path, self.headers["Authorization"], time.monotonic(), tensor["shape"][0])
        )
        scores = own.model(np.reshape(tensor["data"], tensor["shape"]))
        output = {
            "name": "y",
            "datatype": "FP32",
            "shape": scores.shape,
            "data": scores.ravel().tolist(),
        }
        fault = own.fault(len(own.seen))
        with suppress(OSError):
            if callable(fault):
                fault(self, output)
            else:
                self.reply(
                    fault or 200, {"error": f"no {SECRET}"} if fault else {"outputs": [output]}
                )

    def reply(self, status, content, cut=0, **headers):
        text = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(text) + cut, **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(text)


@pytest.fixture
def server(small, monkeypatch):
    monkeypatch.setattr(endpoint, "BACKOFF_FACTOR", 0.01)
    session = onnxruntime.InferenceSession(small[0])
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        own.model = lambda x: session.run(None, {"x": x.astype(np.float32)})[0]
        own.inputs = [{"name": "x", "datatype": "FP32", "shape": [-1, *IMAGE]}]
        own.seen, own.fault = [], lambda number: None
        own.url = f"http://127.0.0.1:{own.server_port}/v2/models/net"
        threading.Thread(target=own.serve_forever, args=(0.01,)).start()
        yield own
        own.shutdown()


def outcome(result):
    return (
        result.correct,
        result.robust,
        [(own.row, own.distance, own.queries) for own in result.breaks],
    )


FAULTS = {
    "status 429": 429,
    "status 500": 500,
    "did not answer within 0.5 s": lambda own, _: time.sleep(0.7),
    "cut short": lambda own, output: own.reply(200, {"outputs": [output]}, cut=9),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_passing_fault_changes_nothing_and_a_lasting_one_is_named(server, small, message):
    server.fault = lambda number: FAULTS[message] if number == 9 else None
    result = deepwitness.attack(f"{server.url}#timeout=0.5", small[1], **SQUARE)
    assert result.breaks
    assert outcome(result) == outcome(deepwitness.attack(*small, **SQUARE))
    server.fault, before = lambda number: FAULTS[message], len(server.seen)
    with pytest.raises(InputError, match=message):
        deepwitness.inspect(f"{server.url}#timeout=0.5,retries=1", small[1])
    assert len(server.seen) - before == 1 + 2


def test_retry_after_the_rate_and_the_batch_are_kept(server, small):
    server.fault = lambda number: (
        (lambda own, _: own.reply(429, {}, Retry_After=1)) if number == 2 else None
    )
    deepwitness.inspect(f"{server.url}/infer#rate=20,batch=4", small[1])
    paths, _, times, sizes = zip(*server.seen, strict=True)
    gaps = [b - a for a, b in pairwise(times)]
    assert gaps[1] >= 1
    assert sum(gaps[2:]) >= (len(gaps) - 3) / 20
    assert (set(paths), max(sizes)) == ({"/v2/models/net", "/v2/models/net/infer"}, 4)


@pytest.mark.parametrize("end", ["budget", "death"])
def test_a_spent_budget_or_a_dead_server_leaves_a_suite_that_resumes(server, small, end):
    server.fault = lambda number: 503 if end == "death" and number > 30 else None
    with pytest.raises(InputError, match=r"(max-queries=150|status 503)(.|\n)*--resume"):
        deepwitness.attack(
            server.url + "#max-queries=150" * (end == "budget"), small[1], out="run", **SQUARE
        )
    assert end == "death" or 140 < sum(own[3] for own in server.seen) <= 150
    server.fault = lambda number: None
    result = deepwitness.attack(server.url, small[1], out="run", resume=True, **SQUARE)
    assert (result.stop_reason, result.unattacked, bool(result.breaks)) == ("complete", 0, True)
    assert deepwitness.replay("run", model=server.url).passed


def test_the_token_is_sent_and_never_kept_and_a_suite_contacts_nothing(
    server, small, cli, monkeypatch
):
    monkeypatch.setenv(endpoint.TOKEN, SECRET)
    server.fault = lambda number: 401 if number > 30 else None
    status, *said = cli("attack", server.url, small[1], "--eps", "0.03", "--out", "run")
    assert (status, "status 401 (no ***)" in said[1]) == (2, True)
    assert {own[1] for own in server.seen} == {f"Bearer {SECRET}"}
    assert not any(SECRET in own for own in said)
    assert not any(SECRET.encode() in file.read_bytes() for file in Path("run").iterdir())
    server.seen.clear()
    with pytest.raises(InputError, match="only if you name it"):
        deepwitness.replay("run", trust=True)
    assert not server.seen


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda own, _: own.reply(200, b"<html>"), "not JSON"),
        (lambda own, _: own.reply(200, [1]), "malformed"),
        (lambda own, out: own.reply(200, {"outputs": [out | {"data": [1.0]}]}), "malformed"),
        (
            lambda own, out: own.reply(200, {"outputs": [out | {"shape": [1, -1]}]}),
            "a row for each",
        ),
        (lambda own, _: own.reply(307, {}, Location="/elsewhere"), "No redirect is followed"),
        (400, "batch"),
        (404, "name of the model"),
    ],
)
def test_a_bad_reply_is_named(server, small, fault, message):
    server.fault = lambda number: fault
    with pytest.raises(InputError, match=message):
        deepwitness.attack(server.url, small[1], 0.1, out="run")
    assert len(server.seen) == 2
    assert not Path("run").exists()


def test_a_bad_url_is_refused_before_any_request(server, small):
    bad = {
        server.url.replace("//", "//me:hidden@"): "password",
        f"{server.url}?key=hidden": "password",
        server.url.replace("v2", "v1"): "/v2/models/NAME",
        f"{server.url}#rat=2": "'rate'",
        f"{server.url}#hidden": "not a limit",
        "http://127.0.0.1:hidden/v2/models/net": "/v2/models/NAME",
        "http:///hidden/v2/models/net": "/v2/models/NAME",
        f"{server.url}#batch=0": "positive whole number",
        f"{server.url}#batch=hidden": "positive whole number",
    }
    for url, message in bad.items():
        with pytest.raises(InputError, match=message) as error:
            deepwitness.inspect(url, small[1])
        assert "hidden" not in str(error.value)
    assert not server.seen


def test_the_path_is_never_kept_shown_or_logged(server, small, cli, caplog):
    caplog.set_level(logging.DEBUG, "urllib3")
    path = "/key-hidden%21/v2/models/hidden-net"
    url = f"http://127.0.0.1:{server.server_port}{path}"
    faults = {3: FAULTS["cut short"], 30: lambda own, _: own.reply(404, f"No {own.path}".encode())}
    server.fault = faults.get
    attack = ["attack", url, small[1], "--eps", "12/255", "--attack", "square:steps=60"]
    runs = [
        cli(*attack, "--out", "run"),
        cli(*attack, "--out", "run", "--resume", "--json"),
        cli("replay", "run"),
        cli("replay", "run", "--model", url, "--json"),
    ]
    assert [own[0] for own in runs] == [2, 0, 2, 0]
    assert {own[0] for own in server.seen} == {path, f"{path}/infer"}
    assert "Retrying" in caplog.text
    assert "hidden" not in str(runs) + caplog.text
    assert not any(b"hidden-net" in file.read_bytes() for file in Path("run").iterdir())
    assert not any(b"key-hidden" in file.read_bytes() for file in Path("run").iterdir())


def test_the_path_is_cut_from_what_older_suites_hold():
    stored = {"name": "https://host:8443/key/v2/models/m/versions/2", "notes": ["See http://a/b."]}
    shown = {"name": "https://host:8443/...", "notes": ["See http://a/b."]}
    assert json.loads(without_model_paths(json.dumps(stored))) == shown


def test_a_redirect_takes_no_token_to_another_server(server, small, monkeypatch):
    monkeypatch.setenv(endpoint.TOKEN, SECRET)
    with socket.create_server(("127.0.0.1", 0)) as other:
        elsewhere = f"http://127.0.0.1:{other.getsockname()[1]}/v2/models/net/infer"
        server.fault = lambda number: lambda own, _: own.reply(308, {}, Location=elsewhere)
        with pytest.raises(InputError, match="No redirect is followed"):
            deepwitness.inspect(server.url, small[1])
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()


@pytest.mark.parametrize(
    ("header", "pauses"),
    [("Sun Sep  9 01:47:40 2001", [60]), ("86400", [300]), ("in a while", [])],
)
def test_retry_after_is_read_in_gmt_and_bounded(server, small, monkeypatch, header, pauses):
    slept = []
    clock = SimpleNamespace(time=lambda: 1e9, sleep=slept.append)  # 01:46:40 GMT on that day.
    monkeypatch.setattr("urllib3.util.retry.time", clock)
    server.fault = {2: lambda own, _: own.reply(503, {}, Retry_After=header)}.get
    deepwitness.inspect(server.url, small[1])
    assert slept == pauses


def test_retries_count_as_queries(server, small):
    server.fault = lambda number: 503
    with pytest.raises(InputError, match="has had 2 queries"):
        deepwitness.inspect(f"{server.url}#batch=1,max-queries=2", small[1])
    assert [own[3] for own in server.seen] == [0, 1, 1]


def test_a_served_model_of_texts(server):
    server.inputs = [{"name": "text", "datatype": "BYTES", "shape": [-1]}]
    server.model = lambda texts: np.eye(2)[[int("great" in own) for own in texts]]
    assert deepwitness.attack(server.url, ["a great film", "a dull film"], 1).robust == 1


RUNTIME = """
import numpy as np
import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

class Net(MLModel):
    async def load(self):
        self.session = onnxruntime.InferenceSession(self.settings.parameters.uri)
        return True

    async def predict(self, request):
        inputs = NumpyCodec.decode_input(request.inputs[0]).astype(np.float32)
        (scores,) = self.session.run(None, {"x": inputs})
        outputs = [NumpyCodec.encode_output("y", scores)]
        return InferenceResponse(model_name=self.name, outputs=outputs)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as own:
        return own.getsockname()[1]


@pytest.fixture
def mlserver(small):
    """From an environment of its own, which `make .mlserver/ready` sets up."""
    program = Path(__file__).parents[2] / ".mlserver" / "bin" / "mlserver"
    if not program.exists():
        pytest.skip("needs MLServer: make .mlserver/ready")
    port, inputs = free_port(), [{"name": "x", "datatype": "FP32", "shape": [-1, *IMAGE]}]
    ports = {"http_port": port, "grpc_port": free_port(), "metrics_endpoint": None}
    settings = {"host": "127.0.0.1", "parallel_workers": 0, "debug": False, **ports}
    model = {"name": "net", "implementation": "runtime.Net", "inputs": inputs}
    half = {"name": "half", "inputs": [inputs[0] | {"datatype": "FP16"}]}
    model |= {"parameters": {"uri": str(small[0])}}
    Path("settings.json").write_text(json.dumps(settings))
    for own in (model, model | half):
        Path(own["name"]).mkdir()
        Path(own["name"], "runtime.py").write_text(RUNTIME)
        Path(own["name"], "model-settings.json").write_text(json.dumps(own))
    with subprocess.Popen([program, "start", "."]) as process:
        url = f"http://127.0.0.1:{port}/v2/models/net"
        for _ in range(300):
            with suppress(InputError):
                endpoint.Endpoint(f"{url}#retries=0").metadata()
                break
            time.sleep(0.2)
        yield url
        process.kill()


def test_a_real_server_gives_what_the_local_model_gives(mlserver, small):
    served = deepwitness.attack(mlserver, small[1], **SQUARE)
    assert served.breaks
    assert outcome(served) == outcome(deepwitness.attack(*small, **SQUARE))
    # MLServer lacks the binary extension, and takes half precision as JSON.
    assert deepwitness.inspect(mlserver.replace("net", "half"), small[1]).correct == served.correct


def test_a_token_is_not_sent_to_another_machine_unencrypted(monkeypatch):
    """This address stands for another machine. Making an endpoint sends nothing."""
    monkeypatch.setenv(endpoint.TOKEN, SECRET)
    with pytest.raises(InputError, match="unencrypted"):
        endpoint.Endpoint("http://127.0.0.2/v2/models/m")
    for url in (
        "http://127.0.0.2/v2/models/m#insecure=1",
        "https://127.0.0.2/v2/models/m",
    ):
        assert "127.0.0.2" in endpoint.Endpoint(url).name


def test_smoothing_resumes_after_the_queries_are_spent(server, small):
    options = {"norm": "l2", "mode": "smoothing", "sigma": 1, "draws": 50, "first": 2}
    with pytest.raises(InputError, match=r"max-queries=250(.|\n)*--resume"):
        deepwitness.verify(f"{server.url}#max-queries=250", small[1], 0.5, out="run", **options)
    result = deepwitness.verify(server.url, small[1], 0.5, out="run", resume=True, **options)
    assert result.smoothing == deepwitness.verify(*small, 0.5, **options).smoothing
