"""Who may call what: keys, addresses and web pages. Nothing here listens beyond loopback."""

import logging
import os
from types import SimpleNamespace

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2

from tests.support.harness import write_model
from tests.support.listening import ROW, Wire, grpc_request, head, listening, outcome, routes
from tests.support.triton_flags import settings as triton_settings
from tests.support.triton_tools import NEGATE, until
from trtserve.api.auth.hosts import HostCheck
from trtserve.api.auth.keys import KeyFile, Role
from trtserve.api.http.docs_page import DOCS_FILES
from trtserve.api.http.status_page import PAGE_FILES
from trtserve.api.listeners import Listeners
from trtserve.api.sockets import _warn_if_open
from trtserve.cli.check import check
from trtserve.cli.main import _parser
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, ForbiddenError, TrtserveError

INFER, ADMIN = "s3cret-infer", "s3cret-admin"
KEYS = f"infer {INFER}\nadmin {ADMIN}\n"
OPEN_PATHS = {"/v2/health/live", "/v2/health/ready", "/openapi.json", *DOCS_FILES, *PAGE_FILES}
ADMIN_PATHS = {"/v2/memory/trim", *(f"/v2/repository/models/m/{x}" for x in ("load", "unload"))}
ADMIN_CALLS = {"RepositoryModelLoad", "RepositoryModelUnload"}
CALLS = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name
REQUEST = grpc_request("negate", ("x", "FP32", [1, 4], bytes(16)))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("negate", "m"):
        write_model(folder, name, NEGATE)
    return folder, tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def server(folders, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text(KEYS)
    with listening(*folders, grpc_port=0, metrics_port=0, api_keys=keys) as server:
        yield server


@pytest.fixture(scope="module")
def keyless(folders):
    with listening(*folders, grpc_port=0) as server:
        yield server


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


def refusals(server, key):
    statuses = {
        (method, path): server.http.request(method, path, headers=bearer(key)).status_code
        for method, path in routes(server)
    }
    return {path: status for (_, path), status in statuses.items() if status in (401, 403)}


def grpc_refusals(server, key):
    def status(name, method):
        request = getattr(service_pb2, method.input_type.name)()
        argument = iter([request]) if method.client_streaming else request
        return outcome(getattr(server.stub, name), argument, metadata=[*bearer(key).items()])[0]

    statuses = {name: status(name, method) for name, method in CALLS.items()}
    return {x: y for x, y in statuses.items() if y in ("UNAUTHENTICATED", "PERMISSION_DENIED")}


# Keys


@pytest.mark.parametrize("key", [None, "wrong", INFER[:-1], INFER + "x", INFER.upper()])
def test_without_a_right_key_only_health_and_the_pages_answer(server, key):
    closed = {path for _, path in routes(server)} - OPEN_PATHS
    assert {"/metrics", "/v2/memory", "/v2/status", *ADMIN_PATHS} < closed
    assert refusals(server, key) == dict.fromkeys(closed, 401)
    closed = set(CALLS) - {"ServerLive", "ServerReady"}
    assert grpc_refusals(server, key) == dict.fromkeys(closed, "UNAUTHENTICATED")


def test_an_inference_key_opens_all_but_load_unload_and_trim(server):
    assert refusals(server, INFER) == dict.fromkeys(ADMIN_PATHS, 403)
    assert grpc_refusals(server, INFER) == dict.fromkeys(ADMIN_CALLS, "PERMISSION_DENIED")


def test_an_admin_key_opens_everything_and_so_does_loopback_without_keys(server, keyless):
    for each, key in ((server, ADMIN), (keyless, None)):
        assert refusals(each, key) == grpc_refusals(each, key) == {}


def test_what_is_open_works_and_names_no_model(server):
    for path in OPEN_PATHS:
        text = server.http.get(path).raise_for_status().text
        assert "negate" not in text or path.endswith("bundle.js")  # it has the word by chance
    health = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING
    assert server.http.get(f"{server.addresses['metrics_url']}/metrics").status_code == 200


@pytest.mark.parametrize(
    ("header", "status"),
    [
        (f"bearer   {INFER}", 200),
        (f"Bearer {ADMIN}", 200),
        (INFER, 401),
        (f"Basic {INFER}", 401),
        ("Bearer", 401),
        (f"Bearer {INFER} {ADMIN}", 401),
        (f"Bearer {INFER}\xff", 401),
    ],
)
def test_the_forms_of_the_header(server, header, status):
    headers = {b"authorization": header.encode("latin-1")}
    response = server.http.post("/v2/models/negate/infer", content=ROW, headers=headers)
    assert response.status_code == status
    assert response.headers.get("www-authenticate") == ("Bearer" if status == 401 else None)
    assert "s3cret" not in response.text


@pytest.mark.parametrize(
    ("target", "status"),
    [
        (b"/v2/%72epository/models/m/unload", 403),
        (b"/v2/repository%2Fmodels/m/unload", 403),
        (b"/v2/memory/trim%0A", 403),
        (b"/v2/memory/trim?/v2/health/live", 403),
        (b"http://test/v2/memory/trim", 403),
        (b"//v2/memory/trim", 404),
        (b"/v2/health/live/../../memory/trim", 404),
    ],
)
def test_no_other_spelling_of_a_path_gets_past(server, target, status):
    with Wire(server) as wire:
        key = b"authorization: Bearer " + INFER.encode()
        wire.send(head(key, line=b"POST %s HTTP/1.1" % target))
        assert wire.status() == status


def test_a_stranger_is_refused_before_its_body_is_read(server):
    with Wire(server) as wire:
        wire.send(head(b"content-length: 1000000", b"expect: 100-continue"))
        assert wire.status() == 401


def test_a_removed_key_ends_over_http_and_in_an_open_stream(server):
    def status():
        return server.http.get("/v2", headers=bearer("brief")).status_code

    def requests():
        yield REQUEST
        until(lambda: status() == 401)
        yield REQUEST

    path = server.repository.config.api_keys
    path.write_text(KEYS + "infer brief")
    assert status() == 200
    stream = server.stub.ModelStreamInfer(requests(), metadata=[*bearer("brief").items()])
    assert next(stream).infer_response.model_name == "negate"
    path.write_text(KEYS)
    assert outcome(lambda timeout: stream) == ("UNAUTHENTICATED", "the key is wrong")


@pytest.mark.parametrize("key", [INFER, f" {ADMIN}\n", "", "s3cret-wrong", "s3cret\nx", "s3creté"])
def test_status_takes_its_key_from_the_environment(server, key, monkeypatch, capsys):
    monkeypatch.setenv("TRTSERVE_API_KEY", key)
    arguments = _parser().parse_args(["status", "--url", server.url])
    if key.strip() in (INFER, ADMIN):
        assert arguments.run(arguments, {}) == 0
        assert "negate v1" in capsys.readouterr().out
    else:
        with pytest.raises(TrtserveError, match="TRTSERVE_API_KEY") as caught:
            arguments.run(arguments, {})
        assert "s3cret" not in str(caught.value)


# The file


@pytest.mark.parametrize(
    "content",
    [
        b"infer a\nadmin b",
        b"\xef\xbb\xbfinfer a\r\nadmin b\r\n",
        "infer a\r\nadmin b\r\n".encode("utf-16"),
        b"# who has which\n\n  INFER\ta  # the shop\nAdmin b #me\n\n",
        "infer\N{NO-BREAK SPACE}a\nadmin b".encode(),
        "infer a # José\nadmin b".encode("latin-1"),
        b"admin b\ninfer b\ninfer a\ninfer a",
    ],
)
def test_the_file_as_people_save_it(tmp_path, content):
    (tmp_path / "keys").write_bytes(content)
    keys = KeyFile(tmp_path / "keys")
    found = [keys.role_of(each) for each in (b"a", b"b", b"", b"#")]
    assert found == [Role.INFER, Role.ADMIN, Role.NONE, Role.NONE]


@pytest.mark.parametrize("key", ["#1", "a#b", "YWJj+/==", "x" * 4000])
def test_a_key_is_any_word(tmp_path, key):
    (tmp_path / "keys").write_text(f"infer {key}")
    assert KeyFile(tmp_path / "keys").role_of(key.encode()) is Role.INFER


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "keys: can't be read"),
        ("# none yet\n", "keys: holds no key"),
        ("infer a\ns3cret", "keys:2: expected `infer KEY` or `admin KEY`"),
        ("s3cret admin", "keys:1: expected"),
        ("admin s3cret s3cret", "keys:1: expected"),
        ("admin s3creté", "keys:1: expected"),
        ("admin # s3cret", "keys:1: expected"),
    ],
)
def test_a_bad_file_stops_the_start_and_is_not_quoted(tmp_path, text, words):
    if text:
        (tmp_path / "keys").write_text(text)
    with pytest.raises(ConfigError, match=words) as caught:
        KeyFile(tmp_path / "keys")
    assert "s3cret" not in str(caught.value)


