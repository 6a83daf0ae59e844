"""The Ray Serve fleet: its arguments, its placement, its parts with no Ray, and a real cluster."""

import asyncio
import gzip
import importlib.util
import json
import os
import pickle
import subprocess
import sys
from contextlib import ExitStack, aclosing, closing
from pathlib import Path

import httpx
import pytest

from tests.support.devices import Host
from tests.support.harness import tensor, write_model
from tests.support.python_models import each_request, write_python
from tests.support.ray_clusters import ISOLATED
from tests.support.sequence_models import HASH, STATES, body, folded
from trtserve.api import control
from trtserve.api.intake import Intake
from trtserve.errors import ConfigError, DeviceLostError, TrtserveError
from trtserve.ray_serve import build, responder, roster
from trtserve.ray_serve.arguments import Fleet, read_arguments
from trtserve.ray_serve.embedded import EmbeddedServer
from trtserve.ray_serve.front import Front
from trtserve.ray_serve.placement import Placement
from trtserve.ray_serve.reporter import Reporter
from trtserve.ray_serve.roster import ReplicaEndedError, ReplicaLostError

needs_ray = pytest.mark.skipif(
    importlib.util.find_spec("ray") is None,
    reason="Ray isn't installed. It is in the extra `ray`",
)
NEGATE = "g (float[N] x) => (float[N] y) {y = Neg(x)}"
# It sends 0, 1, ... below x[0], each as x[1] values, for as long as they are wanted.
COUNT = each_request("""
    sender = request.get_response_sender()
    for number in range(int(x[0])):
        if request.is_cancelled():
            break
        sender.send(answer(np.full(int(x[1]), number)))
    sender.send(flags=FINAL)
""")
ONE = {"inputs": [tensor("x", "FP32", [1], [1])]}
INFER = "/v2/models/negate/infer"


@needs_ray
@pytest.mark.timeout(660)
def test_a_real_cluster(program, pytestconfig, tmp_path):
    # Serve's replicas listen on every interface, and no setting stops that.
    isolated = [program("unshare", "util-linux"), *ISOLATED]
    isolated += ["sh", "-c", '"$0" link set lo up && "$@"', program("ip", "iproute2")]
    if (trial := subprocess.run([*isolated, "true"], capture_output=True, text=True)).returncode:
        give_up = pytest.fail if pytestconfig.getoption("--require-programs") else pytest.skip
        give_up(f"the cluster can't have a network of its own: {trial.stderr.strip()}")
    tests = Path(__file__).with_name("ray_cluster.py")
    command = [*isolated, sys.executable, "-m", "pytest", "-xsq", "-p", "no:cacheprovider", tests]
    command.append(f"--basetemp={tmp_path}")
    assert subprocess.run(command, timeout=600).returncode == 0


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.serve", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install '.\[ray\]'"):
        build({})


def config_of(args):
    fleet, flags = read_arguments(args)
    return fleet.server_config(flags)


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
        ({"port": 1}, "port: a replica opens no port"),
        ({"peers": "127.0.0.1"}, "peers: Ray finds a fleet's replicas itself"),
        ({"allow_client_shm": True}, "allow_client_shm: a fleet's replicas don't share"),
        ({"grpc_port": 8001}, "grpc_port: a fleet has only Ray's HTTP port"),
        ({"config": "missing.yaml"}, "missing.yaml"),
    ],
)
def test_a_bad_argument_is_named(args, message):
    with pytest.raises(ConfigError, match=message):
        config_of({"sources": "models"} | args)


def test_a_replica_that_could_stay_unready_for_ever_is_refused(tmp_path):
    """It gets no call until it is ready, so no load could mend it."""
    (tmp_path / "server.yaml").write_text("sources: models\nstrict_readiness: true")
    args = {"config": tmp_path / "server.yaml"}
    config_of(args)
    with pytest.raises(ConfigError, match="strict_readiness: without exit_on_error"):
        config_of(args | {"exit_on_error": False})


def test_a_server_that_cannot_start_says_why(tmp_path):
    async def start():
        fleet = Fleet(sources=str(tmp_path / "absent"))
        await EmbeddedServer(fleet, fleet.server_config({}), "", pytest.fail).start()

    with pytest.raises(TrtserveError, match="absent"):
        asyncio.run(start())


def placed(**held):
    placement = Placement()
    for key, shares in held.items():
        placement.report(key, {*"uvwxyz"}, shares)
    return placement


