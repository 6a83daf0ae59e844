"""`trtserve infer` and `trtserve bench`, against trtserve and against a plainer server."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import ml_dtypes
import numpy as np
import pytest

from tests.support.harness import TRTSERVE, tensor, write_model
from tests.support.listening import EXPAND, listening
from tests.support.triton_tools import NEGATE
from trtserve.cli.client import bench
from trtserve.cli.client.report import Tally
from trtserve.cli.main import _parse
from trtserve.errors import ConfigError, TrtserveError
from trtserve.spec.tensors import DTYPES

KEY = "s3cret"
BRIEF = ("--duration", "200ms", "--warm-up", "0")
ONNX_TYPES = {name: name.lower() for name in DTYPES} | {"BYTES": "string"}
ONNX_TYPES |= {"FP16": "float16", "BF16": "bfloat16", "FP32": "float", "FP64": "double"}
LOOKUP = """g (int64[B, S] type_ids, int64[B, S] mask) => (int64[B, S] y) <int64[1] table = {7}> {
    found = Gather(table, type_ids)  y = Div(found, mask)}"""
PROFILES = [
    {"name": "short", "strategy": "static", "dims": {"B": [2, 4, 8], "S": [3, 5, 6]}},
    {"name": "long", "dims": {"B": [2, 4, 8], "S": [7, 9, 12]}},
]
ECHO = "g ({}) => ({}) {{{}}}".format(
    ", ".join(f"{kind}[2] {name}" for name, kind in ONNX_TYPES.items()),
    ", ".join(f"{kind}[2] same_{name}" for name, kind in ONNX_TYPES.items()),
    " ".join(f"same_{name} = Identity({name})" for name in ONNX_TYPES),
)
MODELS = {
    "negate": (NEGATE, None),
    "lookup": (LOOKUP, {"profiles": PROFILES}),
    "echo": (ECHO, None),
    "scalar": ("g (float x, float[] any) => (float[] y) {y = Add(x, any)}", None),
    "product": ("g (float[M, K] a, float[K, N] b) => (float[M, N] y) {y = MatMul(a, b)}", None),
    "default": (
        "g (float[1] x, float[1] gain) => (float[1] y) <float[1] gain = {0}> {y = Mul(x, gain)}",
        None,
    ),
    "expand": (EXPAND, {"profiles": [{"values": {"n": {"min": [2], "opt": [5], "max": [9]}}}]}),
    "pairs": (
        "g (float[B, S, 2, 2] x) => (float[B, S, 2, 2] y) {y = Neg(x)}",
        {
            "max_batch_size": 4,
            "inputs": {"x": {"dims": [-1, 4], "reshape": [-1, 2, 2]}},
            "profiles": [{"dims": {"B": [1, 2, 4], "S": [2, 3, 5]}}],
        },
    ),
    "picky": (
        "g (float[N] x) => (float[7] y) <int64[1] s = {7}> {y = Reshape(x, s)}",
        None,
    ),
    "it's odd": ("""g (string[1] "a 'b' $c") => (string[1] y) {y = Identity("a 'b' $c")}""", None),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, (graph, config) in MODELS.items():
        write_model(folder, name, graph, config)
    return folder, tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def server(folders, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text(f"infer {KEY}")
    with listening(*folders, load="on-demand", api_keys=keys) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(autouse=True)
def _surroundings(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTSERVE_API_KEY", KEY)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(server, capsys):
    """Returns standard output, parsed if it is meant to be JSON."""

    def run(command, *words, url=server.url, status=0):
        arguments = _parse([command, "--url", url, *map(str, words)])
        assert arguments.run(arguments, {}) == status
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in words else text

    return run


def npy(name, array):
    np.save(path := f"{name}.npy", array)
    return f"{name}=@{path}"


def outputs(response):
    return {each["name"]: each for each in response["outputs"]}


class Plain(BaseHTTPRequestHandler):
    """The protocol with no extension, under a path prefix, and with axes that have no names."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        inputs = [{"name": name, "datatype": "INT32", "shape": [-1, -1]} for name in ("a", "b")]
        documents = {"/api/v2": {"extensions": []}, "/api/v2/models/m": {"inputs": inputs}}
        self.answer(200 if self.path in documents else 404, documents.get(self.path))

    def do_POST(self):
        assert self.path == "/api/v2/models/m/infer"
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.behave(self, len(self.server.requests))

    def answer(self, status=200, document=None, *headers):
        body = json.dumps(document or {"outputs": [tensor("y", "INT32", [1, 2], [[3, 4]])]})
        lines = [f"HTTP/1.1 {status} X", f"Content-Length: {len(body)}", *headers, "", body]
        self.wfile.write("\r\n".join(lines).encode())