@pytest.fixture
def path(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "trtserve")
    (tmp_path / "keys").write_text(KEYS)
    yield tmp_path / "keys"
    assert not any("s3cret" in each.getMessage() for each in caplog.get_records("call"))


def roles(keys):
    """The unknown key comes first, since that makes it look at the file at once."""
    return [keys.role_of(each.encode()).name for each in ("s3cret-new", INFER, ADMIN)]


@pytest.mark.parametrize("way", ["edit", "rename", "link"])
@pytest.mark.parametrize("rest", [b"", b"s3cret-alone\n", "# José\n".encode("latin-1")])
def test_a_changed_file_counts_even_with_a_bad_line(path, way, rest, caplog):
    keys, content = KeyFile(path), b"admin s3cret-new\ninfer s3cret-admin\n" + rest
    other = path.with_name("other")
    (path if way == "edit" else other).write_bytes(content)
    if way == "link":  # as Kubernetes does
        (other := path.with_name("link")).symlink_to("other")
    if way != "edit":
        other.replace(path)
    assert roles(keys) == ["ADMIN", "NONE", "INFER"]
    assert ("keys:3: expected" in caplog.text) == rest.startswith(b"s3cret")


def test_an_emptied_file_lets_no_one_in(path):
    keys = KeyFile(path)
    os.truncate(path, 0)
    assert roles(keys) == ["NONE"] * 3


