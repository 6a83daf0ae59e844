"""The `trtserve` command."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from trtserve import __version__
from trtserve.cli import triton
from trtserve.cli.logs import configure_logging
from trtserve.errors import ConfigError, TrtserveError

if TYPE_CHECKING:
    from trtserve.config.server import ServerConfig
    from trtserve.repository.catalog import Catalog

logger = logging.getLogger(__name__)

_INTERRUPTED_STATUS = 128 + signal.SIGINT
_SOURCES = """\
A SOURCE is one of:
  a model repository    REPO/NAME/VERSION/model.onnx, with an optional config.yaml or .pbtxt
  one model's folder    or a flat folder of model files
  a model file          .onnx, .plan or .engine, served under its stem
  a file on the hub     hf://OWNER/REPO[@REVISION]/PATH, served under REPO
  NAME=SOURCE           any one model, under that name
"""
_SERVE_EPILOG = f"""{_SOURCES}
Flags beat TRTSERVE_<FLAG> variables (such as TRTSERVE_MEMORY_BUDGET), which beat the file.

examples:
  trtserve serve engines
  trtserve serve embed=hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx --memory-budget 1GiB
"""
_BUILD_EPILOG = f"""{_SOURCES}
It takes the settings of `serve`, so that one command line or config does for both.

example, which needs no GPU:
  trtserve build engines --backend tensorrt-rtx
"""
_PLAN_EPILOG = f"""{_SOURCES}
It takes the settings of `serve`, and loads each model in turn on the device to measure it.

example:
  trtserve plan engines --memory-budget 512MiB --streams 2
"""
# Each flag's placeholder and help. Values stay text here: config/server.py checks them.
_SETTINGS = {
    "host": ("ADDRESS", "where to listen (default: 127.0.0.1)"),
    "port": ("N", "the HTTP port; 0 picks a free one (default: 8000)"),
    "grpc_port": ("N", "serve gRPC too, on this port"),
    "metrics_port": ("N", "serve /metrics on this port too"),
    "device": ("DEVICE", "cpu, cuda:N, or auto: a GPU if one is usable (default: auto)"),
    "backend": (
        "NAME",
        "onnxruntime, tensorrt, tensorrt-rtx or tensorrt-lean (default: by device)",
    ),
    "preset": (
        "NAME",
        "default, high_performance, memory_optimized or debug: defaults for the other settings",
    ),
    "strategy": (
        "NAME",
        "static, on_profile_change or user_managed: how contexts get their memory, for profiles "
        "and models that name none (default: user_managed)",
    ),
    "memory_budget": (
        "SIZE",
        "the most to hold on the device, such as 2GiB, 2GB or 80%% (default: 90%% of what is free)",
    ),
    "streams": (
        "N",
        "lanes: how many batches run at once (default: 4; on a CPU at most its cores)",
    ),
    "load": (
        "MODE",
        "all: at start-up; on-demand: at the first request, evicting as needed; explicit: at the "
        "load call (default: all)",
    ),
    "exit_on_error": ("BOOL", "false: if a model fails at start-up, the rest serve"),
    "idle_timeout": ("TIME", "with on-demand, unload a model unused for this long, such as 10min"),
    "max_request_size": ("SIZE", "the largest request body (default: 64MiB)"),
    "api_keys": ("FILE", "lines of `infer KEY` or `admin KEY`; all but health then needs one"),
    "allow_remote_admin": ("", "with no keys, take load and unload on any address"),
    "tls_cert": ("FILE", "a PEM certificate chain, for HTTP and gRPC"),
    "tls_key": ("FILE", "its private key"),
    "read_timeout": ("TIME", "the time that a caller has to send a request (default: 60s)"),
    "watchdog": ("TIME", "a longer run ends the server, as a failed device (default: 5min)"),
    "grace_period": ("TIME", "for accepted requests to finish, after SIGTERM (default: 30s)"),
    "cache_dir": ("DIR", "where compiled models are kept (default: the user's cache folder)"),
    "triton_metrics": ("", "export Triton's nv_* metrics too"),
    "log_format": ("FORMAT", "plain or json (default: plain)"),
    "log_level": ("LEVEL", "debug, info, warning or error (default: info)"),
}
_SWITCHES = ("triton_metrics", "allow_remote_admin")
# Those that `trtserve triton` takes too: Triton has no flag for them.
_BESIDE_TRITON = [
    "device",
    "backend",
    "preset",
    "strategy",
    "memory_budget",
    "streams",
    "load",
    "idle_timeout",
    "max_request_size",
    "cache_dir",
    "log_level",
    "api_keys",
    "allow_remote_admin",
    "tls_cert",
    "tls_key",
    "read_timeout",
    "watchdog",
]


def main(argv: Sequence[str] | None = None) -> int:
    # Until a command handles Ctrl-C itself, it just ends the process: KeyboardInterrupt would come
    # out of an import as a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    arguments = _parser().parse_args(argv)
    flags = {name: value for name, value in vars(arguments).items() if name in _SETTINGS}
    configure_logging("plain", "warning")
    try:
        status: int = arguments.run(arguments, flags)
    except TrtserveError as error:
        logger.error("%s", error)
        return error.exit_status
    except BrokenPipeError:  # as into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status


# The commands import their modules late, so that --help answers at once.


def _stop_quietly_until_serving() -> None:
    """Nothing has been accepted yet, and the first process of a container would ignore it."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


def _serve(arguments: argparse.Namespace, flags: dict[str, str | None]) -> int:
    _stop_quietly_until_serving()
    from trtserve.cli.serve import serve

    with _settings("serve", arguments, flags) as (catalog, config):
        serve(catalog, config)
    return 0


