"""A fleet on Ray Serve, which sends each request to the replica that holds its model.

Each replica owns a real `trtserve serve`, as a child on loopback. The app can't live in Ray's
process: it needs its own connections and signals, and it ends its process when a device is lost.
Ray's model multiplexing isn't used, since it evicts by count and keeps every name that it is sent.
"""

import asyncio
import os
import re
import sys
import time
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, TypedDict
from urllib.parse import quote
from zlib import crc32

import orjson
import psutil
from pydantic import Field
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from trtserve.api.auth.hosts import HostCheck, parse_allowed_hosts
from trtserve.api.auth.keys import read_keys
from trtserve.api.http.bodies import Body
from trtserve.api.http.inference import ADMIN_PATHS
from trtserve.api.http.text_routes import TEXT_CALLS
from trtserve.api.http.text_schemas import error_field
from trtserve.api.intake import Intake
from trtserve.cli.settings import SETTINGS
from trtserve.config.fields import Count, OneOrMany, Settings, suggest
from trtserve.config.files import dotted, validate
from trtserve.config.flags import load_server_config
from trtserve.config.server import ServerConfig
from trtserve.errors import (
    ConfigError,
    ForbiddenError,
    NotFoundError,
    TrtserveError,
    UnavailableError,
    UnsupportedRequestError,
)
from trtserve.tasks.text.parsing import parse_in_steps

try:
    import aiohttp
    import ray
    from ray import serve
    from ray.exceptions import RayActorError
    from ray.serve.context import _get_global_client
    from ray.serve.handle import DeploymentHandle
    from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica
    from yarl import URL
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}. A fleet needs Ray Serve: in a clone, run `pip install '.[ray]'`"
    ) from None

_SEQUENCE_START = re.compile(rb'"sequence_start"\s{0,64}:\s{0,64}true')
_MAX_REQUESTS = 4096  # at once. At Ray's default of 5, no batch could be larger.
_REPORT_S = 0.5
_CLAIM_S = 10.0  # for a model that was sent to a replica to appear in its reports
_IDLE_S = 60.0  # after which a model weighs half, as it can be evicted at little cost
_EXIT_S = 2.0  # from a server's last connection to its end

_FIXED = {"workers": "0", "host": "127.0.0.1", "port": "0", "load": "on-demand"}
_LACKING = ("grpc_port", "metrics_port", "tls_cert", "tls_key")
_INDEX = "/v2/repository/index"
_OF_ONE_REPLICA = ("/metrics", "/v2/memory", "/v2/status", "/v2/models/stats")
_OF_ONE_HOP = {"connection", "content-length", "date", "expect", "transfer-encoding", "upgrade"}
# Its standard input closes when the replica ends, even by SIGKILL.
_CHILD = """import os, runpy, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
runpy.run_module("trtserve", run_name="__main__")"""


class Fleet(Settings):
    sources: Annotated[tuple[str, ...], OneOrMany] = ()
    config: Path | None = None
    replicas: Count = 2
    gpus: float = Field(default=0, ge=0, allow_inf_nan=False)
    cpus: float = Field(default=1, ge=0, allow_inf_nan=False)

    def server_config(self, flags: Mapping[str, str]) -> ServerConfig:
        """Returns the config that a server would have in this process's environment."""
        path = self.config or os.environ.get("TRTSERVE_CONFIG")
        given = {**dict.fromkeys(SETTINGS), **flags, **_FIXED}
        config = load_server_config(Path(path) if path else None, given, os.environ)
        if lacking := [key for key in _LACKING if getattr(config, key) is not None]:
            raise ConfigError(f"{lacking[0]}: a fleet has only Ray's HTTP port. Leave it out")
        if config.allow_client_shm:  # to a replica's server, every caller would be on loopback
            raise ConfigError(
                "allow_client_shm: a fleet's replicas don't share their callers' host. Leave it out"
            )
        if config.strict_readiness and not config.exit_on_error:
            raise ConfigError(
                "strict_readiness: without exit_on_error, one model that fails would keep its "
                "replica starting for ever. Leave either out"
            )
        parse_allowed_hosts(config.allowed_hosts)
        if not (self.sources or config.sources or config.models):
            raise ConfigError("there is nothing to serve. Give `sources`, or a `config` with some")
        return config


