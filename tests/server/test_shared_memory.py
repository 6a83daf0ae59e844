"""Tensors in system shared memory, over HTTP and gRPC."""

import json
import os
import queue
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from PIL import Image
from tritonclient.utils import InferenceServerException

from tests.support.harness import TRITON, serving, tensor, write_model
from tests.support.pictures import RED, echo, encoded
from tests.support.python_models import (
    COUNT,
    DOUBLE,
    each_request,
    eventually,
    write_chain,
    write_python,
    y_in,
)
from tests.support.shared_memory import SYSTEM, place, shared_input, shared_object, shared_output

X = np.arange(1, 5, dtype=np.float32)
MAX_REQUEST_BYTES = 16 << 20
TEXT = {"datatype": "BYTES", "dims": [-1]}
# It says that it has begun, and answers once it is let go.
HELD = each_request("""
    folder = json.loads(request.parameters())["folder"]
    open(folder + "/begun", "w").close()
    while not os.path.exists(folder + "/go"):
        time.sleep(0.01)
    return answer(2 * x)
""")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder, "negate", "g (float[n] x) => (float[n] y) { y = Neg(x) }")
    write_model(folder, "not", "g (bool[n] x) => (bool[n] y) { y = Not(x) }")
    pair = "g (float[n] x, float[n] w) => (float[n] y, float[n] z) { y = Add(x, w) z = Sub(x, w) }"
    write_model(folder, "pair", pair)
    write_model(folder, "picture", echo(), {"images": {"x": {}}})
    write_python(folder, "double", DOUBLE)
    write_python(folder, "held", HELD)
    write_python(folder, "count", COUNT, decoupled=True)
    same = each_request("return pb_utils.InferenceResponse([pb_utils.Tensor('y', x)])")
    write_python(folder, "strings", same, inputs={"x": TEXT}, outputs={"y": TEXT})
    write_chain(folder, "chain", "double", "negate")
    return folder


@pytest.fixture(scope="module")
def server(repository):
    flags = "--grpc-port", 0, "--allow-client-shm", "--max-request-size", MAX_REQUEST_BYTES
    with serving(repository, "--load", "on-demand", *flags) as server:
        yield server


@pytest.fixture
def share(server):
    """Makes an object, and registers all of it. No region may outlast the test's requests."""
    with ExitStack() as objects:

        def share(name, content):
            path = objects.enter_context(shared_object(bytes(content)))
            register(server, name, path.name, path.stat().st_size).raise_for_status()
            return path

        yield share
        server.http.post(f"{SYSTEM}/unregister").raise_for_status()
        eventually(lambda: not names(server))


@pytest.fixture(params=[triton_http, triton_grpc], ids=["http", "grpc"])
def module(request):
    return request.param


@pytest.fixture
def client(server, module):
    with server.client() if module is triton_http else server.grpc_client() as client:
        yield client


def register(server, name, key, size_bytes, offset=0, **options):
    body = {"key": key, "byte_size": size_bytes, "offset": offset}
    return server.http.post(f"{SYSTEM}/region/{name}/register", json=body, **options)


def names(server):
    return [each["name"] for each in server.http.get(f"{SYSTEM}/status").json()]


def refused(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]


def tensors(module, count=4, datatype="FP32", size_bytes=16, spare_bytes=0):
    """`x` at the start of the region `r`, and `y` behind it."""
    x, y = module.InferInput("x", [count], datatype), module.InferRequestedOutput("y")
    x.set_shared_memory("r", size_bytes)
    y.set_shared_memory("r", size_bytes + spare_bytes, size_bytes)
    return {"inputs": [x], "outputs": [y]}


@contextmanager
def held_request(server, folder):
    """Yields the future of a request whose input has been read, and lets it go on leaving."""
    fields = {"outputs": [shared_output("r", 16, 16)], "parameters": {"folder": str(folder)}}
    with ThreadPoolExecutor(1) as thread:
        try:
            future = thread.submit(server.post, "held", shared_input("r", 4), **fields)
            eventually((folder / "begun").exists)
            yield future
        finally:
            (folder / "go").touch()