def test_a_deleted_file_leaves_the_keys_as_they_were_until_it_is_back(path, caplog):
    keys = KeyFile(path)
    path.unlink()
    assert roles(keys) == roles(keys) == ["NONE", "INFER", "ADMIN"]
    assert caplog.text.count("The keys stay as they were") == 1
    path.write_text("infer s3cret-new")
    assert roles(keys) == ["INFER", "NONE", "NONE"]


def test_a_change_is_not_lost_if_reading_it_fails_once(path, monkeypatch):
    def out_of_descriptors(*_):
        raise OSError(24, "Too many open files")

    keys = KeyFile(path)
    path.write_text("infer s3cret-new")
    with monkeypatch.context() as patch:
        patch.setattr("os.open", out_of_descriptors)
        assert roles(keys) == ["NONE", "INFER", "ADMIN"]
    assert roles(keys) == ["INFER", "NONE", "NONE"]


@pytest.mark.parametrize("as_json", [False, True])
def test_check_names_the_file_and_no_key(path, as_json, capsys):
    path.with_name("server.yaml").write_text("api_keys: keys")
    assert check(str(path.with_name("server.yaml")), {}, {}, as_json)
    text = capsys.readouterr().out
    assert (str(path) in text, "s3cret" in text) == (True, False)


# Addresses


def gate_on(address, config, keys=None):
    listener = SimpleNamespace(getsockname=lambda: (address, 8000))
    _warn_if_open(listener, config.model_copy(update={"api_keys": keys}))
    return Listeners(SimpleNamespace(config=config), None, keys, None)._gate(listener)


def lets_in(gate, role, key=None):
    try:
        gate.require(role, key and f"Bearer {key}".encode())
    except TrtserveError:
        return False
    return True


def test_the_default_is_loopback():
    assert ServerConfig().host == "127.0.0.1"
    assert not ServerConfig().allow_remote_admin