class TestPlacement:
    def test_cold_models_spread_and_a_burst_stays_together(self):
        placement = placed(a={}, b={})
        assert [placement.choose(name, 0) for name in "xxyxzyw"] == [*"aabaabb"]

    def test_a_model_goes_to_its_holder_however_full_until_it_is_evicted(self):
        placement = placed(a={}, b={"x": 0.9})
        assert placement.choose("x", 0) == "b"
        placement.report("b", {"x"}, {"y": 0.9})
        assert placement.choose("x", 0) == "a"

    def test_models_that_were_loaded_everywhere_are_shared_out(self):
        held = dict.fromkeys("uvwxyz", 0.1)
        chosen = [placed(a=held, b=held).choose(name, 0) for name in held]
        assert set(chosen) == {"a", "b"}
        assert [placed(b=held, a=held).choose(name, 0) for name in held] == chosen

    def test_room_is_counted_in_bytes(self):
        assert placed(a={"u": 0.6}, b={"v": 0.1, "w": 0.1}).choose("x", 0) == "b"

    def test_a_claim_counts_only_until_its_model_is_reported(self):
        placement = placed(a={}, b={"u": 0.3})
        assert placement.choose("x", 0) == "a"
        placement.report("a", {*"xy"}, {"x": 0.2})
        assert placement.choose("y", 0) == "a"

    def test_a_claim_ends_with_its_replica_or_in_time(self):
        placement = placed(a={}, b={"y": 0.5})
        assert placement.choose("x", 0) == "a"
        placement.remove("a")
        assert placement.choose("x", 0) == "b"
        placement.report("c", {"x"}, {})
        assert placement.choose("x", 1) == "b"
        assert placement.choose("x", 60) == "c"

    def test_a_made_up_name_goes_anywhere_and_is_not_kept(self):
        placement = placed(a={}, b={})
        assert placement.choose("made-up", 0) is None
        assert not placement.claims


class Replica:
    """A real server, which its front reaches as it would through Ray, but for the process."""

    def __init__(self, rank, core):
        self.key, self.core, self.report = f"key{rank}", core, None
        self.fault = None  # which every question meets
        self.answers = []
        self.reporter, self.intake = Reporter(core, lambda: (rank, 2)), Intake(core.config)
        self.responder = responder.Responder(core, self.intake, "127.0.0.1", self.reporter)

    async def ask(self, method, argument):
        if self.fault:
            raise self.fault
        answer = await getattr(self.responder, method)(pickle.loads(pickle.dumps(argument)))
        self.answers.append(answer)
        return pickle.loads(pickle.dumps(answer))

    @property
    def held(self):
        return {each.model for each in self.core.reports.memory().models}


class Pair:
    """A front and two replicas."""

    def __init__(self, cores):
        self.front, self.replicas = Front(), [Replica(*each) for each in enumerate(cores)]
        self.front.roster.listed = self.replicas
        http = httpx.AsyncClient(transport=httpx.ASGITransport(self), base_url="http://localhost")
        self.get, self.post = http.get, http.post

    async def __call__(self, scope, receive, send):
        async for messages in self.front.respond(scope, receive):
            for each in messages:
                await send(each)

    async def pass_on_reports(self):
        for each in self.replicas:
            each.report = await each.reporter.report()
        self.front.roster.listed = [*self.replicas]

    def open(self, path, content, headers=(), *, is_whole=True):
        """Returns the response's batches of messages, for a test that takes them as it likes."""
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": content, "more_body": not is_whole})
        scope = {"type": "http", "method": "POST", "root_path": "", "query_string": b""}
        return aclosing(
            self.front.respond(scope | {"path": path, "headers": headers}, messages.get)
        )


@pytest.fixture
def models(tmp_path):
    write_model(tmp_path / "models", "negate", NEGATE)
    return tmp_path / "models"


@pytest.fixture
def with_a_pair(models):
    def run(check, **settings):
        async def main():
            await asyncio.wait_for(check(Pair([each.core for each in hosts])), 60)

        with ExitStack() as stack:
            hosts = [Host(models, "cpu", os.environ["TRTSERVE_CACHE_DIR"]) for _ in range(2)]
            for each in hosts:
                stack.enter_context(closing(each)).start(load="on-demand", **settings)
            asyncio.run(main())

    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def test_with_no_keys_no_one_is_an_admin(with_a_pair):
    async def check(pair):
        for path, status in {
            "/v2/repository/models/negate/load": 403,
            "/v2/repository/models/negate/unload": 403,
            "/v2/memory/trim": 403,
            "/v2/memory/%74rim": 403,
            "/v2/repository/index": 200,
        }.items():
            for lead in ("", "/replicas/1"):
                answer = await pair.post(lead + path)
                assert answer.status_code == status
                assert ("Give the fleet `api_keys`" in answer.text) == (status == 403)

    with_a_pair(check)