def build(args: dict[str, Any]) -> serve.Application:
    """Builds the Ray Serve application. Its arguments are `Fleet`'s keys and `serve`'s flags."""
    choices = [*Fleet.keys(), *(key for key in SETTINGS if key not in (*_FIXED, *_LACKING))]
    for key in args:
        if key in _FIXED:
            raise ConfigError(f"{key}: a replica's is always {_FIXED[key]}. Leave it out")
        if key not in (*choices, *_LACKING):
            raise ConfigError(f"{key}: there is no such argument. {suggest(key, choices)}")
    flags = {key: _as_variable(args[key]) for key in SETTINGS if args.get(key) is not None}
    fleet = validate({key: args[key] for key in args if key not in SETTINGS}, Fleet, dotted)
    if fleet.gpus > 1 and fleet.gpus % 1:
        raise ConfigError(f"gpus: got {fleet.gpus}, expected a share of one, or a whole number")
    config = fleet.server_config(flags)
    common: dict[str, Any] = {
        "max_ongoing_requests": _MAX_REQUESTS,
        "health_check_period_s": 2,
        "graceful_shutdown_timeout_s": config.grace_period_ns / 1e9 + _EXIT_S,
        "logging_config": {"enable_access_log": False},
    }
    servers = serve.deployment(
        **common,
        num_replicas=fleet.replicas,
        ray_actor_options={"num_cpus": fleet.cpus, "num_gpus": fleet.gpus},
        request_router_config={
            "request_router_class": ModelRouter,
            "request_routing_stats_period_s": _REPORT_S,
        },
    )(Server)
    front = serve.deployment(
        **common, ray_actor_options={"num_cpus": 0}, max_queued_requests=_MAX_REQUESTS
    )(Front)
    return front.bind(servers.bind(fleet, flags), config)


def _as_variable(value: object) -> str:
    """Writes an argument as the environment variable through which a replica's server gets it."""
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


@dataclass(frozen=True)
class Call:
    method: str
    path: str  # unescaped
    headers: Mapping[str, str]
    body: bytes | bytearray = b""
    model: str | None = None  # None: any replica will do
    rank: int | None = None  # the replica that the caller has named


class Report(TypedDict):
    rank: int
    names: list[str]  # of the models in its sources
    held: dict[str, float]  # each one's share of the budget; 0 during its first load


class Placement:
    """Chooses the replica for a model. It has no clock, and keeps only names that one knows."""

    def __init__(self) -> None:
        self.claims: dict[str, tuple[str, float]] = {}  # by model: the replica, and until when

    def choose(self, model: str, reports: Mapping[str, Report], now_s: float) -> list[str]:
        if holders := [key for key, report in reports.items() if model in report["held"]]:
            self.claims.pop(model, None)
            # Always the same one, so that other copies age out, but not the same for all models.
            return [sorted(holders)[crc32(model.encode()) % len(holders)]]
        if not (able := [key for key, report in reports.items() if model in report["names"]]):
            return list(reports)
        self.claims = {
            name: (key, until_s)
            for name, (key, until_s) in self.claims.items()
            if key in reports and now_s < until_s
        }
        if model not in self.claims:
            shares = [share for each in reports.values() for share in each["held"].values()]
            usual_share = fmean([share for share in shares if share] or [1])

            def fullness(key: str) -> float:
                coming = {name: 0.0 for name, (own, _) in self.claims.items() if own == key}
                return sum(x or usual_share for x in (coming | reports[key]["held"]).values())

            self.claims[model] = min(sorted(able), key=fullness), now_s + _CLAIM_S
        return [self.claims[model][0]]