@contextmanager
def plain(behave=lambda handler, number: handler.answer()):
    """`behave` gets each request's number. bench's first is the one sent before its runs."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Plain) as server:
        server.requests, server.behave = [], behave
        server.handle_error = lambda *_: None  # bench resets its connections when it ends
        server.url = f"127.0.0.1:{server.server_port}/api/"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


# Metadata and made-up inputs


def test_metadata_has_the_profiles_before_a_model_loads_and_after(server, run):
    before = server.http.get("/v2/models/pairs").json()["profiles"]
    ranges = {"axes": ["", "", ""], "min": [1, 2, 4], "opt": [2, 3, 4], "max": [4, 5, 4]}
    assert [each["inputs"] for each in before] == [{"x": ranges | {"holds_shape": False}}]
    assert outputs(run("infer", "pairs", "--json"))["y"]["shape"] == [1, 3, 2, 2]
    assert server.http.get("/v2/models/pairs").json()["profiles"] == before


@pytest.mark.parametrize(
    ("words", "shape"),
    [
        (["lookup"], [2, 5]),
        (["lookup", "--shape", "mask=4x11"], [4, 11]),
        (["negate", "--model-version", "1"], [1, 4]),
        (["scalar"], [1]),
        (["scalar", "--shape", "any=2x3"], [2, 3]),
        (["product"], [1, 32]),
        (["product", "--shape", "b=3x5"], [1, 5]),
        (["expand"], [5]),
        (["expand", "--shape", "n=8"], [8]),
    ],
)
def test_made_up_shapes_are_ones_that_the_model_takes(run, words, shape):
    assert outputs(run("infer", *words, "--json"))["y"]["shape"] == shape


def test_every_datatype_is_made_up_and_read_back_in_both_encodings(run):
    binary, text = (run("infer", "echo", "--json", "--encoding", x) for x in ("binary", "json"))
    assert binary["outputs"] == text["outputs"]
    assert [each["datatype"] for each in binary["outputs"]] == list(DTYPES)


def test_an_optional_input_is_sent_only_if_it_is_named(run):
    assert outputs(run("infer", "default", "--json"))["y"]["data"] == [0]
    assert outputs(run("infer", "default", "--shape", "gain=1", "--json"))["y"]["data"][0] > 0


def test_a_made_up_mask_follows_the_ids_given(run):
    text = run("infer", "lookup", "--timeout", "1min", npy("type_ids", np.zeros((3, 8), np.int8)))
    assert "Made up: mask [3, 8]\n" in text
    assert "y INT64 [3, 8] 7 7 7 7 7 7 ... (24 in all)" in " ".join(text.split())
    assert "profile: long, strategy: user_managed, batch_rows: 3" in text


@pytest.mark.parametrize("command", ["infer", "bench"])
def test_a_refusal_of_made_up_inputs_says_how_to_give_others(run, command):
    with pytest.raises(TrtserveError, match=r"(?s)answers 400: .*Made up: x \[1\].*--shape"):
        run(command, "picky")


# Files


@pytest.mark.parametrize(
    ("datatype", "array", "data"),
    [
        ("INT8", np.array([1, -128]), [1, -128]),
        ("INT32", np.array([1, 2], ">f8"), [1, 2]),
        ("FP32", np.array([0.1, np.inf]), [0.1, np.inf]),
        ("BF16", np.array([1.5, 2], ml_dtypes.bfloat16), [1.5, 2]),
        ("BOOL", np.array([0, 1]), [False, True]),
        ("BYTES", np.array(["é", ""]), ["é", ""]),
        ("INT8", np.array([1, 128]), None),
        ("UINT64", np.array([1, -1]), None),
        ("INT32", np.array([1, 2.5]), None),
        ("FP32", np.array([1, 2**24 + 1]), None),
        ("FP16", np.array([1, 1e6]), None),
        ("BOOL", np.array([0, 2]), None),
        ("BYTES", np.array([1, 2]), None),
        ("FP32", np.array(["1", "2"]), None),
    ],
)
def test_a_file_is_cast_only_without_loss_or_between_floats(run, datatype, array, data):
    if data is None:
        with pytest.raises(ConfigError, match=f"of {datatype}, can't take without loss"):
            run("infer", "echo", npy(datatype, array))
    else:
        response = run("infer", "echo", npy(datatype, array), "--json")
        assert outputs(response)[f"same_{datatype}"]["data"] == data


@pytest.mark.parametrize(
    ("words", "status", "fragment"),
    [
        (["absent"], 1, "404: .*absent"),
        (["negate", "--model-version", "7"], 1, "7"),
        (["negate", "x=row.npy"], 2, "expected an input as INPUT=@FILE.npy"),
        (["negate", "x=@absent.npy"], 2, "no such file"),
        (["negate", "X=@row.npy"], 2, "Did you mean 'x'"),
        (["negate", "x=@row.npy"], 2, r"has the shape \[4\], and input 'x' takes \[-1, 4\]"),
        (["negate", "x=@text"], 2, "is not an .npy"),
        (["negate", "x=@objects.npy"], 2, "is not an .npy"),
        (["negate", "x=@row.npy", "--shape", "x=1x4"], 2, "given twice"),
        (["negate", "--shape", "x=1x5"], 2, r"takes \[-1, 4\]"),
        (["negate", "--shape", "x=99999999999x4"], 2, "too large to make up"),
        (["expand", "--shape", "n=1x2"], 2, "holds a shape of 1 values"),
        (["negate", "--samples", "text"], 2, "text:1: .*not valid JSON"),
        (["negate", "--samples", "text", "--shape", "x=1x4"], 2, "can't go with"),
        (["negate", "--url", "ftp://127.0.0.1"], 2, "--url"),
        (["negate", "--url", "127.0.0.1:port"], 2, "--url"),
    ],
)
def test_mistakes(run, tmp_path, words, status, fragment):
    np.save("row.npy", np.ones(4))
    np.save("objects.npy", np.array([{}]))
    (tmp_path / "text").write_text("not what it should be")
    with pytest.raises(TrtserveError, match=fragment) as caught:
        run("infer", *words)
    assert caught.value.exit_status == status


@pytest.mark.parametrize(
    "words",
    [
        "bench m --connections 1,0",
        "bench m --rate nan",
        "bench m --rate 5 --connections 8",
        "bench m --duration 5",
        "bench m --dur 5s",
        "infer m --shape x=1xS",
        "infer m --curl --json",
        "status extra",
    ],
)
def test_bad_usage(words):
    with pytest.raises(SystemExit) as caught:
        _parse(words.split())
    assert caught.value.code == 2


def test_help_imports_nothing_heavy():
    code = "import sys, trtserve.cli.main; assert not {'numpy', 'pydantic'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_missing_key_and_a_missing_server_are_named(run, monkeypatch):
    monkeypatch.delenv("TRTSERVE_API_KEY")
    with pytest.raises(TrtserveError, match="needs a key"):
        run("bench", "negate")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(TrtserveError, match="Is trtserve running there"):
            run("infer", "negate", url=f"127.0.0.1:{deaf.getsockname()[1]}")


# --curl


def paste(line):
    if not shutil.which("curl"):
        pytest.skip("needs the curl command")
    assert (KEY in line, line.count("\n"), len(line) < 4096) == (False, 1, True)
    return subprocess.run(["sh", "-c", line], capture_output=True, check=True).stdout


@pytest.mark.parametrize("text", ["""it's "$HOME" `id` \\n\n é!""", "\x7f"])
def test_a_curl_line_survives_quotes(run, text):
    np.save("text.npy", np.array([text]))
    line = run("infer", "it's odd", "a 'b' $c=@text.npy", "--curl")
    assert outputs(json.loads(paste(line)))["y"]["data"] == [text]


