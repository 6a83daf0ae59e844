"""The Ray Serve fleet: its arguments, its placement, one replica alone, and a real cluster."""

import asyncio
import gzip
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
from starlette.requests import Request
from starlette.responses import Response

from tests.support.harness import tensor, write_model
from trtserve.errors import ConfigError, TrtserveError

needs_ray = pytest.mark.skipif(
    importlib.util.find_spec("ray") is None,
    reason="Ray isn't installed. It is in the extra `ray`",
)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
# Serve's replicas listen on every interface, and no setting stops that. So the cluster gets a
# network that has only loopback, and process ids of its own, which all end with the first.
ISOLATED = ["--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
NEGATE = "g (float[N] x) => (float[N] y) {y = Neg(x)}"


@pytest.fixture
def ray_serve():
    """Late, so that collecting the tests doesn't import Ray."""
    return importlib.import_module("trtserve.ray_serve")


@needs_ray
@pytest.mark.timeout(660)
def test_a_real_cluster(program, pytestconfig, tmp_path):
    isolated = [program("unshare", "util-linux"), *ISOLATED]
    isolated += ["sh", "-c", '"$0" link set lo up && "$@"', program("ip", "iproute2")]
    if (trial := subprocess.run([*isolated, "true"], capture_output=True, text=True)).returncode:
        give_up = pytest.fail if pytestconfig.getoption("--require-programs") else pytest.skip
        give_up(f"the cluster can't have a network of its own: {trial.stderr.strip()}")
    tests = Path(__file__).with_name("ray_cluster.py")
    command = [*isolated, sys.executable, "-m", "pytest", "-xsq", "-p", "no:cacheprovider", tests]
    command.append(f"--basetemp={tmp_path}")
    assert subprocess.run(command, timeout=600).returncode == 0


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['ray'] = None; import trtserve.ray_serve"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install '.[ray]'" in result.stderr.splitlines()[-1]


@needs_ray
@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"sources": None}, "there is nothing to serve"),
        ({"replica": 2}, "replica: there is no such argument. Did you mean 'replicas'"),
        ({"replicas": "0"}, "replicas: got"),
        ({"gpus": -1}, "gpus: got"),
        ({"gpus": 1.5}, "gpus: got 1.5, expected a share of one, or a whole number"),
        ({"memory_budget": "lots"}, "memory-budget: .*lots"),
        ({"allowed_hosts": ["a", "http://b"]}, "--allowed-hosts: got 'http://b'"),
        ({"load": "all"}, "load: a replica's is always on-demand"),
        ({"allow_client_shm": True}, "allow_client_shm: a fleet's replicas don't share"),
        ({"grpc_port": 8001}, "grpc_port: a fleet has only Ray's HTTP port"),
        ({"config": "missing.yaml"}, "missing.yaml"),
    ],
)
def test_a_bad_argument_is_named(ray_serve, args, message):
    with pytest.raises(ConfigError, match=message):
        ray_serve.build({"sources": "models"} | args)


@needs_ray
def test_a_replica_that_could_stay_unready_for_ever_is_refused(ray_serve, tmp_path):
    """It gets no call until it is ready, so no load could mend it."""
    (tmp_path / "server.yaml").write_text("sources: models\nstrict_readiness: true")
    args = {"config": tmp_path / "server.yaml"}
    ray_serve.build(args)
    with pytest.raises(ConfigError, match="strict_readiness: without exit_on_error"):
        ray_serve.build(args | {"exit_on_error": False})


def reports(**held):
    return {key: {"names": [*"uvwxyz"], "held": shares} for key, shares in held.items()}


@needs_ray
class TestPlacement:
    def test_cold_models_spread_and_a_burst_stays_together(self, ray_serve):
        placement, empty = ray_serve.Placement(), reports(a={}, b={})
        chosen = [placement.choose(name, empty, 0) for name in "xxyxzyw"]
        assert chosen == [[key] for key in "aabaabb"]

    def test_a_model_goes_to_its_holder_however_full(self, ray_serve):
        assert ray_serve.Placement().choose("x", reports(a={}, b={"x": 0.9}), 0) == ["b"]

    def test_models_that_were_loaded_everywhere_are_shared_out(self, ray_serve):
        placement, held = ray_serve.Placement(), dict.fromkeys("uvwxyz", 0.1)
        chosen = [placement.choose(name, reports(a=held, b=held), 0) for name in held]
        assert {key for (key,) in chosen} == {"a", "b"}
        assert [placement.choose(name, reports(b=held, a=held), 0) for name in held] == chosen

    def test_room_is_counted_in_bytes(self, ray_serve):
        fleet = reports(a={"u": 0.6}, b={"v": 0.1, "w": 0.1})
        assert ray_serve.Placement().choose("x", fleet, 0) == ["b"]

    def test_a_claim_ends_with_its_replica_or_in_time(self, ray_serve):
        placement, later = ray_serve.Placement(), reports(b={"y": 0.5}, c={})
        assert placement.choose("x", reports(a={}, b={}), 0) == ["a"]
        assert placement.choose("x", reports(b={}), 0) == ["b"]
        assert placement.choose("x", later, 1) == ["b"]
        assert placement.choose("x", later, 60) == ["c"]

    def test_a_made_up_name_goes_anywhere_and_is_not_kept(self, ray_serve):
        placement = ray_serve.Placement()
        assert placement.choose("made-up", reports(a={}, b={}), 0) == ["a", "b"]
        assert placement.claims == {}


