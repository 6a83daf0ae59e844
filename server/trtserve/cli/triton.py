"""`trtserve triton`: the one place where `tritonserver`'s flags become our settings."""

import argparse
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from trtserve.cli.triton_internals import BOOLEANS, add_internal_flags, translate_internals
from trtserve.errors import ConfigError

if TYPE_CHECKING:
    from trtserve.config.server import ServerConfig

EPILOG = """\
Of Triton's other flags, those that only tune it are accepted, and listed in one line of the log.
The rest work or are refused, as --backend-config does for each setting: see
docs/reference/triton.md.
Flags beat the variables of `trtserve serve`, then the --config file, then Triton's defaults.

example:
  trtserve triton --model-repository=/models --model-control-mode=poll --memory-budget 8GiB
"""
# Where Triton's defaults differ from ours.
_DEFAULTS: dict[str, object] = {
    "host": "0.0.0.0",
    "grpc_port": 8001,
    "metrics_port": 8002,
    "allow_load_calls": False,
    "exit_on_error": "preloaded",
    "strict_readiness": True,
    "open_cpu": True,
    "triton_auto_complete": True,
    "triton_metrics": True,
    "device": {"enable_multi_gpu": True},
}
_POLL_S = 15
_LOG_FORMATS = {"default": "plain", "iso8601": "plain", "plain": "plain", "json": "json"}

# By flag, after `--grpc-`: the field of `GrpcSettings`. Triton's times are in milliseconds.
_GRPC_NUMBERS = {
    "max-connection-age": "max_connection_age_ns",
    "max-connection-age-grace": "max_connection_age_grace_ns",
    "keepalive-time": "keepalive_time_ns",
    "keepalive-timeout": "keepalive_timeout_ns",
    "http2-min-recv-ping-interval-without-data": "min_ping_interval_ns",
    "http2-max-pings-without-data": "max_pings_without_data",
    "http2-max-ping-strikes": "max_ping_strikes",
}
# Triton takes any request that gRPC can carry. Here that is cut down to a share of the memory that
# the process may use: a smaller one for HTTP, since JSON takes several times its size to parse.
_MAX_INT32 = (1 << 31) - 1
_HTTP_SHARE, _GRPC_SHARE = 1 / 32, 1 / 16


class Translation(NamedTuple):
    repositories: list[str]
    settings: dict[str, object]  # by key of the server config; None where no flag gives it
    defaults: dict[str, object]
    closed_ports: list[str]  # keys that are to be left unset, whatever gives them
    ignored: list[str]
    grpc: dict[str, object]  # by field of that section, whose other fields stay as they are
    device: dict[str, object]  # likewise
    muted_levels: list[int]

    def finish(self, config: "ServerConfig") -> "ServerConfig":
        """Makes the changes that depend on what the variables and the file have given."""
        from trtserve.host_limits import usable_memory_bytes

        def largest_bytes(share: float) -> int:
            share_bytes = min(int(usable_memory_bytes() * share) >> 20 << 20, _MAX_INT32)
            return max(share_bytes, config.max_request_bytes)

        update: dict[str, object] = dict.fromkeys(self.closed_ports)
        grpc = dict(self.grpc)
        is_limited = "max_request_bytes" in config.model_fields_set
        if not is_limited:
            update["max_request_bytes"] = largest_bytes(_HTTP_SHARE)
        # Our own `max_request_size` bounds both protocols, but --http-max-input-size only HTTP.
        is_grpc_limited = is_limited and self.settings["max_request_size"] is None
        if not (is_grpc_limited or config.grpc.max_request_bytes):
            grpc["max_request_bytes"] = largest_bytes(_GRPC_SHARE)
        update["grpc"] = config.grpc.model_copy(update=grpc)
        update["device"] = config.device.model_copy(update=self.device)
        return config.model_copy(update=update)