def test_a_curl_line_takes_a_large_or_binary_body_from_a_file(run):
    rows = np.arange(80_000, dtype=np.float32).reshape(-1, 4)
    answer = json.loads(paste(run("infer", "negate", npy("x", rows), "--curl")))
    assert outputs(answer)["y"]["data"] == (-rows).ravel().tolist()
    line = run("infer", "negate", npy("x", rows[:1]), "--curl", "--encoding", "binary")
    assert paste(line).endswith((-rows[:1]).tobytes())


# bench


def test_a_closed_loop_has_a_row_for_each_count(run):
    result = run("bench", "lookup", "--connections", "1,3", *BRIEF, "--json")
    assert result["encoding"] == "binary"
    assert [(x["connections"], x["failures"]) for x in result["runs"]] == [(1, {}), (3, {})]
    for each in result["runs"]:
        assert list(each["latency_ms"]) == ["p50", "p90", "p99", "max"]
        assert 0 < each["latency_ms"]["p50"] <= each["latency_ms"]["max"]
        (memory,) = each["memory"]
        assert 0 < memory["model_peak_bytes"] <= memory["device_peak_bytes"]


def test_a_fixed_rate_sends_samples_in_turn_and_counts_failures_by_status(run, tmp_path):
    def line(length):
        inputs = (
            tensor(name, "INT64", [2, length], [value] * 2 * length)
            for name, value in (("type_ids", 0), ("mask", 1))
        )
        return json.dumps({"inputs": list(inputs)})

    (tmp_path / "samples").write_text(f"{line(4)}\n{line(99)}\n")
    words = ["lookup", "--samples", "samples", "--rate", 50, "--timeout", "1min", *BRIEF]
    (figures,) = run("bench", *words, "--warm-up", "100ms", "--json")["runs"]
    assert (figures["offered_per_s"], figures["successes"]) == (50, 5)
    assert figures["failures"] == {"400": 5}
    assert figures["in_time_per_s"] == figures["requests_per_s"]
    text = run("bench", *words)
    for fragment in ("in time/s", "p99 ms", "5 failed as 400", "[2, 99]", "Peak memory on cpu"):
        assert fragment in text