def test_keys_are_checked_on_every_way_in(with_a_pair, tmp_path):
    (keys := tmp_path / "keys.txt").write_text("# infer old\ninfer user\nadmin root\n")

    async def check(pair):
        async def statuses(send, path, **options):
            given = [{}, *({"authorization": f"Bearer {x}"} for x in ("old", "user", "root"))]
            return [(await send(path, headers=each, **options)).status_code for each in given]

        for path in ("/v2/memory/trim", "/v2/repository/models/negate/load"):
            assert await statuses(pair.post, path) == [401, 401, 403, 200]
        for path in (INFER, f"/replicas/1{INFER}", "/v2/repository/index"):
            assert await statuses(pair.post, path, json=ONE) == [401, 401, 200, 200]
        assert await statuses(pair.get, "/v2/fleet") == [401, 401, 200, 200]

    with_a_pair(check, api_keys=keys)


def test_the_front_counts_a_body_until_it_is_answered(with_a_pair):
    async def check(pair):
        async def ask(method, call):
            """Its answer waits for that of another request."""
            statuses.append((await pair.post(INFER, content=bytes(900_000))).status_code)
            return await real_ask(method, call)

        await pair.front.roster.refresh()
        statuses, real_ask = [], pair.replicas[0].ask
        pair.replicas[0].ask = ask
        await ask("answer", responder.Call("GET", "/v2", {}))
        assert statuses == [503, 400, 400]
        assert pair.front._terms.intake.reading.held_bytes == 0

    with_a_pair(check, max_request_size="1MiB", max_reading_size="2MiB")


def test_a_body_may_neither_stall_nor_unpack_past_the_limit(with_a_pair):
    async def check(pair):
        async with pair.open(INFER, b"some", is_whole=False) as batches:
            assert (await anext(batches))[0]["status"] == 408
        headers = {"content-encoding": "gzip"}
        for path in (INFER, "/v1/embeddings"):
            answer = await pair.post(path, content=gzip.compress(bytes(2 << 20)), headers=headers)
            assert answer.status_code == 413
        packed = gzip.compress(json.dumps(ONE).encode())
        assert (await pair.post(INFER, content=packed, headers=headers)).is_success

    with_a_pair(check, max_request_size="1MiB", read_timeout="200ms")


def test_a_sequence_runs_only_on_a_replica_that_is_named(with_a_pair, models):
    write_model(models, "hash", HASH, {"sequences": STATES})
    path = "/v2/models/hash/infer"

    async def check(pair):
        escaped = json.dumps(body(7, 1, "s")).replace("_start", "\\u005fstart")
        for content in (escaped, json.dumps(body(7, 1))):
            assert "under /replicas/N" in (await pair.post(path, content=content)).text
        for chunk in ((7, 4, "s"), (7, 5), (7, 6, "e")):
            answer = await pair.post(f"/replicas/1{path}", json=body(*chunk))
        assert answer.json()["outputs"][0]["data"] == [folded([4, 5, 6])]

        # The front refuses this chunk for its size, so the replica has to be told.
        await pair.post(f"/replicas/1{path}", json=body(8, 1, "s"))
        large = await pair.post(f"/replicas/1{path}", json=body(8, 2, filler="x" * 2000))
        later = await pair.post(f"/replicas/1{path}", json=body(8, 3))
        assert (large.status_code, later.status_code) == (413, 400)
        assert "an earlier chunk was refused" in later.text

        # Ray cancels the front if the caller leaves, or if its own time limit passes.
        await pair.post(f"/replicas/1{path}", json=body(9, 1, "s"))
        content = json.dumps(body(9, 2)).encode()
        async with pair.open(f"/replicas/1{path}", content, is_whole=False) as batches:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(batches), 0.02)
        await until(lambda: not control._under_way)
        later = await pair.post(f"/replicas/1{path}", json=body(9, 3))
        assert "an earlier chunk was cancelled" in later.text

        # A replica that was out of reach is told before it gets another chunk.
        for each in (10, 11):
            await pair.post(f"/replicas/1{path}", json=body(each, 1, "s"))
        pair.replicas[1].fault = ReplicaLostError("no answer")
        for each in (10, 11):
            assert (await pair.post(f"/replicas/1{path}", json=body(each, 2))).status_code == 503
        pair.replicas[1].fault = None
        while not (await pair.get("/replicas/1/v2")).is_success:
            await asyncio.sleep(0.02)
        for each in (10, 11):
            later = await pair.post(f"/replicas/1{path}", json=body(each, 3))
            assert "an earlier chunk was refused" in later.text

    with_a_pair(check, max_request_size="1KiB")