def test_regions_are_registered_listed_and_unregistered(server, client, module, share):
    def status(name=""):
        if module is triton_http:
            return {x["name"]: x for x in client.get_system_shared_memory_status(name)}
        return client.get_system_shared_memory_status(name, as_json=True).get("regions", {})

    path = share("a", 64)
    client.register_system_shared_memory("b", f"/{path.name}", 8, offset=3)
    (found,) = status("b").values()
    assert [str(found[x]) for x in ("key", "offset", "byte_size")] == [f"/{path.name}", "3", "8"]
    with pytest.raises(InferenceServerException, match="region 'b' already in manager"):
        client.register_system_shared_memory("b", path.name, 8)
    client.unregister_system_shared_memory("unknown")
    client.unregister_cuda_shared_memory()
    assert set(status()) == {"a", "b"}
    client.unregister_system_shared_memory("a")
    assert set(status()) == {"b"}
    with pytest.raises(InferenceServerException, match="Unable to find system shared memory"):
        status("a")
    client.unregister_system_shared_memory()
    assert not status()
    eventually(
        lambda: not any(path.name in x.path for p in server.processes for x in p.open_files())
    )
    assert "system_shared_memory" in server.http.get("/v2").json()["extensions"]


def test_cuda_shared_memory_is_refused(client):
    with pytest.raises(InferenceServerException, match="CUDA shared memory isn't supported"):
        client.register_cuda_shared_memory("r", b"AAAA", 0, 16)


@pytest.mark.parametrize(("model", "factor"), [("negate", -1), ("double", 2), ("chain", -2)])
@pytest.mark.parametrize("count", [4, 2_500_001])
def test_each_kind_of_model_reads_and_writes_a_region(client, module, share, model, factor, count):
    x = np.arange(count, dtype=np.float32)
    path = share("r", x.tobytes() + b"?" * (x.nbytes + 9))
    result = client.infer(model, **tensors(module, count, size_bytes=x.nbytes, spare_bytes=4))
    assert path.read_bytes() == x.tobytes() + (factor * x).tobytes() + b"?" * 9
    if module is triton_http:
        assert result.get_output("y") == {"name": "y", "datatype": "FP32", "shape": [count]}
    else:
        assert list(result.get_response().raw_output_contents) == [b""]


@pytest.mark.parametrize("count", [4, 50_000])
def test_shared_and_sent_tensors_mix_and_each_request_reads_anew(client, module, share, count):
    path, w = share("r", 8 * count), np.ones(count, np.float32)
    request = tensors(module, count, size_bytes=4 * count)
    request["inputs"].append(module.InferInput("w", [count], "FP32").set_data_from_numpy(w))
    request["outputs"].append(module.InferRequestedOutput("z"))
    for value in (3, 5):
        with path.open("r+b") as file:
            file.write((value * w).tobytes())
        assert (client.infer("pair", **request).as_numpy("z") == value - 1).all()
        assert (np.fromfile(path, np.float32)[count:] == value + 1).all()


def test_strings_pass_through_a_region(client, module, share):
    strings = [b"", b"a", os.urandom(100_000), *[b"many"] * 5000]
    content = b"".join(struct.pack("<I", len(each)) + each for each in strings)
    path = share("r", content + bytes(len(content)))
    client.infer("strings", **tensors(module, len(strings), "BYTES", len(content)))
    assert path.read_bytes() == 2 * content
    with pytest.raises(InferenceServerException, match="input byte size mismatch"):
        client.infer("strings", **tensors(module, len(strings), "BYTES", len(content) - 1))


def test_a_picture_is_decoded_from_a_region(server, share):
    file = encoded(Image.new("RGB", (8, 8), RED))
    share("r", struct.pack("<I", len(file)) + file)
    x = {"name": "x", "datatype": "BYTES", "shape": [1], "parameters": place("r", 4 + len(file))}
    expected, _ = server.infer("picture", {"x": np.array([file], object)})
    assert np.array_equal(np.float32(y_in(server.post("picture", x))), expected["y"].ravel())


def test_values_in_a_region_are_checked(server, share):
    share("r", b"\1\2")
    x = {"name": "x", "datatype": "BOOL", "shape": [2], "parameters": place("r", 2)}
    assert "expected only 0 and 1" in refused(server.post("not", x))


@pytest.mark.parametrize("response_count", [1, 2])
def test_a_streams_second_response_may_not_overwrite_its_first(server, share, response_count):
    x = np.float32([response_count, 4, 0, 0])
    path, results = share("r", x.tobytes() + b"?" * 16), queue.Queue()
    with server.grpc_client() as client:
        client.start_stream(lambda result, error: results.put(error))
        client.async_stream_infer("count", **tensors(triton_grpc))
        client.stop_stream()
    first, *rest = results.queue
    assert (first, path.read_bytes()[16:]) == (None, bytes(16))
    assert ["would overwrite" in str(each) for each in rest] == [True] * (response_count - 1)


