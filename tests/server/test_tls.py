"""TLS for HTTP and gRPC, with certificates that are made for the run."""

import shutil
import socket
import ssl
import subprocess
from contextlib import ExitStack

import grpc
import httpx
import pytest
from tritonclient.grpc import service_pb2_grpc

from tests.support.harness import TRITON, serving, write_model
from tests.support.listening import (
    EXPAND,
    NO_PROXY,
    ROW,
    Wire,
    expanding,
    grpc_request,
    listening,
    outcome,
    post,
)
from tests.support.triton_tools import NEGATE, until
from trtserve.api.auth.tls import read_tls
from trtserve.cli.status import status
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, TrtserveError

REQUEST = grpc_request("negate", ("x", "FP32", [1, 4], bytes(16)))
FLOOD = 24 << 20  # more than the sockets' buffers hold


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """NAME.crt and NAME.key. Each signs itself."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    folder = tmp_path_factory.mktemp("certificates")
    curve = "ec -pkeyopt ec_paramgen_curve:P-256"
    kinds = {"server": curve, "client": curve, "stranger": curve, "short": "rsa:1024"}
    lines = [
        f"req -x509 -newkey {kind} -nodes -keyout {name}.key -out {name}.crt -days 2 "
        f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        for name, kind in kinds.items()
    ]
    for line in (*lines, "pkey -in server.key -aes128 -passout pass:word -out locked.key"):
        subprocess.run(["openssl", *line.split()], cwd=folder, check=True, capture_output=True)
    parts = [(folder / f"server.{each}").read_text() for each in ("crt", "key")]
    (folder / "both.pem").write_text("".join(parts))
    (folder / "empty").touch()
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder, "negate", NEGATE)
    write_model(folder, "expand", EXPAND)
    return folder, tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def server(folders, files):
    settings = {"tls_cert": files / "both.pem", "max_request_size": "1MiB"}
    with listening(*folders, grpc_port=0, **settings) as server:
        yield server


def context(files, name=None):
    found = ssl.create_default_context(cafile=files / "server.crt")
    if name:
        found.load_cert_chain(files / f"{name}.crt", files / f"{name}.key")
    return found


def serves_http(url, verify=False):
    try:
        options = {"content": ROW, "verify": verify, "trust_env": False}
        return httpx.post(f"{url}/v2/models/negate/infer", **options).is_success
    except httpx.TransportError:
        return False


def grpc_status(server, files, name=None, **options):
    names = ["server.crt", *([f"{name}.key", f"{name}.crt"] if name else [])]
    credentials = grpc.ssl_channel_credentials(*((files / each).read_bytes() for each in names))
    with grpc.secure_channel(server.addresses["grpc"], credentials, NO_PROXY) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        return outcome(stub.ModelInfer, REQUEST, **options)[0]


def test_both_ports_speak_tls_and_nothing_else(server, files):
    assert serves_http(server.url, context(files))
    assert not serves_http(server.url.replace("https:", "http:"))
    assert grpc_status(server, files) == "OK"
    assert outcome(server.stub.ModelInfer, REQUEST)[0] == "UNAVAILABLE"


def test_with_a_client_ca_only_its_callers_get_in(folders, files):
    names = {"tls_cert": "server.crt", "tls_key": "server.key", "tls_client_ca": "client.crt"}
    with listening(*folders, grpc_port=0, **{x: files / y for x, y in names.items()}) as server:
        for name, gets_in in {"client": True, "stranger": False, None: False}.items():
            assert serves_http(server.url, context(files, name)) == gets_in
            assert grpc_status(server, files, name) == ("OK" if gets_in else "UNAVAILABLE")


def test_tritons_flags_leave_http_plain_and_keys_stay_out_of_the_log(folders, files, tmp_path):
    (tmp_path / "keys").write_text("infer s3cret")
    flags = [f"--model-repository={folders[0]}", "--grpc-use-ssl-mutual=1", "--log-verbose=1"]
    names = {"server-cert": "server.crt", "server-key": "server.key", "root-cert": "client.crt"}
    flags += [f"--grpc-{flag}={files / name}" for flag, name in names.items()]
    with serving(*flags, "--api-keys", tmp_path / "keys", command=TRITON) as server:
        assert server.url.startswith("http://")
        for key, statuses in {"s3cret": (200, "OK"), "s3cret2": (401, "UNAUTHENTICATED")}.items():
            headers = {"authorization": f"Bearer {key}"}
            assert statuses == (
                server.http.get("/v2", headers=headers).status_code,
                grpc_status(server, files, "client", metadata=[*headers.items()]),
            )
        assert grpc_status(server, files) == "UNAVAILABLE"
    assert "s3cret" not in "".join(server.log)


def test_status_checks_the_certificate(server, files, monkeypatch, capsys):
    with pytest.raises(TrtserveError, match="certificate verify failed"):
        status(server.url, None)
    monkeypatch.setenv("SSL_CERT_FILE", str(files / "server.crt"))
    status(server.url, None)
    assert "negate v1" in capsys.readouterr().out


def test_a_refusal_reaches_a_caller_that_is_still_sending(server, files):
    with Wire(server, context(files)) as wire:
        wire.send(post(bytes(FLOOD), b"connection: close"))
        assert wire.status() == 413


def test_a_large_last_response_arrives_whole(server, files):
    with Wire(server, context(files)) as wire:
        wire.send(post(expanding(FLOOD // 4), b"connection: close", model=b"expand"))
        left_bytes = int(wire.head()[1]["content-length"])
        while left_bytes:
            server.call(server.listeners.sweep)
            piece = wire.file.read(min(left_bytes, 1 << 18))
            assert piece
            left_bytes -= len(piece)


def test_a_silent_caller_is_let_go_without_waiting_for_its_farewell(server, files):
    with Wire(server, context(files)) as wire:
        until(lambda: server.connection_of(wire))
        for _ in range(2):
            server.sweep(wire, 21)
        with socket.fromfd(wire.socket.fileno(), socket.AF_INET, socket.SOCK_STREAM) as plain:
            plain.settimeout(20)  # TLS itself would wait 30 s
            while plain.recv(1 << 16):
                pass
        until(lambda: not server.connection_of(wire))


def test_an_idle_connection_does_not_hold_up_the_stop(folders, files):
    with ExitStack() as outer, listening(*folders, tls_cert=files / "both.pem") as server:
        wire = outer.enter_context(Wire(server, context(files)))
        wire.send(post())
        assert wire.status() == 200
        server.run(server.listeners.close(3600), timeout_s=20)  # TLS itself would wait 30 s
        assert wire.has_ended()


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["absent"], "absent: can't be read: No such file"),
        (["server.crt", "."], "can't be read: Is a directory"),
        (["server.crt"], "aren't a certificate and its key: expected PEM"),
        (["empty", "server.key"], "expected PEM"),
        (["server.key", "server.crt"], "expected PEM"),
        (["server.crt", "client.key"], "they don't match"),
        (["server.crt", "short.key"], "they don't match"),
        (["short.crt", "short.key"], "too short"),
        (["server.crt", "locked.key"], "locked.key: is encrypted"),
        (["server.crt", "server.key", "empty"], "empty: holds no certificate"),
        (["server.crt", "server.key", "client.key"], "client.key: holds no certificate"),
    ],
)
def test_a_bad_file_is_named(files, names, words):
    keys = "tls_cert", "tls_key", "tls_client_ca"
    with pytest.raises(ConfigError, match=words):
        read_tls(ServerConfig(**{key: files / x for key, x in zip(keys, names, strict=False)}))


@pytest.mark.parametrize("key", ["tls_key", "tls_client_ca"])
def test_half_a_setting_does_not_leave_the_server_plain(key):
    with pytest.raises(ValueError, match="needs --tls-cert"):
        ServerConfig(**{key: "file"})