class ModelRouter(RequestRouter):
    """Routes each call to the replica that `Placement` chooses. It runs in the front."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._placement = Placement()

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Ray would ask in a busy loop
        call: Call = pending_request.args[0]
        replicas = {x.replica_id.unique_id: x for x in candidate_replicas if x.routing_stats}
        reports: dict[str, Any] = {key: each.routing_stats for key, each in replicas.items()}
        keys = []
        if call.rank is not None:
            keys = [key for key, report in reports.items() if report["rank"] == call.rank]
        elif call.model is not None:
            keys = self._placement.choose(call.model, reports, time.monotonic())
        return [[replicas[key] for key in keys or replicas]]


class _TooSlowError(TrtserveError):
    http_status = 408


class Front:
    """Finds what a request is about, which Ray's proxy would learn only from a header."""

    def __init__(self, servers: DeploymentHandle[Any], config: ServerConfig) -> None:
        self._servers, self._config, self._intake = servers, config, Intake(config)
        address, has_keys = _proxy_address(), config.api_keys is not None
        self._hosts = HostCheck(config.allowed_hosts, address, address, has_keys=has_keys)

    async def __call__(self, request: Request) -> Response:
        root = request.scope["root_path"].rstrip("/")
        path, rank = request.scope["path"].removeprefix(root), None
        if named := re.fullmatch(r"/replicas/([0-9]{1,6})(/.*|)", path):
            path, rank = named[2], int(named[1])
        try:
            self._admit(path, dict(request.headers.raw))
            if not path or (path == "/" and rank is None):
                return RedirectResponse(f"{root}/replicas/{rank or 0}/")
            if rank is None and path in _OF_ONE_REPLICA:
                raise NotFoundError(f"each replica has its own: see {root}/replicas/0{path}")
            if path.endswith("/generate_stream"):  # a replica would collect the whole of it
                raise UnsupportedRequestError("a fleet can't stream. Call a server of its own")
            headers = _passed_on(request.headers)
            headers.pop("content-encoding", None)  # it is unpacked here
            # They have been judged here. A replica's server answers only to its loopback address.
            headers.pop("host", None)
            headers.pop("origin", None)
            # The body is kept for a second try, so it counts until the answer.
            with Body(self._intake, self._config.max_request_bytes) as reader:
                async with asyncio.timeout(self._config.read_timeout_ns / 1e9 or None):
                    body = await reader.read(dict(request.headers.raw), request.receive)
                if path.startswith("/v2/models/") and _SEQUENCE_START.search(body):
                    # A chunk that reached another replica would leave its sequence one short.
                    raise UnsupportedRequestError(
                        "a fleet can't keep a sequence on one replica. Call a server of its own"
                    )
                model = await self._model(path, body)
                return await self._send(Call(request.method, path, headers, body, model, rank))
        except TimeoutError:
            return _refusal(path, _TooSlowError("the request took too long to arrive"))
        except RayActorError:
            return _refusal(path, UnavailableError("a replica ended before it answered"))
        except TrtserveError as error:
            return _refusal(path, error)

    def _admit(self, path: str, headers: Mapping[bytes, bytes]) -> None:
        host, origin = headers.get(b"host"), headers.get(b"origin")
        self._hosts.require(host, origin)
        if path.startswith(ADMIN_PATHS):
            self._hosts.require_own_page(host, origin)

    async def _model(self, path: str, body: bytearray) -> str | None:
        name = None
        if named := re.match(r"/v2/models/([^/]+)", path):
            name = named[1]
        elif path in TEXT_CALLS:
            with suppress(TrtserveError):  # a server says what is wrong, to one who has a key
                fields = await self._intake.pace(parse_in_steps(body.copy()))
                name = fields.get("model") if isinstance(fields, dict) else None
            if isinstance(name, str):  # OWNER/REPO goes where REPO is
                name = name.rpartition("/")[2]
        # Every replica loads those that are preloaded, so they share the work.
        return name if isinstance(name, str) and not self._config.preloads(name) else None

    async def _send(self, call: Call) -> Response:
        if call.rank is None and call.path.startswith((*ADMIN_PATHS, _INDEX)):
            answers = await self._servers.broadcast("answer", call).results_async()
            return _merged(call.path, answers)
        try:
            answer: Response = await self._servers.answer.remote(call)
        except RayActorError:  # only once: this request may be what ended it
            answer = await self._servers.answer.remote(call)
        return answer