@pytest.mark.parametrize("address", ["127.0.0.1", "127.8.8.8", "::1", "0.0.0.0", "::", "192.0.2.1"])
def test_without_keys_only_loopback_has_admins_unless_the_rule_is_off(address, caplog):
    is_local = address.startswith("127.") or address == "::1"
    gate = gate_on(address, ServerConfig())
    assert (lets_in(gate, Role.INFER), lets_in(gate, Role.ADMIN, "any")) == (True, is_local)
    assert caplog.text == ""
    for config in (
        ServerConfig(allow_remote_admin=True),
        triton_settings("--model-control-mode=explicit"),
    ):
        caplog.clear()
        assert lets_in(gate_on(address, config), Role.ADMIN)
        assert ("can load and unload models. See --api-keys" in caplog.text) != is_local


@pytest.mark.parametrize("line", ["", "--model-control-mode=poll", "--allow-client-shm=true"])
def test_tritons_other_modes_leave_the_rule_on(line):
    assert not lets_in(gate_on("0.0.0.0", triton_settings(line)), Role.ADMIN)


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0"])
def test_with_keys_only_an_admin_key_will_do_even_with_the_rule_off(address, path, caplog):
    gate = gate_on(address, triton_settings("--model-control-mode=explicit"), KeyFile(path))
    assert [lets_in(gate, Role.ADMIN, key) for key in (None, INFER, ADMIN)] == [False, False, True]
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("is_open", "words"), [(False, "refuses shared memory"), (True, "can read and write shared")]
)
def test_shared_memory_beyond_loopback_with_no_keys_gets_a_warning(is_open, words, caplog):
    config = ServerConfig(allow_client_shm=True, allow_remote_admin=is_open)
    gate_on("127.0.0.1", config)
    assert caplog.text == ""
    gate_on("0.0.0.0", config)
    assert words in caplog.text


def test_both_ports_apply_the_rule(folders, monkeypatch):
    elsewhere = gate_on("192.0.2.1", ServerConfig())
    monkeypatch.setattr(Listeners, "_gate", lambda *_: elsewhere)
    with listening(*folders, grpc_port=0) as server:
        assert refusals(server, None) == dict.fromkeys(ADMIN_PATHS, 403)
        assert grpc_refusals(server, None) == dict.fromkeys(ADMIN_CALLS, "PERMISSION_DENIED")
        assert "--allow-remote-admin" in server.http.post("/v2/memory/trim").json()["error"]


# Web pages


@pytest.mark.parametrize("path", sorted(ADMIN_PATHS))
def test_only_the_servers_own_page_makes_admin_calls(server, keyless, path):
    for each, key in ((server, ADMIN), (keyless, None)):
        response = each.http.post(path, headers=bearer(key) | {"origin": "https://example.com"})
        assert (response.status_code, "Origin" in response.text) == (403, True)
        assert each.http.post(path, headers=bearer(key) | {"origin": each.url}).status_code == 200


def test_no_other_page_may_read_an_answer(keyless):
    headers = {"origin": "https://example.com", "access-control-request-method": "POST"}
    for method in ("OPTIONS", "GET"):
        response = keyless.http.request(method, "/v2/memory", headers=headers)
        assert not any(name.startswith("access-control") for name in response.headers)


@pytest.mark.parametrize(
    ("origin", "host", "without_keys", "with_keys"),
    [
        (b"http://localhost:8000", b"LocalHost:8000", True, True),
        (b"http://[::1]:8000", b"[::1]:8000", True, True),
        (b"https://models.example", b"models.example", False, True),  # it may have been rebound
        (b"http://localhost.example", b"localhost.example", False, True),
        (b"http://localhost:3000", b"localhost:8000", False, False),
        (b"http://localhost:8000", None, False, False),
        (b"null", b"", False, False),
        (b"", None, False, False),
        (b"http://[", b"[", False, False),
        (b"http://\xff", b"\xff", False, False),
    ],
)
def test_which_page_is_its_own(origin, host, without_keys, with_keys):
    def is_own(has_keys):
        try:
            HostCheck((), "::1", "::1", has_keys=has_keys).require_own_page(host, origin)
        except ForbiddenError:
            return False
        return True

    assert (is_own(False), is_own(True)) == (without_keys, with_keys)
