"""The server's settings. Flags beat TRTSERVE_* variables, which beat the file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from platformdirs import user_cache_path
from pydantic import AfterValidator, BeforeValidator, Field

from trtserve.config.fields import (
    AnyCase,
    Count,
    DurationNs,
    Natural,
    OneOrMany,
    Settings,
    SizeBytes,
    StrategyName,
)
from trtserve.config.files import read_settings, validate
from trtserve.config.model import ModelConfig
from trtserve.errors import ConfigError
from trtserve.profiles import Strategy
from trtserve.units import parse_share_bytes

_DEFAULT_BUDGET_SHARE_OF_FREE = 0.9


def _device(value: object) -> object:
    """`cuda:1` is short for `{kind: cuda, device_id: 1}`."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(auto|cpu|cuda)(?:(?<=cuda):(\d+))?", value.strip().lower())
    if match is None:
        raise ValueError(f"got {value!r}, expected auto, cpu or cuda:N")
    return {"kind": match[1], "device_id": match[2] or 0}


def _budget(text: str) -> str:
    if not parse_share_bytes(text, whole_bytes=1 << 40):
        raise ValueError(f"got {text!r}, expected more than zero")
    return text


def _hyphenated(value: object) -> object:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def _expand_home(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(f"got '{path}', whose home folder is unknown") from None


class DeviceSettings(Settings):
    kind: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    device_id: Natural = 0
    stream_count: Annotated[Count, Field(le=256)] | None = None
    batch_size: Count = 32  # the most rows merged, where no profile bounds them
    kernel_cache_size: Count = 64  # CUDA graphs that have a user-managed context of their own


class ServerConfig(Settings):
    sources: Annotated[tuple[str, ...], OneOrMany] = ()
    models: dict[str, ModelConfig] = Field(default_factory=dict)
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Annotated[Natural, Field(le=65535)] = 8000
    device: Annotated[DeviceSettings, BeforeValidator(_device)] = DeviceSettings()
    backend: (
        Annotated[Literal["onnxruntime", "tensorrt", "tensorrt-lean", "tensorrt-rtx"], AnyCase]
        | None
    ) = None
    strategy: StrategyName = Strategy.USER_MANAGED
    memory_budget: Annotated[str, AfterValidator(_budget)] | None = None
    load: Annotated[Literal["all", "on-demand", "explicit"], BeforeValidator(_hyphenated)] = "all"
    idle_timeout_ns: DurationNs = Field(default=0, alias="idle_timeout")  # 0: none
    max_request_bytes: SizeBytes = Field(default=64 << 20, alias="max_request_size")
    cache_dir: Annotated[Path, AfterValidator(_expand_home)] = Field(
        default_factory=lambda: user_cache_path("trtserve")
    )
    log_format: Annotated[Literal["plain", "json"], AnyCase] = "plain"
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = "info"

    def budget_bytes(self, total_bytes: int, free_bytes: int) -> int:
        if self.memory_budget is None:
            return int(free_bytes * _DEFAULT_BUDGET_SHARE_OF_FREE)
        return parse_share_bytes(self.memory_budget, total_bytes)


def load_server_config(
    path: Path | None, flags: Mapping[str, str | None], environ: Mapping[str, str]
) -> ServerConfig:
    """`flags` has every flag of the command by its name with underscores; None if not given."""
    config = ServerConfig()
    if path:
        config = read_settings(path, ServerConfig)
        config = config.model_copy(update={"cache_dir": path.parent / config.cache_dir})
    for flag, value in flags.items():
        variable = f"TRTSERVE_{flag.upper()}"
        if value is not None:
            config = _override(config, flag, value, origin=f"--{flag.replace('_', '-')}")
        # Kubernetes sets TRTSERVE_PORT=tcp://... for a Service of that name.
        elif (value := environ.get(variable)) and not re.match(r"(tcp|udp|sctp)://", value):
            config = _override(config, flag, value, origin=variable)
    if config.idle_timeout_ns and config.load != "on-demand":
        raise ConfigError("--idle-timeout needs --load on-demand, which brings a model back")
    return config


def _override(config: ServerConfig, flag: str, value: str, origin: str) -> ServerConfig:
    data: dict[str, Any] = (
        {"device": {"stream_count": value}} if flag == "streams" else {flag: value}
    )
    given = validate(data, ServerConfig, lambda _: origin)
    if "device" in data:
        device = given.device.model_dump(exclude_unset=True)
        return config.model_copy(update={"device": config.device.model_copy(update=device)})
    return config.model_copy(update={name: getattr(given, name) for name in given.model_fields_set})
