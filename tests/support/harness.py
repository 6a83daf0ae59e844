"""Real servers on free loopback ports, real ONNX files, and the calls that tests make to them."""

import json
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import onnx
import psutil
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

from tests.support import forking

TRTSERVE = [sys.executable, "-m", "trtserve"]
SERVE = ["serve", "--port", "0"]
TRITON = ["triton"]
for _name in ("http", "grpc", "metrics"):
    TRITON += [f"--{_name}-address=127.0.0.1", f"--{_name}-port=0"]


def parse_model(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')


def write_model(repository, name, model, config=None, version=1):
    """`model` is a ModelProto, or a graph in ONNX's text syntax."""
    folder = repository / name / str(version)
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(parse_model(model) if isinstance(model, str) else model, folder / "model.onnx")
    if config is not None:
        text = config if isinstance(config, str) else json.dumps(config)
        (repository / name / "config.yaml").write_text(text)
    return folder / "model.onnx"


def run_command(*arguments, **options):
    """With any of `subprocess`'s options it is a fresh process, and otherwise it may be a fork."""
    command = [*TRTSERVE, *map(str, arguments)]
    start = subprocess.Popen if options else forking.popen
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        with start(command, stdout=stdout, stderr=stderr, **options) as process:
            try:
                process.wait(timeout=120)
            finally:
                process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, process.wait(), stdout.read(), stderr.read())


def tensor(name, datatype, shape, data):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}


def at_once(function, arguments):
    with ThreadPoolExecutor(len(arguments)) as threads:
        return list(threads.map(function, arguments))


class Server:
    def __init__(self, process):
        self.process = process
        self.log = []
        self.addresses = self.wait_for_log("listening")  # url, and maybe grpc and metrics_url
        self.url = self.addresses.get("url", "")
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=False)

    def wait_for_log(self, start):
        for line in self.process.stderr:
            self.log.append(line)
            record = json.loads(line) if line.startswith("{") else {"message": ""}
            if record["message"].startswith(start):
                return record
        raise AssertionError(f"the server ended before '{start}':\n{''.join(self.log)}")

    @property
    def processes(self):
        """All of them, with those of its Python models."""
        return [own := psutil.Process(self.process.pid), *own.children(recursive=True)]

    @property
    def core(self):
        """The process that has the models."""
        own = psutil.Process(self.process.pid)
        return next((each for each in own.children() if each.name() == "trtserve-core"), own)

    def client(self):
        return triton.InferenceServerClient(self.url.removeprefix("http://"))

    def grpc_client(self):
        import tritonclient.grpc

        return tritonclient.grpc.InferenceServerClient(self.addresses["grpc"])

    def post(self, model, *inputs, **fields):
        """A JSON request. It is written by `json`, which allows a bare NaN."""
        body = json.dumps({"inputs": inputs, **fields})
        return self.http.post(f"/v2/models/{model}/infer", content=body)

    def infer(self, model, arrays, binary=True):
        """Through tritonclient. Returns the outputs by name, and the explanation."""
        inputs = [
            triton.InferInput(
                name, list(array.shape), np_to_triton_dtype(array.dtype)
            ).set_data_from_numpy(array, binary)
            for name, array in arrays.items()
        ]
        with self.client() as client:
            outputs = None
            if not binary:
                names = [each["name"] for each in client.get_model_metadata(model)["outputs"]]
                outputs = [triton.InferRequestedOutput(name, binary_data=False) for name in names]
            result = client.infer(model, inputs, outputs=outputs, parameters={"explain": True})
        response = result.get_response()
        answers = {each["name"]: result.as_numpy(each["name"]) for each in response["outputs"]}
        return answers, response["parameters"]

    def metadata(self, model):
        return self.http.get(f"/v2/models/{model}").raise_for_status().json()

    def memory(self, model=None):
        """The ledger, or one model's part of it with its profiles by name."""
        report = self.http.get("/v2/memory").raise_for_status().json()
        if model is None:
            return report
        (entry,) = (each for each in report["models"] if each["model"] == model)
        return entry | {"profiles": {each["profile"]: each for each in entry["profiles"]}}

    def samples(self):
        text = self.http.get("/metrics").raise_for_status().text
        return [each for family in text_string_to_metric_families(text) for each in family.samples]

    def metric(self, name, **labels):
        (value,) = (
            sample.value
            for sample in self.samples()
            if sample.name == f"trtserve_{name}" and labels.items() <= sample.labels.items()
        )
        return value


@contextmanager
def serving(*arguments, wait=True, command=SERVE, logs_tracebacks=False, **options):
    """On leaving, it checks that the server stops cleanly."""
    command = [*TRTSERVE, *command, *map(str, arguments), "--log-format", "json"]
    start = subprocess.Popen if options else forking.popen
    process = start(command, stderr=subprocess.PIPE, text=True, **options)
    try:
        server = Server(process)
        if wait:
            server.wait_for_log(("ready", "serving, but not ready"))
            threading.Thread(target=server.log.extend, args=(process.stderr,), daemon=True).start()
        with server.http:
            yield server
        process.terminate()
        assert process.wait(timeout=60) == 0, server.log[-20:]
        # A Python model's own come as its lines, and never as the server's `exception`.
        mark = '"exception"' if logs_tracebacks else "Traceback"
        assert not (lines := [each for each in server.log if mark in each]), lines
    finally:
        process.kill()
        process.wait()