@pytest.mark.parametrize(
    ("parameters", "status", "words"),
    [
        (place("other", 16), 404, "Unable to find shared memory region: 'other'"),
        (place("r", 16, 32), 400, "Invalid offset for"),
        (place("r", 16, 2**64 - 8), 400, "Invalid offset for"),
        (place("r", 16, 17), 400, "Invalid offset + byte size"),
        (place("r", 2**64 - 8, 16), 400, "Integer overflow detected"),
        (place("r", 16, -1), 400, "'shared_memory_offset' is -1"),
        (place(7, 16), 400, "'shared_memory_region' is 7"),
        ({"shared_memory_region": "r"}, 400, "'shared_memory_byte_size' is missing"),
        (place("r", 15), 400, "16"),
        (place("r", 16) | {"classification": 1, "binary_data_size": 0}, 400, "both"),
    ],
)
def test_a_bad_place_is_refused_and_nothing_is_written(server, share, parameters, status, words):
    path = share("r", b"?" * 32)
    as_input = server.post("negate", shared_input("r", 4) | {"parameters": parameters})
    assert words in refused(as_input, status)
    sent = [tensor(name, "FP32", [4], X.tolist()) for name in "xw"]
    outputs = [shared_output("r", 16), {"name": "z", "parameters": parameters}]
    assert words in refused(server.post("pair", *sent, outputs=outputs), status)
    assert path.read_bytes() == b"?" * 32