def _boolean(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected true or false")
    return BOOLEANS[text.lower()]


def _number(least: int, most: int = 1 << 62) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
            limits = f"from {least} to {most}" if most < 1 << 62 else f"of {least} or more"
            raise argparse.ArgumentTypeError(f"got {text!r}, expected a whole number {limits}")
        return int(text)

    return parse


def _header_pattern(text: str) -> str:
    from trtserve.config.fields import header_pattern

    try:
        header_pattern(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _verbosity(text: str) -> int:
    return int(BOOLEANS[text.lower()]) if text.lower() in BOOLEANS else _number(0)(text)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add, port = parser.add_argument_group("Triton's flags").add_argument, _number(0, 65535)
    # The last is the abbreviation that NVIDIA's own scripts use.
    names = "--model-repository", "--model-store", "--model-repo"
    add(*names, action="append", metavar="DIR", help="may be repeated")
    add(
        "--model-control-mode",
        type=str.lower,
        choices=("none", "poll", "explicit"),
        help="(default: none)",
    )
    add("--repository-poll-secs", type=_number(0), metavar="N", help=f"(default: {_POLL_S})")
    add(
        "--load-model", action="append", metavar="NAME", help="with explicit, at start-up; * is all"
    )
    add("--model-config-name", metavar="NAME", help="read configs/NAME.pbtxt, where there is one")
    for name, default in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
        address = "the HTTP address" if name == "metrics" else "0.0.0.0"
        add(f"--{name}-address", metavar="ADDRESS", help=f"(default: {address})")
        add(
            f"--{name}-port",
            dest=f"triton_{name}_port",
            type=port,
            metavar="N",
            help=f"(default: {default})",
        )
    switches = "allow-http allow-grpc allow-metrics allow-gpu-metrics allow-cpu-metrics"
    for name in f"{switches} exit-on-error strict-readiness log-info log-warning log-error".split():
        add(
            f"--{name}",
            dest=f"triton_{name.replace('-', '_')}",
            type=_boolean,
            metavar="BOOL",
            help="(default: true)",
        )
    add(
        "--http-max-input-size",
        type=_number(1),
        metavar="BYTES",
        help="(default: 1/32 of the memory, up to 2 GiB)",
    )
    for name in ("http", "grpc"):
        add(
            f"--{name}-header-forward-pattern",
            type=_header_pattern,
            metavar="REGEX",
            help="the headers that Python models get as request parameters",
        )
    add(
        "--allow-client-shm",
        dest="triton_allow_client_shm",
        type=_boolean,
        metavar="BOOL",
        help="system shared memory, for callers who may load (default: false)",
    )
    add("--grpc-use-ssl", type=_boolean, metavar="BOOL", help="(default: false)")
    add("--grpc-use-ssl-mutual", type=_boolean, metavar="BOOL", help="(default: false)")
    for name in ("server-cert", "server-key", "root-cert"):
        add(f"--grpc-{name}", metavar="FILE", help="in PEM")
    add("--exit-timeout-secs", type=_number(0), metavar="N", help="(default: 30)")
    add("--log-verbose", type=_verbosity, metavar="N", help="1 or more logs at the debug level")
    add(
        "--log-format",
        dest="triton_log_format",
        type=str.lower,
        choices=_LOG_FORMATS,
        metavar="FORMAT",
        help="json, or else plain",
    )
    add("--log-file", dest="triton_log_file", metavar="FILE", help="append the log to this file")
    add("--id", metavar="NAME", help="the name in the server's metadata (default: trtserve)")
    add(
        "--disable-auto-complete-config",
        action="store_true",
        help="a model's folder must have a config file",
    )
    add("--strict-model-config", type=_boolean, metavar="BOOL", help="the same")
    for name in ("reuse-http-port", "reuse-grpc-port"):
        add(f"--{name}", type=_boolean, metavar="BOOL", help="(default: false)")
    for name, key in _GRPC_NUMBERS.items():
        add(f"--grpc-{name}", type=_number(0, _MAX_INT32), metavar="MS" if "_ns" in key else "N")
    add("--grpc-keepalive-permit-without-calls", type=_boolean, metavar="BOOL")
    add(
        "--grpc-infer-response-compression-level",
        type=str.lower,
        choices=("none", "low", "medium", "high"),
    )
    add_internal_flags(parser)


def translate(given: argparse.Namespace) -> Translation:
    internals = translate_internals(given)
    if given.triton_allow_http is False and given.triton_allow_grpc is False:
        raise ConfigError(
            "--allow-http and --allow-grpc are both false, so nothing could be served"
        )
    if "memory_budget" in internals.settings and getattr(given, "memory_budget", None):
        raise ConfigError("--model-load-gpu-limit and --memory-budget set one limit. Give one")
    settings = (
        _loading(given)
        | _tls(given)
        | internals.settings
        | {
            "host": given.http_address,
            "port": given.triton_http_port,
            "allow_http": given.triton_allow_http,
            "grpc_host": given.grpc_address,
            "grpc_port": given.triton_grpc_port,
            "metrics_host": given.metrics_address,
            "metrics_port": given.triton_metrics_port,
            "triton_metrics": _metric_groups(given),
            "triton_config_name": given.model_config_name,
            "exit_on_error": given.triton_exit_on_error and "preloaded",
            "strict_readiness": given.triton_strict_readiness,
            "grace_period": None
            if given.exit_timeout_secs is None
            else f"{given.exit_timeout_secs}s",
            "max_request_size": given.http_max_input_size,
            "reuse_port": given.reuse_http_port,
            "allow_client_shm": given.triton_allow_client_shm,
            "header_forward_pattern": given.http_header_forward_pattern,
            "server_name": given.id,
            "triton_require_config": given.disable_auto_complete_config
            or given.strict_model_config,
            "log_file": given.triton_log_file or None,
            "log_level": _log_level(given),
            "log_format": _LOG_FORMATS.get(given.triton_log_format),
        }
    )
    allowed = {"grpc_port": given.triton_allow_grpc, "metrics_port": given.triton_allow_metrics}
    levels = {
        logging.INFO: given.triton_log_info,
        logging.WARNING: given.triton_log_warning,
        logging.ERROR: given.triton_log_error,
    }
    return Translation(
        given.model_repository or [],
        settings,
        # Triton's gRPC doesn't follow --http-address. It does follow our own `host`.
        _DEFAULTS | ({"grpc_host": _DEFAULTS["host"]} if given.http_address else {}),
        [key for key, is_allowed in allowed.items() if is_allowed is False],
        internals.ignored,
        _grpc(given),
        internals.device,
        [level for level, is_on in levels.items() if is_on is False],
    )


def _grpc(given: argparse.Namespace) -> dict[str, object]:
    fields: dict[str, object] = {
        "reuse_port": given.reuse_grpc_port,
        "header_forward_pattern": given.grpc_header_forward_pattern,
        "compression": given.grpc_infer_response_compression_level,
        "keepalive_permit_without_calls": given.grpc_keepalive_permit_without_calls,
    }
    for name, key in _GRPC_NUMBERS.items():
        if (number := getattr(given, f"grpc_{name.replace('-', '_')}")) is not None:
            fields[key] = number * 10**6 if key.endswith("_ns") else number
    return {key: value for key, value in fields.items() if value is not None}


def _loading(given: argparse.Namespace) -> dict[str, object]:
    mode, poll_s = given.model_control_mode, given.repository_poll_secs
    if given.load_model and mode != "explicit":
        raise ConfigError("--load-model needs --model-control-mode=explicit")
    if mode is None:
        return {}
    if mode == "explicit":
        # With our own --load on-demand, the rest load at their first request.
        calls = {"allow_load_calls": True, "allow_remote_admin": True}
        return {"load": given.load or mode, "preload": given.load_model, "poll_interval": 0} | calls
    poll_s = (_POLL_S if poll_s is None else poll_s) if mode == "poll" else 0
    return {"poll_interval": f"{poll_s}s", "allow_load_calls": False}


def _tls(given: argparse.Namespace) -> dict[str, object]:
    if not (given.grpc_use_ssl or given.grpc_use_ssl_mutual):
        return {}
    if not given.grpc_server_cert or (given.grpc_use_ssl_mutual and not given.grpc_root_cert):
        raise ConfigError("--grpc-use-ssl needs --grpc-server-cert, and if mutual --grpc-root-cert")
    if given.tls_cert:
        raise ConfigError("--grpc-use-ssl is for gRPC only, and --tls-cert for HTTP too. Give one")
    return {
        "tls_cert": given.grpc_server_cert,
        "tls_key": given.grpc_server_key,
        "tls_client_ca": given.grpc_root_cert if given.grpc_use_ssl_mutual else None,
        "tls_grpc_only": True,
    }


def _metric_groups(given: argparse.Namespace) -> list[str] | None:
    allowed = {
        "inference": None,
        "gpu": given.triton_allow_gpu_metrics,
        "cpu": given.triton_allow_cpu_metrics,
    }
    if given.triton_allow_metrics is False:
        return []
    return (
        [key for key, on in allowed.items() if on is not False]
        if False in allowed.values()
        else None
    )


def _log_level(given: argparse.Namespace) -> str | None:
    if given.log_verbose:
        return "debug"
    if given.triton_log_info is False:
        return "error" if given.triton_log_warning is False else "warning"
    return None
