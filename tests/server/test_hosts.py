"""A port with no keys answers no foreign `Host` or `Origin`."""

import httpx
import pytest

from tests.support.harness import run_command, serving, write_model
from tests.support.listening import ROW, Wire, grpc_request, listening, outcome, post, routes
from tests.support.triton_tools import NEGATE
from trtserve.api.auth.hosts import HostCheck
from trtserve.errors import ForbiddenError

INFER = "/v2/models/negate/infer"
FOREIGN = [
    {"host": "other.example:8000"},
    {"origin": "https://other.example"},
    {"host": "other.example:8000", "origin": "http://other.example:8000"},
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder, "negate", NEGATE)
    return folder, tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def server(folders):
    with listening(*folders, grpc_port=0, metrics_port=0) as server:
        yield server


def is_refused(response):
    return response.status_code == 403 and "--allowed-hosts" in response.text


def scrape(server, headers):
    return httpx.get(f"{server.addresses['metrics_url']}/metrics", headers=headers, trust_env=False)


def passes(host, origin=None, allowed=(), address="127.0.0.1", has_keys=False):
    try:
        HostCheck(allowed, address, "own-name", has_keys=has_keys).require(host, origin)
    except ForbiddenError:
        return False
    return True


@pytest.mark.parametrize("headers", FOREIGN)
def test_every_route_and_the_metrics_port_refuse_a_foreign_name(server, headers):
    calls = [*routes(server), ("POST", INFER), ("POST", "/v1/embeddings"), ("OPTIONS", INFER)]
    for method, path in calls:
        response = server.http.request(method, path, headers=headers)
        assert response.status_code == 403 if method == "HEAD" else is_refused(response), path
    assert is_refused(scrape(server, headers))
    assert scrape(server, {}).status_code == 200


def test_each_request_of_a_connection_is_judged(server):
    foreign = post().replace(b"host: localhost", b"host: other.example")
    with Wire(server) as wire:
        wire.send(post() + foreign + foreign + post(ROW, b"origin: null") + post())
        assert [wire.status() for _ in range(5)] == [200, 403, 403, 403, 200]


def test_grpc_refuses_a_page_that_a_proxy_names(server):
    request = grpc_request("negate", ("x", "FP32", [1, 4], bytes(16)))
    code, details = outcome(
        server.stub.ModelInfer, request, metadata=[("origin", "https://other.example")]
    )
    assert (code, "--allowed-hosts" in details) == ("PERMISSION_DENIED", True)
    assert outcome(server.stub.ModelInfer, request)[0] == "OK"


@pytest.mark.parametrize(
    "host",
    [None, b"localhost", b"LOCALHOST.:80", b"a.localhost:1", b"10.0.0.7", b"[::1]:1", b"own-name"],
)
def test_names_that_no_stranger_can_have_pass(host):
    assert passes(host)
    assert passes(host, host and b"http://" + host)


@pytest.mark.parametrize(
    "host",
    [
        b"",
        b"other",
        b"localhost.other.example",
        b"127.0.0.1.other.example",
        b"notlocalhost",
        b"localhost@other.example",
        b"other.example/localhost",
        b"localhost:80.other.example",
        b"[::1",
        b"\xff.localhost",
    ],
)
def test_other_names_are_refused(host):
    assert not passes(host)


@pytest.mark.parametrize(
    "origin", [b"null", b"", b"http://localhost:3000", b"http://10.0.0.7", b"localhost:8000"]
)
def test_only_the_servers_own_page_passes(origin):
    assert not passes(b"localhost:8000", origin)


@pytest.mark.parametrize(
    ("allowed", "good", "bad"),
    [
        ("Models.Example.", b"models.example:8443", b"a.models.example"),
        ("a.example, b.example c.example", b"b.example", b"d.example"),
        ("*.svc.cluster.local", b"m.ns.svc.cluster.local:80", b"notsvc.cluster.local"),
        ("a.example:3000", b"a.example:3000", b"a.example:3001"),
    ],
)
def test_an_allowed_name_passes_as_host_and_as_origin(allowed, good, bad):
    assert [passes(each, allowed=[allowed]) for each in (good, bad)] == [True, False]
    # A proxy may put the server's address in place of the name that it was called by.
    origins = [b"https://" + each for each in (good, bad)]
    assert [passes(b"127.0.0.1:8000", each, [allowed]) for each in origins] == [True, False]


def test_where_the_check_is_on():
    assert not passes(b"trtserve", address="::1")
    assert passes(b"trtserve", address="0.0.0.0")
    assert passes(b"trtserve", has_keys=True)
    assert passes(b"trtserve", b"https://other.example", ["*"])
    assert not passes(b"trtserve", allowed=["localhost"], address="0.0.0.0")


def test_a_caller_cannot_make_it_keep_many_names():
    hosts = HostCheck((), "127.0.0.1", "127.0.0.1", has_keys=False)
    for port in range(1000):
        hosts.require(b"localhost:%d" % port, None)
    assert len(hosts.passed) < 100


@pytest.mark.parametrize("is_flag", [True, False])
def test_names_come_from_the_flag_or_the_variable(folders, monkeypatch, is_flag):
    monkeypatch.setenv("TRTSERVE_ALLOWED_HOSTS", "c.example" if is_flag else "a.example,b.example")
    flags = ["--allowed-hosts", "a.example", "b.example"] if is_flag else []
    with serving(folders[0], "--metrics-port=0", *flags) as server:
        for name, status in {"a.example": 200, "b.example:1": 200, "c.example": 403}.items():
            headers = {"host": name, "origin": f"http://{name}"}
            assert server.http.post(INFER, content=ROW, headers=headers).status_code == status
            assert server.http.post("/v2/memory/trim", headers=headers).status_code == status
            assert scrape(server, headers).status_code == status


def test_a_url_in_place_of_a_name_is_bad_usage(folders):
    result = run_command("serve", folders[0], "--port=0", "--allowed-hosts", "https://a.example")
    assert result.returncode == 2
    assert "--allowed-hosts: got 'https://a.example', expected a name" in result.stderr