class Server:
    """Runs one replica's server as a child, and forwards calls to it. Both end together."""

    async def __init__(self, fleet: Fleet, flags: Mapping[str, str]) -> None:  # type: ignore[misc]
        self._config = fleet.server_config(flags)
        self._asked: Counter[str] = Counter()  # requests under way, for known models
        self._ever_held: set[str] = set()
        self._is_stopping = False
        self._own_headers: dict[str, str] = {}
        self._last_lines: deque[str] = deque(maxlen=5)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            skip_auto_headers=("accept-encoding", "content-type"),
        )
        settings = {**flags, **_FIXED} | ({"config": str(fleet.config)} if fleet.config else {})
        environ = os.environ | {f"TRTSERVE_{key.upper()}": x for key, x in settings.items()}
        self._child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", _CHILD, "serve", "--", *fleet.sources),
            stdin=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            # Ray leaves every GPU in sight of an actor that has asked for none.
            env=environ | ({} if fleet.gpus else {"CUDA_VISIBLE_DEVICES": ""}),
        )
        self._relay = asyncio.create_task(self._relay_log())
        await self._await_ready()
        self._names = await self._read_names()
        self._relay.add_done_callback(lambda _: self._is_stopping or os._exit(1))

    async def answer(self, call: Call) -> Response:
        if call.rank is not None and call.rank != _own_rank():
            return _refusal(call.path, UnavailableError(f"replica {call.rank} isn't running"))
        is_admin = call.path.startswith(ADMIN_PATHS)
        # To the child, every caller is on loopback.
        if is_admin and not (self._config.api_keys or self._config.allow_remote_admin):
            remedy = "Give the fleet `api_keys`, or `allow_remote_admin`"
            return _refusal(call.path, ForbiddenError(f"this call needs an admin key. {remedy}"))
        asked = [call.model] if call.model and call.model in self._names else []
        self._asked.update(asked)
        try:
            answer = await self._forward(call)
            if is_admin and answer.status_code == 200:  # only a load call finds new models
                self._names = await self._read_names()
            return answer
        except aiohttp.ClientError:
            # If it is ending, so is this replica, and the front tries another.
            await asyncio.wait([self._relay], timeout=_EXIT_S)
            return _refusal(call.path, UnavailableError("the replica's server gave no answer"))
        finally:
            self._asked -= Counter(asked)

    async def check_health(self) -> None:
        await self._read("GET", "/v2/health/live")

    async def record_routing_stats(self) -> Report:
        # A first load may be a long build, so it counts. One after an eviction doesn't, or busy
        # models would never leave a replica that has too many.
        held = dict.fromkeys(self._asked.keys() - self._ever_held, 0.0)
        memory = await self._read("GET", "/v2/memory")
        budget_bytes = sum(each["budget_bytes"] for each in memory["devices"])
        for each in memory["models"]:
            is_idle = not each["pinned"] and time.time() - each.get("last_used", 0) > _IDLE_S
            share = each["committed_bytes"] / budget_bytes / (2 if is_idle else 1)
            held[each["model"]] = held.get(each["model"], 0) + share
            self._ever_held.add(each["model"])
        return Report(rank=_own_rank(), names=self._names, held=held)

    async def __del__(self) -> None:
        """Stops the server. Ray awaits it once the replica's requests have ended."""
        self._is_stopping = True
        with suppress(AttributeError, ProcessLookupError):  # it never started, or has ended
            await self._session.close()
            self._child.terminate()
            await self._relay

    async def _relay_log(self) -> None:
        assert self._child.stderr is not None
        while text := (await self._child.stderr.read(1 << 16)).decode(errors="replace"):
            sys.stderr.write(text)
            self._last_lines.extend(text.splitlines())
        print(f"trtserve ended with status {await self._child.wait()}", file=sys.stderr, flush=True)

    async def _await_ready(self) -> None:
        """Waits until the server is ready.

        Its port is asked of the system, since a log level can hide the line that gives it.
        """
        while not self._relay.done():
            with suppress(psutil.Error, aiohttp.ClientError, UnavailableError):
                for each in psutil.Process(self._child.pid).net_connections("tcp"):
                    if each.status == psutil.CONN_LISTEN:
                        self._url = f"http://{_FIXED['host']}:{each.laddr.port}"
                        await self._read("GET", "/v2/health/ready")
                        return
            await asyncio.sleep(0.1)
        raise TrtserveError("\n".join(["trtserve didn't start:", *self._last_lines]))

    async def _forward(self, call: Call) -> Response:
        # Not normalised, or `..` would lead to a path that hasn't been checked.
        url = URL(self._url + quote(call.path), encoded=True)
        async with self._session.request(
            call.method, url, headers=call.headers, data=call.body, allow_redirects=False
        ) as answer:
            return Response(await answer.read(), answer.status, _passed_on(answer.headers))

    async def _read_names(self) -> list[str]:
        return sorted({row["name"] for row in await self._read("POST", _INDEX)})

    async def _read(self, method: str, path: str) -> Any:
        """Calls the server for the replica itself, with any key of the file, which may change."""
        answer = await self._forward(Call(method, path, self._own_headers))
        if answer.status_code == 401 and self._config.api_keys:
            keys, _ = read_keys(self._config.api_keys)
            self._own_headers = {"authorization": f"Bearer {keys[0][0]}"} if keys else {}
            answer = await self._forward(Call(method, path, self._own_headers))
        if answer.status_code != 200:
            raise UnavailableError(f"{path}: {bytes(answer.body).decode()}")
        return orjson.loads(answer.body)