def test_an_npz_is_sent_in_as_few_rows_as_the_model_takes(run):
    np.savez("samples.npz", type_ids=np.zeros((6, 4)), mask=np.ones((6, 4)))
    result = run("bench", "lookup", "--samples", "samples.npz", "--rate", 5, *BRIEF, "--json")
    assert (result["inputs"], result["runs"][0]["successes"]) == ("3 samples", 1)


def test_throughput_goes_by_when_it_ended_and_latency_by_when_it_was_due():
    tally = Tally(start_s=10, end_s=12, timeout_s=1)
    for due_s, answered_s in ((1, 9), (2, 10.5), (10, 10.5), (10, 12), (11, 15)):
        tally.add_success(due_s, answered_s)
    for due_s, message in ((9, "in the warm-up"), (10, "first"), (11, "second")):
        tally.add_failure(due_s, "503", message)
    assert tally.figures() == {
        "duration_s": 2,
        "successes": 3,
        "requests_per_s": 1.5,
        "in_time_per_s": 0.5,
        "latency_ms": {"p50": 2000, "p90": 4000, "p99": 4000, "max": 4000},
        "failures": {"503": 2},
        "first_errors": {"503": "first"},
    }


def test_https_with_a_certificate_that_is_trusted(run, folders, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    line = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out "
        "cert -days 2 -subj /CN=server -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(line.split(), check=True, capture_output=True)
    with listening(*folders, load="on-demand", tls_cert="cert", tls_key="key") as secure:
        with pytest.raises(TrtserveError, match="certificate verify failed"):
            run("bench", "negate", url=secure.url)
        monkeypatch.setenv("SSL_CERT_FILE", "cert")
        (figures,) = run("bench", "negate", "--rate", 20, *BRIEF, "--json", url=secure.url)["runs"]
    assert (figures["successes"], figures["failures"]) == (4, {})


def test_a_server_that_lists_no_inputs_is_sent_files_as_they_are(run, monkeypatch, tmp_path):
    monkeypatch.setattr(Plain, "do_GET", lambda handler: handler.answer(200, {"inputs": []}))
    inputs = [tensor("x", "INT16", [1, 2], [3, 4]), tensor("s", "BYTES", [1], ["a"])]
    (samples := tmp_path / "bodies.jsonl").write_text(json.dumps({"inputs": inputs}))
    files = npy("x", np.int16([[3, 4]])), npy("s", np.array(["a"]))
    with plain() as other:
        for words in (files, ("--samples", samples)):
            line = run("infer", "m", *words, "--curl", url=other.url)
            assert json.loads(shlex.split(line)[-1])["inputs"] == inputs
        with pytest.raises(ConfigError, match="doesn't list this model's inputs"):
            run("infer", "m", url=other.url)
        with pytest.raises(ConfigError, match="complex64, for which the protocol has no datatype"):
            run("infer", "m", npy("x", np.complex64([1])), url=other.url)


def test_a_server_with_no_extensions(run):
    with plain(lambda handler, _: handler.answer(200, None, "Connection: close")) as other:
        response = run("infer", "m", npy("a", np.ones((2, 5))), "--json", url=other.url)
        assert outputs(response)["y"]["data"] == [3, 4]
        assert [each["shape"] for each in other.requests[0]["inputs"]] == [[2, 5]] * 2
        words = ["--rate", 20, "--timeout", "500ms", *BRIEF, "--json"]
        (figures,) = run("bench", "m", *words, url=other.url)["runs"]
    assert other.requests[-1]["parameters"] == {"timeout": 500_000}
    assert (figures["successes"], figures["failures"]) == (4, {})
    assert not {"memory", "mean_batch_rows"} & figures.keys()


@pytest.mark.parametrize("reply", [b"", b"not HTTP"])
def test_it_fails_if_no_request_succeeds(run, capsys, reply):
    def hang_up(handler, number):
        if number == 1:
            return handler.answer()
        handler.close_connection = True
        return handler.wfile.write(reply)

    with plain(hang_up) as other, pytest.raises(TrtserveError, match="no request succeeded"):
        run("bench", "m", "--rate", 20, *BRIEF, "--json", url=other.url)
    (figures,) = json.loads(capsys.readouterr().out)["runs"]
    assert (figures["failures"], figures["latency_ms"]["p50"]) == ({"connection": 4}, None)


def test_it_says_when_it_could_not_keep_the_rate(run, capsys, monkeypatch):
    monkeypatch.setattr(bench, "_DRAIN_S", 0)
    words = ["--rate", 50, "--max-connections", 2, *BRIEF]
    with (
        plain(lambda handler, number: number > 1 or handler.answer()) as silent,
        pytest.raises(TrtserveError, match="no request succeeded"),
    ):
        run("bench", "m", *words, url=silent.url)
    text = capsys.readouterr().out
    for fragment in ("2 failed as unanswered", "8 failed as unsent", "raise --max-connections"):
        assert fragment in text


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals and a pseudo-terminal")
def test_ctrl_c_prints_what_was_measured():
    import termios

    is_under_way = threading.Event()

    def answer(handler, number):
        if number == 4:
            is_under_way.set()
        handler.answer()

    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    words = ["bench", "m", "--connections", "1,2", "--duration", "1min", "--warm-up", "0", "--json"]
    with (
        plain(answer) as other,
        subprocess.Popen(
            [*TRTSERVE, *words, "--url", other.url], stdout=subprocess.PIPE, stderr=terminal
        ) as process,
    ):
        os.close(terminal)
        assert is_under_way.wait(60)
        process.send_signal(signal.SIGINT)
        result = json.load(process.stdout)
    with os.fdopen(screen, "rb", buffering=0) as shown:
        assert b"1 connection:   0%" in shown.read(4096)
    assert (process.returncode, result["interrupted"], len(result["runs"])) == (130, True, 1)
    assert result["runs"][0]["successes"] >= 2