def test_inputs_count_against_the_size_of_a_request(server, share):
    share("r", MAX_REQUEST_BYTES + 4)
    x = shared_input("r", MAX_REQUEST_BYTES // 4 + 1)
    assert "--max-request-size" in refused(server.post("negate", x), 413)


def test_inputs_count_against_the_unanswered_requests(repository, tmp_path):
    (config := tmp_path / "server.yaml").write_text("max_pending_size: 1MiB")
    flags = "--allow-client-shm", "--load", "on-demand", "--config", config
    with serving(repository, *flags) as server, shared_object(bytes(1 << 20)) as path:
        register(server, "r", path.name, 1 << 20).raise_for_status()
        with held_request(server, tmp_path):
            assert "is full" in refused(server.post("negate", shared_input("r", 1 << 18)), 503)
        assert len(y_in(server.post("negate", shared_input("r", 1 << 18)))) == 1 << 18


@pytest.mark.parametrize(("offset", "size_bytes"), [(0, 65), (1, 64), (0, 0), (2**64 - 1, 2)])
def test_a_region_must_lie_within_its_object(server, offset, size_bytes):
    with shared_object(bytes(64)) as path:
        assert "invalid args" in refused(register(server, "r", path.name, size_bytes, offset))


def test_a_key_must_name_a_plain_object(server, tmp_path):
    (file := tmp_path / "file").write_bytes(bytes(8))
    for key in ("", "/", "..", str(file), f"../..{file}", "a\0b", "a" * 300):
        assert "invalid shm key" in refused(register(server, "r", key, 8))
    key = "/triton_python_backend_shm_region_1"
    assert "reserved prefix" in refused(register(server, "r", key, 8))
    with shared_object(bytes(8)) as other, shared_object() as path:
        for make, words in [
            (lambda: None, "No such file"),
            (lambda: path.symlink_to(file), "symbolic links"),
            (lambda: path.hardlink_to(other), "no plain shared-memory object"),
            (lambda: os.mkfifo(path), "no plain shared-memory object"),
        ]:
            path.unlink(missing_ok=True)
            make()
            assert words in refused(register(server, "r", path.name, 8))
    assert not names(server)


def test_a_region_in_use_outlasts_its_unregistering_and_its_name(server, share, tmp_path):
    path = share("r", X.tobytes() + bytes(16))
    with path.open("r+b", 0) as file:
        with held_request(server, tmp_path) as response:
            server.http.post(f"{SYSTEM}/region/r/unregister").raise_for_status()
            path.unlink()
            file.write(bytes(16))  # too late to change the answer
            assert names(server) == ["r"]
        assert response.result().status_code == 200
        assert file.read() == (2 * X).tobytes()
    assert not names(server)


def test_a_region_that_is_shrunk_during_a_run_fails_only_that_request(server, share, tmp_path):
    path = share("r", 32)
    with held_request(server, tmp_path) as response:
        os.truncate(path, 0)
    assert "has been shrunk" in refused(response.result())
    assert path.stat().st_size == 0
    assert "has been shrunk" in refused(server.post("negate", shared_input("r", 4)))
    path.write_bytes(X.tobytes())
    assert y_in(server.post("negate", shared_input("r", 4))) == (-X).tolist()


def test_the_server_outlives_an_object_that_shrinks_and_grows_all_the_time(server, share):
    size_bytes, is_over = 1 << 20, threading.Event()
    path = share("r", size_bytes)

    def resize():
        while not is_over.wait(0.0005):
            os.truncate(path, 0 if path.stat().st_size else size_bytes)

    x, y = shared_input("r", size_bytes // 4), shared_output("r", size_bytes)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(resize)
        try:
            answers = [server.post("negate", x, outputs=[y]) for _ in range(200)]
        finally:
            is_over.set()
    assert {"shrunk" in each.text for each in answers if each.status_code != 200} == {True}


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_a_request_whose_caller_has_left_writes_nothing(server, share, tmp_path, transport):
    def cancelled_count():
        wanted = {"model": "held", "outcome": "cancelled"}.items()
        return sum(x.value for x in server.samples() if wanted <= x.labels.items())

    path, parameters = share("r", X.tobytes() + b"?" * 16), {"folder": str(tmp_path)}
    before = cancelled_count()
    with ExitStack() as caller:
        if transport == "grpc":
            client = caller.enter_context(server.grpc_client())
            request = tensors(triton_grpc) | {"parameters": parameters}
            caller.callback(client.async_infer("held", callback=lambda **_: None, **request).cancel)
        else:
            inputs, outputs = [shared_input("r", 4)], [shared_output("r", 16, 16)]
            body = json.dumps({"inputs": inputs, "outputs": outputs, "parameters": parameters})
            address = "127.0.0.1", server.http.base_url.port
            head = f"POST /v2/models/held/infer HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n"
            caller.enter_context(socket.create_connection(address)).sendall((head + body).encode())
        eventually((tmp_path / "begun").exists)
    eventually(lambda: cancelled_count() > before)
    (tmp_path / "go").touch()
    # The model has one process, so this comes after the abandoned run.
    assert y_in(server.post("held", shared_input("r", 4), parameters=parameters))
    assert path.read_bytes()[16:] == b"?" * 16


def test_another_sites_page_may_not_use_it(repository):
    flags = "--allow-client-shm", "--load", "on-demand", "--allowed-hosts", "app.example"
    page = {"origin": "http://app.example"}
    with serving(repository, *flags) as server, shared_object(bytes(16)) as path:
        assert "web page" in refused(register(server, "r", path.name, 16, headers=page), 403)
        register(server, "r", path.name, 16).raise_for_status()
        for x, status in ((tensor("x", "FP32", [1], [1]), 200), (shared_input("r", 4), 403)):
            answer = server.http.post("/v2/models/negate/infer", json={"inputs": [x]}, headers=page)
            assert answer.status_code == status


def test_with_keys_every_use_needs_an_admins(tmp_path, module):
    """Under `trtserve triton`, which has load calls off."""
    (keys := tmp_path / "keys").write_text("infer some\nadmin all")
    write_model(tmp_path / "models", "negate", "g (float[4] x) => (float[4] y) { y = Neg(x) }")
    flags = f"--model-repository={tmp_path / 'models'}", "--allow-client-shm=true"
    with (
        serving(*flags, "--api-keys", keys, command=TRITON) as server,
        shared_object(X.tobytes() + bytes(16)) as path,
        server.client() if module is triton_http else server.grpc_client() as client,
    ):
        sent = [module.InferInput("x", [4], "FP32").set_data_from_numpy(X)]
        for call, arguments in [
            (
                client.register_system_shared_memory,
                {"name": "r", "key": path.name, "byte_size": 32},
            ),
            (client.get_system_shared_memory_status, {}),
            (client.infer, {"model_name": "negate"} | tensors(module) | {"outputs": None}),
            (client.infer, {"model_name": "negate"} | tensors(module) | {"inputs": sent}),
            (client.unregister_system_shared_memory, {}),
        ]:
            with pytest.raises(InferenceServerException, match="needs an admin key"):
                call(**arguments, headers={"authorization": "Bearer some"})
            call(**arguments, headers={"authorization": "Bearer all"})
        assert path.read_bytes()[16:] == (-X).tobytes()
