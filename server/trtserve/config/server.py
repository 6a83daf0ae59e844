"""The server's settings."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from platformdirs import user_cache_path
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from trtserve.config.device import DeviceSettings
from trtserve.config.document import KeyPath
from trtserve.config.fields import (
    AnyCase,
    DurationNs,
    EmptySections,
    HeaderPattern,
    Natural,
    OneOrMany,
    Settings,
    SizeBytes,
    SizeOrShare,
    StrategyName,
    Underscored,
    auto_or_boolean,
    validate_beside,
)
from trtserve.config.grpc import GrpcSettings
from trtserve.config.model import ModelConfig
from trtserve.config.options import EngineOptions
from trtserve.config.peers import split_peer
from trtserve.config.presets import PRESETS, LogLevel, PresetName
from trtserve.host_limits import usable_memory_bytes
from trtserve.spec.profiles import Strategy
from trtserve.units import parse_share_bytes, parse_size_bytes

_DEFAULT_BUDGET_SHARE_OF_FREE = 0.9
# Unless it is given, a limit on host memory is at most this share of what the process may use.
_HOST_SHARES = {
    "max_request_bytes": 1 / 32,
    "max_response_bytes": 1 / 32,
    "max_reading_bytes": 1 / 16,
    "max_pending_bytes": 1 / 8,
    "max_decoding_bytes": 1 / 8,
    "max_total_state_bytes": 1 / 32,
}
_TRAFFIC_SHARE = 13 / 32  # what those make of `traffic_bytes`
# However much the user gives to the budget or to the limits, the other keeps this much of its own.
_LEAST_SHARE_LEFT = 1 / 4

MetricGroup = Literal["inference", "gpu", "cpu"]


def device_section(value: object) -> object:
    """Expands a device's name into its section: `cuda:1` into `{kind: cuda, device_id: 1}`."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(auto|cpu|cuda)(?:(?<=cuda):(\d+))?", value.strip().lower())
    if match is None:
        raise ValueError(f"got {value!r}, expected auto, cpu or cuda:N")
    return {"kind": match[1], "device_id": match[2]}


def _hyphenated(value: object) -> object:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def _groups(value: object) -> object:
    if (value := auto_or_boolean(value)) in (True, False):
        return get_args(MetricGroup) if value else ()
    return value.split(",") if isinstance(value, str) else value