def a_front(ray_serve, **settings):
    config = ray_serve.Fleet(sources="models").server_config({})
    return ray_serve.Front(None, config.model_copy(update=settings))


def a_request(body, *, is_whole=True):
    messages = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": body, "more_body": not is_whole})
    scope = {"type": "http", "method": "POST", "root_path": "", "path": "/v2/models/x/infer"}
    return Request(scope | {"headers": [(b"content-encoding", b"gzip")]}, messages.get)


@needs_ray
def test_the_front_counts_a_body_until_it_is_answered(ray_serve):
    front = a_front(ray_serve, max_request_bytes=1 << 20, max_reading_bytes=2 << 20)
    packed, sent = gzip.compress(bytes(900_000)), []

    async def send(call):
        """Its answer waits for that of another request."""
        sent.append(call)
        return await front(a_request(packed)) if len(sent) < 5 else Response()

    front._send = send
    answer = asyncio.run(front(a_request(packed)))
    assert (answer.status_code, len(sent)) == (503, 2)
    assert front._intake.reading.held_bytes == 0


@needs_ray
def test_the_front_gives_up_on_a_body_that_stalls(ray_serve):
    answer = a_front(ray_serve, read_timeout_ns=10**6)(a_request(b"some", is_whole=False))
    assert asyncio.run(asyncio.wait_for(answer, 10)).status_code == 408


def with_a_replica(ray_serve, sources, check, config=None):
    """Outside Ray, whose part here is to await the constructor and the destructor."""

    class Server(ray_serve.Server):
        close, __del__ = ray_serve.Server.__del__, lambda _: None

    async def run():
        server = Server.__new__(Server)
        try:
            fleet = ray_serve.Fleet(sources=str(sources), config=config)
            await asyncio.wait_for(server.__init__(fleet, {"log_level": "error"}), 60)
            await check(server)
        finally:
            await server.close()

    asyncio.run(run())


@needs_ray
def test_the_hop_on_loopback_makes_no_one_an_admin(ray_serve, tmp_path):
    write_model(tmp_path, "negate", NEGATE)

    async def check(server):
        for path, status in {
            "/v2/repository/models/negate/load": 403,
            "/v2/repository/models/negate/unload": 403,
            "/v2/memory/trim": 403,
            "/v2/models/../memory/trim": 404,
            "/v2/memory/%74rim": 404,
            "/v2/repository/index": 200,
        }.items():
            assert (await server.answer(ray_serve.Call("POST", path, {}))).status_code == status

    with_a_replica(ray_serve, tmp_path, check)


@needs_ray
def test_keys_are_checked_and_a_replica_reports_with_them_on(ray_serve, tmp_path, monkeypatch):
    monkeypatch.setattr(ray_serve, "_own_rank", lambda: 0)
    write_model(tmp_path / "models", "negate", NEGATE)
    keys = tmp_path / "keys.txt"
    keys.write_text("# infer old\ninfer user  # a comment\nadmin root\n")

    async def check(server):
        async def statuses(path, **fields):
            given = [{}, *({"authorization": f"Bearer {x}"} for x in ("old", "user", "root"))]
            calls = [ray_serve.Call("POST", path, x, json.dumps(fields).encode()) for x in given]
            return [(await server.answer(each)).status_code for each in calls]

        assert await statuses("/v2/memory/trim") == [401, 401, 403, 200]
        inputs = [tensor("x", "FP32", [1], [1])]
        assert await statuses("/v2/models/negate/infer", inputs=inputs) == [401, 401, 200, 200]
        keys.write_text("admin new\r\n", "utf-16")
        await asyncio.sleep(0.1)  # for which the server trusts the file that it has read
        assert await statuses("/v2/memory/trim") == [401] * 4
        report = await server.record_routing_stats()
        assert (report["names"], report["held"]["negate"] > 0) == (["negate"], True)

    (tmp_path / "server.yaml").write_text("api_keys: keys.txt\nload: explicit")
    with_a_replica(ray_serve, tmp_path / "models", check, tmp_path / "server.yaml")


@needs_ray
def test_a_server_ends_when_the_pipe_from_its_replica_closes(ray_serve, tmp_path):
    write_model(tmp_path, "negate", NEGATE)

    async def check(server):
        server._is_stopping = True  # or this process would end with it
        server._child.stdin.close()
        assert await asyncio.wait_for(server._child.wait(), 30) == 1

    with_a_replica(ray_serve, tmp_path, check)


@needs_ray
def test_a_server_that_cannot_start_says_why(ray_serve, tmp_path):
    with pytest.raises(TrtserveError, match=r"didn't start:\n.*absent"):
        with_a_replica(ray_serve, tmp_path / "absent", None)


@needs_ray
def test_the_front_starts_no_sequence(ray_serve):
    body = gzip.compress(b'{"parameters": {"sequence_id": 1, "sequence_start": true}}')
    answer = asyncio.run(a_front(ray_serve)(a_request(body)))
    assert b"a fleet can't keep a sequence on one replica" in answer.body