def test_a_load_is_on_one_replica_and_the_others_only_learn_of_it(with_a_pair, models):
    async def check(pair):
        first, second = pair.replicas
        await pair.post(INFER, json=ONE)
        assert (first.held, second.held) == ({"negate"}, set())
        write_model(models, "new", NEGATE)
        assert (await pair.post("/v2/repository/models/new/load")).is_success
        assert sorted("new" in each.held for each in pair.replicas) == [False, True]
        assert all(each.core.has_model("new") for each in pair.replicas)

        # It is placed by its name now, and so it goes to the emptier replica.
        await pair.post("/v2/repository/models/new/unload")
        await pair.post("/v2/repository/models/new/load", json={"parameters": {"on_demand": True}})
        await pair.post("/v2/models/new/infer", json=ONE)
        assert (first.held, second.held) == ({"negate"}, {"new"})

        await pair.post(f"/replicas/1{INFER}", json=ONE)
        write_model(models, "negate", NEGATE.replace("Neg(", "Abs("))
        assert (await pair.post("/v2/repository/models/negate/load")).is_success
        for rank in (0, 1):
            answer = await pair.post(f"/replicas/{rank}{INFER}", json=ONE)
            assert answer.json()["outputs"][0]["data"] == [1]

    with_a_pair(check, allow_remote_admin=True)


def test_a_replica_that_was_starting_gets_the_load_that_it_missed(with_a_pair, models):
    async def check(pair):
        pair.front.roster.listed = pair.replicas[:1]
        write_model(models, "negate", NEGATE.replace("Neg(", "Abs("), version=2)
        assert (await pair.post("/v2/repository/models/negate/load")).is_success
        pair.front.roster.listed = pair.replicas
        while (answer := await pair.post(f"/replicas/1{INFER}", json=ONE)).status_code == 503:
            await asyncio.sleep(0.01)
        assert answer.json()["model_version"] == "2"

    with_a_pair(check, allow_remote_admin=True)


def test_names_cross_once_and_a_quiet_replicas_report_stays_the_same(with_a_pair, models):
    write_model(models, "other", NEGATE)

    async def check(pair):
        first, second = pair.replicas
        pair.front.roster.listed = [first]
        await pair.post(INFER, json=ONE)
        await pair.pass_on_reports()
        report = first.report
        await pair.post("/v2/models/other/infer", json=ONE)
        assert (first.answers[0].names, second.answers[0].names) == ({"negate", "other"}, None)
        assert second.held == {"other"}
        assert (await pair.get("/v2/status/models/other")).json()["requests"] == 1
        assert await first.reporter.report() == report
        assert "other" not in str(report)

    with_a_pair(check)


@pytest.mark.parametrize("fault", ["ended", "unreachable", "device", "stopping"])
def test_a_request_outlives_its_replica(with_a_pair, fault):
    async def check(pair):
        first, second = pair.replicas
        await pair.post(INFER, json=ONE)
        assert first.held == {"negate"}
        if fault == "device":
            first.core.repository.devices[0].failure = error = DeviceLostError("it has gone")
            first.intake.give_up(error)
        elif fault == "stopping":
            first.core.begin_stop()
            first.intake.close(ReplicaLostError("the server is stopping"))
        else:
            first.fault = (ReplicaEndedError if fault == "ended" else ReplicaLostError)("no answer")
        assert (await pair.post(INFER, json=ONE)).json()["outputs"][0]["data"] == [-1]
        assert (await pair.post(f"/replicas/0{INFER}", json=ONE)).status_code == 503
        lost, running = (await pair.get("/v2/fleet")).json()["replicas"]
        assert lost == {"replica": "0", "error": "replica 0 isn't running"}
        assert [each["model"] for each in running["memory"]["models"]] == ["negate"]
        assert running["events"] == (await pair.get("/replicas/1/v2/events")).json()["events"]
        assert (await pair.post("/v2/repository/index")).json()[0]["state"] == "READY"
        # One that can't be reached may still hold the model.
        unload = await pair.post("/v2/repository/models/negate/unload")
        assert (unload.status_code, second.held) == (503 if fault == "unreachable" else 200, set())
        first.core.repository.devices[0].failure = None
        if fault == "unreachable":
            first.fault = None
            while not (await pair.get("/replicas/0/v2")).is_success:
                await asyncio.sleep(0.05)

    with_a_pair(check, allow_remote_admin=True)