def _expand_home(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(f"got '{path}', whose home folder is unknown") from None


File = Annotated[Path, AfterValidator(_expand_home)]
Host = Annotated[str, Field(min_length=1)]
Port = Annotated[Natural, Field(le=65535)]
BackendName = Literal["onnxruntime", "tensorrt", "tensorrt-lean", "tensorrt-rtx"]


class ServerConfig(Settings):
    auto_keys = ("workers",)

    sources: Annotated[tuple[str, ...], OneOrMany] = Field(
        default=(), description="Served beside those on the command line."
    )
    models: Annotated[dict[str, ModelConfig], EmptySections] = Field(
        default_factory=dict,
        description="Model configs by name. Each top-level key replaces the one in the model's "
        "folder. With `source`, it adds a model.",
    )
    preset: Annotated[PresetName, Underscored] = Field(
        default="default", description="Defaults for the keys that aren't given."
    )
    host: Host = Field(default="127.0.0.1", description="Where to listen.")
    port: Port = Field(default=8000, description="The HTTP port. 0 picks a free one.")
    allow_http: bool = Field(default=True, description="`false` leaves that port closed.")
    reuse_port: bool = Field(
        default=False, description="Share that port with other servers that set this too."
    )
    header_forward_pattern: HeaderPattern | None = Field(
        default=None,
        description="HTTP headers whose names hold a match of this regular expression reach "
        "Python models as request parameters. With `api_keys`, `Authorization` never does.",
    )
    grpc_port: Port | None = Field(default=None, description="By default there is no gRPC.")
    grpc_host: Host | None = Field(default=None, description="By default, `host`.")
    metrics_port: Port | None = Field(
        default=None, description="A port with only `/metrics`, which the HTTP port has too."
    )
    metrics_host: Host | None = Field(default=None, description="By default, `host`.")
    workers: Annotated[Natural, Field(le=256)] | None = Field(
        default=None,
        description="Front-end processes, beside one for the models. 0: all in one process. By "
        "default, or with `auto`, one for every two cores up to 8, on a GPU with 4 cores or more.",
    )
    backend: Annotated[BackendName, BeforeValidator(_hyphenated)] | None = Field(
        default=None, description="By default, the first that is installed and fits the device."
    )
    strategy: StrategyName = Field(
        default=Strategy.USER_MANAGED, description="For profiles and models that name none."
    )
    memory_budget: SizeOrShare | None = Field(
        default=None,
        description="For each device. A share is of its total, or of the cgroup's limit. By "
        "default 90% of what is free, on the CPU after the limits on requests are set aside.",
    )
    load: Annotated[Literal["all", "on-demand", "explicit"], BeforeValidator(_hyphenated)] = Field(
        default="all", description="When models load: at start-up, at a request, or at a load call."
    )
    preload: Annotated[tuple[str, ...], OneOrMany] = Field(
        default=(), description="Models that load at start-up whatever `load` says; `*` is all."
    )
    poll_interval_ns: DurationNs = Field(
        default=0,
        alias="poll_interval",
        description="With `all`, look this often for new, changed and removed models. 0: never.",
    )
    allow_load_calls: bool = Field(default=True, description="`false` refuses load and unload.")
    exit_on_error: Annotated[
        Literal[True, False, "preloaded"], BeforeValidator(auto_or_boolean), AnyCase
    ] = Field(
        default=True,
        description="A model that fails at start-up stops the server, and so does an invalid "
        "config of one that would load later. `preloaded`: only the first. `false`: the rest "
        "serve. Unless `true` is written, a pretrained model fails alone, if another serves.",
    )
    strict_readiness: bool = Field(
        default=False, description="Not ready while a model that failed at start-up stays failed."
    )
    grace_period_ns: DurationNs = Field(
        default=30 * 10**9,
        alias="grace_period",
        description="How long accepted requests get to finish, after SIGTERM or Ctrl-C.",
    )
    shutdown_delay_ns: DurationNs = Field(
        default=0,
        alias="shutdown_delay",
        description="Before that, how long it is not ready but still takes requests.",
    )
    idle_timeout_ns: DurationNs = Field(
        default=0,
        alias="idle_timeout",
        description="With `on-demand`, unload a model that has been unused this long. 0: never.",
    )
    max_request_bytes: SizeBytes = Field(
        default=64 << 20,
        alias="max_request_size",
        description="The largest request body. By default, at most 1/32 of the host memory that "
        "the process may use.",
    )
    max_response_bytes: SizeBytes = Field(
        default=1 << 30,
        alias="max_response_size",
        description="The largest response, and the most in its tensors. By default, at most "
        "1/32 of that memory.",
    )
    max_reading_bytes: SizeBytes = Field(
        default=512 << 20,
        alias="max_reading_size",
        description="The bodies that are being read or decoded, in all. At least two of the "
        "largest. By default, at most 1/16 of that memory.",
    )
    max_pending_bytes: SizeBytes = Field(
        default=2 << 30,
        alias="max_pending_size",
        description="The inputs of all unanswered requests, and the large responses being sent. "
        "By default, at most 1/8 of that memory.",
    )
    max_decoding_bytes: SizeBytes = Field(
        default=1 << 30,
        alias="max_decoding_size",
        description="The pictures that are being decoded, in all. By default, at most 1/8 of that "
        "memory.",
    )
    max_total_state_bytes: SizeBytes = Field(
        default=512 << 20,
        alias="max_total_state_size",
        description="The states of all open sequences. By default, at most 1/32 of that memory.",
    )
    read_timeout_ns: DurationNs = Field(
        default=60 * 10**9,
        alias="read_timeout",
        description="The time to send a request in. 0: no limit.",
    )
    run_timeout_ns: DurationNs = Field(
        default=180 * 10**9,
        alias="run_timeout",
        description="On the CPU, a longer run is stopped, and fails its request. A Python model "
        "whose `execute` is silent for that long is restarted. 0: no limit.",
    )
    load_timeout_ns: DurationNs = Field(
        default=3600 * 10**9,
        alias="load_timeout",
        description="A step of a load that takes longer, such as its download, build or warm-up, "
        "is stopped, and fails that load. 0: no limit.",
    )
    watchdog_ns: DurationNs = Field(
        default=300 * 10**9,
        alias="watchdog",
        description="A longer run counts as a failed device, and ends the server, or with workers "
        "restarts its core. 0: no limit.",
    )
    api_keys: File | None = Field(
        default=None, description="A file with lines of `infer KEY` or `admin KEY`."
    )
    allow_remote_admin: bool = Field(
        default=False,
        description="With no keys, take load, unload, trim and shared memory on any address, not "
        "only loopback.",
    )
    allow_client_shm: bool = Field(
        default=False,
        description="Take tensors in system shared memory, from callers who may load models.",
    )
    allowed_hosts: Annotated[tuple[str, ...], OneOrMany] = Field(
        default=(),
        description="Further `Host` names that a loopback server with no keys answers. If any "
        "is given, other addresses are guarded too.",
    )
    tls_cert: File | None = Field(
        default=None, description="A PEM certificate chain, for HTTP and gRPC."
    )
    tls_key: File | None = Field(
        default=None, description="Its private key. By default, in the same file."
    )
    tls_client_ca: File | None = Field(
        default=None, description="Callers must have a certificate that this has signed."
    )
    tls_grpc_only: bool = Field(default=False, description="Leave HTTP plain, as Triton does.")
    cache_dir: File = Field(
        default_factory=lambda: user_cache_path("trtserve"),
        description="Where compiled models are kept. By default in the user's cache folder.",
    )
    max_cache_bytes: SizeBytes = Field(
        default=20 << 30,
        alias="max_cache_size",
        description="Above this, the build cache drops the entries that were used longest ago, "
        "but never one in use.",
    )
    max_export_bytes: SizeBytes | None = Field(
        default=None,
        alias="max_export_memory",
        description="The host memory that one export of a pretrained model may take. By default, "
        "2 GiB and 8 times its files.",
    )
    plugins: Annotated[tuple[File, ...], OneOrMany] = Field(
        default=(), description="TensorRT plugin libraries for every model, beside its own."
    )
    peers: Annotated[tuple[str, ...], OneOrMany] = Field(
        default=(),
        description="A fleet's replicas, as `HOST` or `HOST:PORT`, where a name may have many "
        "addresses. Load, unload, trim and the index then cover them all.",
    )
    allow_host_code: bool = Field(
        default=False, description="Load any plan that carries code for the host."
    )
    server_name: str = Field(
        default="trtserve", min_length=1, description="The `name` in the server's metadata."
    )
    open_cpu: bool = Field(
        default=False, description="Open the CPU beside the GPUs, for models that appear later."
    )
    triton_metrics: Annotated[
        tuple[Annotated[MetricGroup, AnyCase], ...], BeforeValidator(_groups)
    ] = Field(
        default=(),
        description="Triton's `nv_*` metrics: `true`, or some of inference, gpu and cpu.",
    )
    triton_auto_complete: bool = Field(
        default=False, description="Treat a folder with no config.pbtxt as if it had an empty one."
    )
    triton_require_config: bool = Field(
        default=False, description="A model's folder with no config file fails."
    )
    triton_config_name: str | None = Field(
        default=None, description="Read a model's `configs/NAME.pbtxt`, where it has one."
    )
    log_format: Annotated[Literal["plain", "json"], AnyCase] = Field(
        default="plain", description="`json` is one object a line."
    )
    log_file: File | None = Field(
        default=None, description="Append the log to this file, in place of standard error."
    )
    log_level: Annotated[LogLevel, AnyCase] = Field(
        default="info", description="The least that is logged."
    )
    device: Annotated[DeviceSettings, BeforeValidator(device_section)] = Field(
        default=DeviceSettings(), description="Its settings; or just `auto`, `cpu` or `cuda:N`."
    )
    grpc: GrpcSettings = Field(default=GrpcSettings(), description="That port's connections.")
    options: EngineOptions = Field(
        default=EngineOptions(), description="Defaults for every model's `options`."
    )

    def model_post_init(self, context: object) -> None:
        """Fills in the preset's values, and the default limits on host memory.

        A preset's values don't count as given, so a backend that lacks one says nothing.
        """
        for name, preset in PRESETS[self.preset]:
            if isinstance(own := getattr(self, name), Settings):
                given = set(own.model_fields_set)
                vars(self)[name] = own.model_construct(given, **vars(preset.under(own)))
            elif name not in self.model_fields_set:
                vars(self)[name] = preset
        self._follow_memory(usable_memory_bytes())

    def _follow_memory(self, memory_bytes: int) -> None:
        for name, share in _HOST_SHARES.items():
            if name not in self.model_fields_set:
                share_bytes = max(int(memory_bytes * share) >> 20, 1) << 20
                vars(self)[name] = min(getattr(self, name), share_bytes)

    @field_validator("idle_timeout_ns")
    @classmethod
    def _comes_back(cls, timeout_ns: int, info: ValidationInfo) -> int:
        if timeout_ns and info.data.get("load", "on-demand") != "on-demand":
            raise ValueError("needs --load on-demand, which brings a model back")
        return timeout_ns

    @field_validator("poll_interval_ns")
    @classmethod
    def _loads_all(cls, interval_ns: int, info: ValidationInfo) -> int:
        if interval_ns and info.data.get("load", "all") != "all":
            raise ValueError("needs --load all, since it loads whatever it finds")
        return interval_ns

    @field_validator("tls_key", "tls_client_ca")
    @classmethod
    def _has_certificate(cls, path: Path, info: ValidationInfo) -> Path:
        if info.data.get("tls_cert", path) is None:
            raise ValueError("needs --tls-cert, the server's certificate")
        return path

    @field_validator("peers")
    @classmethod
    def _can_be_called(cls, given: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        peers = tuple(filter(None, (x.strip() for each in given for x in each.split(","))))
        for each in peers:
            split_peer(each, info.data.get("port", 1))
        has_tls = info.data.get("tls_cert") and not info.data.get("tls_grpc_only")
        if peers and (has_tls or not info.data.get("allow_http", True)):
            raise ValueError("replicas call each other in plain HTTP. End TLS at the proxy")
        if peers and info.data.get("allow_client_shm"):
            raise ValueError("a region of shared memory is on one replica. Drop allow_client_shm")
        return peers

    @field_validator("device", mode="wrap")
    @classmethod
    def _pool_within_budget(
        cls, device: object, handler: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> object:
        """Refuses a pool above the budget, where both are sizes.

        Otherwise only the device can tell.
        """
        section = device if isinstance(device, dict) else getattr(device, "__dict__", {})
        pool, budget = section.get("memory_pool_size"), info.data.get("memory_budget")
        problems: dict[KeyPath, str] = {}
        with suppress(ValueError):
            if parse_size_bytes(str(pool)) > parse_size_bytes(str(budget)):
                problems["memory_pool_size",] = (
                    f"got {pool}, above the memory_budget of {budget}. Lower it, or write `auto`"
                )
        return validate_beside(handler, device, problems)

    def preloads(self, name: str) -> bool:
        return self.load == "all" or name in self.preload or "*" in self.preload

    @property
    def reading_bytes(self) -> int:
        """The limit on bodies being read, which always has room for two of the largest."""
        return max(self.max_reading_bytes, 2 * self.max_request_bytes)

    @property
    def responding_bytes(self) -> int:
        """How far responses may go past `max_pending_size`: the largest, as tensors and as text."""
        return 2 * self.max_response_bytes

    @property
    def traffic_bytes(self) -> int:
        """The host memory that requests can make the server hold outside the budget."""
        waiting_bytes = self.reading_bytes + self.max_pending_bytes + self.max_total_state_bytes
        return waiting_bytes + self.max_decoding_bytes + self.responding_bytes

    def budget_bytes(self, total_bytes: int, free_bytes: int, *, is_host: bool = False) -> int:
        """Returns a device's budget. The host's memory has to hold the traffic too."""
        if self.memory_budget is not None:
            return parse_share_bytes(self.memory_budget, total_bytes)
        if is_host:
            free_bytes = max(free_bytes - self.traffic_bytes, int(free_bytes * _LEAST_SHARE_LEFT))
        return int(free_bytes * _DEFAULT_BUDGET_SHARE_OF_FREE)

    def beside_host_budget(self, total_bytes: int, free_bytes: int) -> Self:
        """Returns a copy whose default limits fit in what a given budget leaves of the host."""
        fitted = self.model_copy()
        if self.memory_budget is not None:
            left_bytes = free_bytes - self.budget_bytes(total_bytes, free_bytes)
            memory_bytes = max(left_bytes / _TRAFFIC_SHARE, total_bytes * _LEAST_SHARE_LEFT)
            fitted._follow_memory(int(memory_bytes))
        return fitted