def _proxy_address() -> str:
    """Asks Serve where its HTTP proxy listens. Outside a cluster, asking would start one."""
    client = _get_global_client() if ray.is_initialized() else None
    return (client and client.http_config.host) or _FIXED["host"]


def _own_rank() -> int:
    return serve.get_replica_context().rank.rank


def _passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in headers.items() if key.lower() not in _OF_ONE_HOP}


def _refusal(path: str, error: TrtserveError) -> Response:
    body = orjson.dumps({"error": error_field(path, error.http_status, str(error), error)})
    headers = {"retry-after": "1"} if isinstance(error, UnavailableError) else {}
    return Response(body, error.http_status, headers, "application/json")


def _merged(path: str, answers: list[Response]) -> Response:
    """Merges every replica's answer to one call. If any has failed, that is the answer."""
    worst = max(answers, key=lambda each: each.status_code)
    if worst.status_code != 200 or not worst.body:
        return worst
    bodies = [orjson.loads(each.body) for each in answers]
    if path != _INDEX:
        freed = {"freed_bytes": sum(each["freed_bytes"] for each in bodies)}
        return Response(orjson.dumps(freed), media_type="application/json")
    rows = [row for each in bodies for row in each]
    versioned = {row["name"] for row in rows if "version" in row}
    rows.sort(
        key=lambda x: (x["name"], int(x.get("version", 0)), x.get("state") == "READY", len(x))
    )
    best = {
        (row["name"], row.get("version")): row
        for row in rows
        if "version" in row or row["name"] not in versioned
    }
    return Response(orjson.dumps([*best.values()]), media_type="application/json")