def _triton(arguments: argparse.Namespace, flags: dict[str, str | None]) -> int:
    _stop_quietly_until_serving()
    from trtserve.cli.serve import serve

    arguments.sources, settings, defaults, closed_ports, ignored = triton.translate(arguments)
    given = dict.fromkeys(_SETTINGS) | flags | {k: v for k, v in settings.items() if v is not None}
    with _settings("triton", arguments, given, defaults) as (catalog, config):
        if ignored:
            logger.info("these flags have no effect here: %s", ", ".join(ignored))
        serve(catalog, config.model_copy(update=dict.fromkeys(closed_ports)))
    return 0


def _build(arguments: argparse.Namespace, flags: dict[str, str | None]) -> int:
    from trtserve.cli.build import build

    try:
        with _settings("build", arguments, flags) as (catalog, config):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            return build(catalog.read_each(), config, is_forced=arguments.force)
    except KeyboardInterrupt:
        logger.error("interrupted. The models that were finished stay in the cache")
        return _INTERRUPTED_STATUS


@contextmanager
def _settings(
    command: str,
    arguments: argparse.Namespace,
    flags: Mapping[str, object],
    defaults: Mapping[str, object] | None = None,
) -> "Iterator[tuple[Catalog, ServerConfig]]":
    from trtserve.config.files import locating
    from trtserve.config.flags import load_server_config
    from trtserve.repository.catalog import Catalog

    config_path = arguments.config or os.environ.get("TRTSERVE_CONFIG")
    config_path = Path(config_path) if config_path else None
    config = load_server_config(config_path, flags, os.environ, defaults)
    configure_logging(config.log_format, config.log_level)
    if not (arguments.sources or config.sources or config.models):
        verb, what = ("serve", "--model-repository") if command == "triton" else (command, "SOURCE")
        raise ConfigError(
            f"there is nothing to {verb}. Name a {what}: see `trtserve {command} --help`"
        )
    with locating(lambda keys: [(config_path, keys)]):
        yield Catalog(arguments.sources, config, config_path), config


def _plan(arguments: argparse.Namespace, flags: dict[str, str | None]) -> int:
    from trtserve.cli.plan import plan

    with _settings("plan", arguments, flags) as (catalog, config):
        return 0 if plan(catalog.read_all(), config, arguments.json) else 1


def _status(arguments: argparse.Namespace, flags: dict[str, str | None]) -> int:
    from trtserve.cli.status import status

    status(arguments.url, os.environ.get("TRTSERVE_API_KEY"))
    return 0


def _doctor(arguments: argparse.Namespace, flags: dict[str, str | None]) -> int:
    from trtserve.cli.doctor import doctor
    from trtserve.config.flags import load_server_config

    return 0 if doctor(load_server_config(None, flags, os.environ)) else 1


def _check(arguments: argparse.Namespace, flags: dict[str, str | None]) -> int:
    from trtserve.cli.check import check

    return 0 if check(arguments.path, flags, os.environ, arguments.json) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trtserve",
        description="An inference server that schedules device memory.",
        epilog="Exit status: 0 done; 1 the answer is no, or the work failed; 2 bad usage.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"trtserve {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(name: str, text: str, epilog: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=text,
            description=text,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    serve = add_command("serve", "Serve models over HTTP and gRPC.", _SERVE_EPILOG)
    build = add_command("build", "Compile models into the cache ahead of time.", _BUILD_EPILOG)
    build.add_argument("--force", action="store_true", help="build even what is in the cache")
    plan = add_command(
        "plan", "Say whether the models fit, and what each strategy would cost.", _PLAN_EPILOG
    )
    plan.add_argument("--json", action="store_true", help="print only JSON")
    for command, run in ((serve, _serve), (build, _build), (plan, _plan)):
        command.set_defaults(run=run)
        command.add_argument("sources", nargs="*", metavar="SOURCE", help="the models; see below")
        command.add_argument("--config", metavar="FILE", help="a server config, in YAML")
        _add_settings(command, list(_SETTINGS))

    stand_in = add_command(
        "triton", "Serve, with tritonserver's flags and defaults.", triton.EPILOG
    )
    stand_in.set_defaults(run=_triton)
    triton.add_flags(stand_in)
    stand_in.add_argument("--config", metavar="FILE", help="a server config, in YAML")
    _add_settings(stand_in, _BESIDE_TRITON)

    check = add_command(
        "check", "Validate models or a config, and print them as understood.", _SOURCES
    )
    check.set_defaults(run=_check)
    check.add_argument(
        "path", metavar="PATH", help="a SOURCE, a server config, a model config or a config.pbtxt"
    )
    check.add_argument("--json", action="store_true", help="print only JSON")
    _add_settings(check, ["device", "backend", "preset", "cache_dir"])

    doctor = add_command(
        "doctor", "Say what is installed, and test each strategy on this machine's device.", ""
    )
    doctor.set_defaults(run=_doctor)
    _add_settings(doctor, ["device", "backend"])

    status = add_command(
        "status",
        "Show who holds a running server's memory.",
        "If it needs a key, put that in TRTSERVE_API_KEY.",
    )
    status.set_defaults(run=_status)
    status.add_argument("--url", default="http://127.0.0.1:8000", help="(default: %(default)s)")
    return parser


def _add_settings(parser: argparse.ArgumentParser, names: list[str]) -> None:
    for name in names:
        placeholder, text = _SETTINGS[name]
        flag = f"--{name.replace('_', '-')}"
        if name in _SWITCHES:
            parser.add_argument(flag, action="store_const", const="true", help=text)
        else:
            parser.add_argument(flag, metavar=placeholder, help=text)