def test_a_replica_that_ray_lists_again_is_met_again(with_a_pair):
    """Ray leaves one out while it is reconfigured, and no request need come meanwhile."""

    async def check(pair):
        own, second = pair.front.roster, pair.replicas[1]
        await own.refresh()
        second.fault = ReplicaLostError("no answer")
        await pair.get("/replicas/1/v2")
        own.listed, second.fault = pair.replicas[:1], None
        await until(lambda: not own._meetings)
        own.listed = [*pair.replicas]
        await own.refresh()
        await until(lambda: not own._meetings)
        assert (await pair.get("/replicas/1/v2")).is_success

    with_a_pair(check)


def test_a_request_is_sent_no_more_than_twice(with_a_pair):
    async def check(pair):
        await pair.front.roster.refresh()
        for each in pair.replicas:
            each.fault = ReplicaEndedError("a replica ended before it answered")
        answer = await pair.post(INFER, json=ONE)
        assert (answer.status_code, answer.headers["retry-after"]) == (503, "1")

    with_a_pair(check)


def test_requests_wait_for_a_replica_but_not_without_number(with_a_pair, monkeypatch):
    monkeypatch.setattr(roster, "MAX_CALLS", 2)

    async def check(pair):
        pair.front.roster.listed = []
        calls = [asyncio.create_task(pair.post(INFER, json=ONE)) for _ in range(3)]
        assert "waiting for a replica" in (await calls.pop()).text
        pair.front.roster.listed = pair.replicas
        assert [(await each).status_code for each in calls] == [200, 200]
        await pair.post("/v2/repository/models/negate/unload")
        await pair.post(
            "/v2/repository/models/negate/load", json={"parameters": {"on_demand": True}}
        )
        answers = await asyncio.gather(*(pair.post(INFER, json=ONE) for _ in range(3)))
        assert [each.status_code for each in answers] == [200, 200, 503]

    with_a_pair(check, allow_remote_admin=True)


def test_a_stream_goes_at_its_readers_pace_and_ends_with_either_side(
    with_a_pair, models, monkeypatch
):
    write_python(models, "count", COUNT, decoupled=True)
    path, endless = "/v2/models/count/generate_stream", b'{"x": [1e6, 1000]}'

    async def rest_of(batches):
        return b"".join([each["body"] async for batch in batches for each in batch])

    async def check(pair):
        replica = pair.replicas[0]
        events = (await pair.post(path, json={"x": [50, 1000]})).text.split("data: ")[1:]
        assert [json.loads(each)["y"][0] for each in events] == [*range(50)]

        async with pair.open(path, endless) as batches:
            await anext(batches)
            await asyncio.sleep(0.3)
            assert len((await anext(batches))[0]["body"]) < 80_000
            # An open stream makes its replica the busier one.
            assert pair.front.roster._members[replica.key].call_count == 1
        await asyncio.wait_for(until(lambda: not replica.intake.call_count), 10)

        monkeypatch.setattr(responder, "_STALL_S", 0.05)
        async with pair.open(path, endless) as batches:
            await anext(batches)
            await until(lambda: not replica.intake.call_count)
            assert b"as it wasn't read" in await rest_of(batches)

        async with pair.open(path, endless) as batches:
            await anext(batches)
            replica.fault = ReplicaEndedError("it has ended")
            assert await rest_of(batches) == b'data: {"error":"it has ended"}\n\n'
            await until(lambda: not replica.intake.call_count)

    with_a_pair(check)


def test_headers_reach_a_python_model(with_a_pair, models):
    code = each_request("return answer([float(json.loads(request.parameters())['x-tenant'])])")
    write_python(models, "tenant", code)

    async def check(pair):
        answer = await pair.post("/v2/models/tenant/infer", json=ONE, headers={"X-Tenant": "7"})
        assert answer.json()["outputs"][0]["data"] == [7]

    with_a_pair(check, header_forward_pattern="x-tenant")
