"""`trtserve triton`: the one place where `tritonserver`'s flags become our settings."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

from trtserve.errors import ConfigError

EPILOG = """\
Triton's other flags only tune it. They are accepted, and listed in one line of the log.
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

_TUNING_SWITCHES = ("disable-auto-complete-config",)
_TUNING = """
    allow-client-shm backend-config backend-directory buffer-manager-thread-count cache-config
    cache-directory cuda-memory-pool-byte-size cuda-virtual-address-size enable-peer-access
    grpc-header-forward-pattern grpc-http2-max-ping-strikes grpc-http2-max-pings-without-data
    grpc-http2-min-recv-ping-interval-without-data grpc-infer-allocation-pool-size
    grpc-infer-response-compression-level grpc-infer-thread-count
    grpc-keepalive-permit-without-calls grpc-keepalive-time grpc-keepalive-timeout
    grpc-max-connection-age grpc-max-connection-age-grace grpc-max-response-pool-size host-policy
    http-header-forward-pattern http-thread-count id log-error log-file metrics-config
    metrics-interval-ms min-supported-compute-capability model-load-gpu-limit model-load-retry-count
    model-load-thread-count model-namespacing pinned-memory-pool-byte-size rate-limit
    rate-limit-resource repoagent-directory response-cache-byte-size reuse-grpc-port reuse-http-port
    sagemaker-address sagemaker-port sagemaker-safe-port-range sagemaker-thread-count
    strict-model-config trace-config trace-count trace-file trace-level trace-log-frequency
    trace-rate vertex-ai-default-model vertex-ai-port vertex-ai-thread-count
""".split()  # noqa: SIM905
# Passing over one of these would leave a server open, or a platform without its routes.
_REFUSED = {
    "allow-sagemaker": "SageMaker's routes aren't served",
    "allow-vertex-ai": "Vertex AI's routes aren't served",
    "http-restricted-api": "use --api-keys",
    "grpc-restricted-protocol": "use --api-keys",
}
_BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


class Translation(NamedTuple):
    repositories: list[str]
    settings: dict[str, object]  # by key of the server config; None where no flag gives it
    defaults: dict[str, object]
    closed_ports: list[str]  # keys that are to be left unset, whatever gives them
    ignored: list[str]


def _boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected true or false")
    return _BOOLEANS[text.lower()]


def _number(least: int, most: int = 1 << 62) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
            limits = f"from {least} to {most}" if most < 1 << 62 else f"of {least} or more"
            raise argparse.ArgumentTypeError(f"got {text!r}, expected a whole number {limits}")
        return int(text)

    return parse


def _verbosity(text: str) -> int:
    return int(_BOOLEANS[text.lower()]) if text.lower() in _BOOLEANS else _number(0)(text)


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
    for name in f"{switches} exit-on-error strict-readiness log-info log-warning".split():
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
        help="for gRPC too (default: 64 MiB)",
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
    for name in (*_TUNING, *_REFUSED):
        add(f"--{name}", action="append", help=argparse.SUPPRESS)
    for name in _TUNING_SWITCHES:
        add(f"--{name}", action="store_true", help=argparse.SUPPRESS)


def translate(given: argparse.Namespace) -> Translation:
    def values(flag: str) -> list[str]:
        return getattr(given, flag.replace("-", "_")) or []

    for flag, reason in _REFUSED.items():
        if any(_BOOLEANS.get(value.lower(), True) for value in values(flag)):
            raise ConfigError(f"--{flag} can't be honoured: {reason}")
    if given.triton_allow_http is False and given.triton_allow_grpc is False:
        raise ConfigError(
            "--allow-http and --allow-grpc are both false, so nothing could be served"
        )
    settings = (
        _loading(given)
        | _tls(given)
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
            "log_level": _log_level(given),
            "log_format": _LOG_FORMATS.get(given.triton_log_format),
        }
    )
    allowed = {"grpc_port": given.triton_allow_grpc, "metrics_port": given.triton_allow_metrics}
    return Translation(
        given.model_repository or [],
        settings,
        # Triton's gRPC doesn't follow --http-address. It does follow our own `host`.
        _DEFAULTS | ({"grpc_host": _DEFAULTS["host"]} if given.http_address else {}),
        [key for key, is_allowed in allowed.items() if is_allowed is False],
        [f"--{flag}" for flag in (*_TUNING, *_TUNING_SWITCHES) if values(flag)],
    )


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
