"""The `trtserve` command."""

import argparse
import gc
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
from trtserve.cli.client import flags as client_flags
from trtserve.cli.logs import configure_logging, log_last_error, mute_levels
from trtserve.cli.settings import BESIDE_TRITON, SETTINGS, add_settings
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
  a model on the hub    hf://OWNER/REPO[@REVISION], served under REPO; or a folder like it
  a file on the hub     hf://OWNER/REPO[@REVISION]/PATH, served under REPO
  NAME=SOURCE           any one model, under that name
"""
_SERVE_EPILOG = f"""{_SOURCES}
Flags beat TRTSERVE_<FLAG> variables (such as TRTSERVE_MEMORY_BUDGET), which beat the file.

examples:
  trtserve serve engines
  trtserve serve embed=hf://Xenova/all-MiniLM-L6-v2 --memory-budget 1GiB
"""
_BUILD_EPILOG = f"""{_SOURCES}
It takes the settings of `serve`, so that one command line or config does for both.
With TensorRT-RTX installed and no GPU, it builds both for the CPU and for GPUs elsewhere.

examples, which need no GPU:
  trtserve build engines
  trtserve build engines --backend tensorrt-rtx
"""
_PLAN_EPILOG = f"""{_SOURCES}
It takes the settings of `serve`, and loads each model in turn on the device to measure it.

example:
  trtserve plan engines --memory-budget 512MiB --streams 2
"""
_TUNE_EPILOG = f"""{_SOURCES}
It takes the settings of `serve`. The shapes come from --url and --samples. With neither, they come
from the config's `samples`, or else from probing the model. If the server needs a key, put that in
TRTSERVE_API_KEY.

examples:
  trtserve tune models --url http://127.0.0.1:8000 --write
  trtserve tune model.onnx --samples requests.jsonl --backend tensorrt-rtx
"""


def main(argv: Sequence[str] | None = None) -> int:
    # Until a command handles Ctrl-C itself, it just ends the process: KeyboardInterrupt would come
    # out of an import as a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.getpid() == 1:  # the first process of a container ignores what it has no handler for
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: os._exit(128 + number))
    arguments = _parse(argv)
    flags = {name: value for name, value in vars(arguments).items() if name in SETTINGS}
    configure_logging("plain", "warning")
    try:
        status: int = arguments.run(arguments, flags)
    except TrtserveError as error:
        log_last_error(error)
        return error.exit_status
    except BrokenPipeError:  # as into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status


# The commands import their modules late, so that --help answers at once.


def _stop_quietly_until_serving() -> None:
    """Has SIGTERM exit with status 0: nothing has been accepted yet, so it is a clean stop."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


@contextmanager
def _importing_the_server() -> Iterator[None]:
    # The server gives NumPy no linear algebra, and its threads would spin for a while at first.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()  # nearly all that an import makes stays, so collecting would only take time
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _serve(arguments: argparse.Namespace, flags: dict[str, str | None]) -> int:
    _stop_quietly_until_serving()
    with _importing_the_server():
        from trtserve.cli.serve import serve

    with _settings("serve", arguments, flags) as (catalog, config):
        return serve(catalog, config)


def _triton(arguments: argparse.Namespace, flags: dict[str, str | None]) -> int:
    _stop_quietly_until_serving()
    with _importing_the_server():
        from trtserve.cli.serve import serve

    found = triton.translate(arguments)
    arguments.sources, settings = found.repositories, found.settings
    given = dict.fromkeys(SETTINGS) | flags | {k: v for k, v in settings.items() if v is not None}
    with _settings("triton", arguments, given, found.defaults) as (catalog, config):
        mute_levels(found.muted_levels)
        if found.ignored:
            logger.info("these flags have no effect here: %s", ", ".join(found.ignored))
        return serve(catalog, found.finish(config))


def _build(arguments: argparse.Namespace, flags: dict[str, str | None]) -> int:
    from trtserve.cli.build import build_for_each_target

    try:
        with _settings("build", arguments, flags) as (catalog, config):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            return build_for_each_target(catalog.read_each(), config, is_forced=arguments.force)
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
    configure_logging(config.log_format, config.log_level, config.log_file)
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


def _tune(arguments: argparse.Namespace, flags: dict[str, str | None]) -> int:
    from trtserve.cli.endpoint import KEY_VARIABLE, Endpoint
    from trtserve.cli.tune.command import tune

    if named := [each for each in arguments.sources if each.endswith((".pbtxt", ".yaml", ".yml"))]:
        raise ConfigError(
            f"{named[0]} is a config, and tuning needs the model. Name the model's folder: the "
            "profiles go in its config.yaml, which lies over any config.pbtxt"
        )
    url, samples = arguments.url, arguments.samples and Path(arguments.samples)
    endpoint = None if url is None else Endpoint(url, os.environ.get(KEY_VARIABLE))
    with _settings("tune", arguments, flags) as (catalog, config):
        writes, as_json = arguments.write, arguments.json
        is_usable = tune(
            catalog.read_all(), config, endpoint, samples, writes=writes, as_json=as_json
        )
    return 0 if is_usable else 1


def _status(arguments: argparse.Namespace, flags: dict[str, str | None]) -> int:
    from trtserve.cli.status import status

    status(arguments.url, os.environ.get("TRTSERVE_API_KEY"), is_of_replica=arguments.replica)
    return 0


def _infer(arguments: argparse.Namespace, flags: dict[str, str | None]) -> int:
    from trtserve.cli.client.infer import infer

    infer(arguments, os.environ.get("TRTSERVE_API_KEY"))
    return 0


def _bench(arguments: argparse.Namespace, flags: dict[str, str | None]) -> int:
    from trtserve.cli.client.bench import bench

    return 0 if bench(arguments, os.environ.get("TRTSERVE_API_KEY")) else _INTERRUPTED_STATUS


def _doctor(arguments: argparse.Namespace, flags: dict[str, str | None]) -> int:
    from trtserve.cli.doctor import doctor
    from trtserve.config.flags import load_server_config

    return 0 if doctor(load_server_config(None, flags, os.environ)) else 1


def _check(arguments: argparse.Namespace, flags: dict[str, str | None]) -> int:
    from trtserve.cli.check import check

    config_path = Path(arguments.config) if arguments.config else None
    return 0 if check(arguments.path, flags, os.environ, arguments.json, config_path) else 1


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parses the command line.

    Older versions of argparse leave over an INPUT=@FILE that follows a flag.
    """
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if "files" in arguments and not any(each.startswith("-") for each in rest):
        arguments.files += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments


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
    tune = add_command("tune", "Propose profiles and strategies, from traffic.", _TUNE_EPILOG)
    tune.add_argument("--url", help="take the shapes from the server that runs there")
    tune.add_argument("--samples", metavar="FILE", help="take them from JSON Lines or an .npz")
    tune.add_argument("--write", action="store_true", help="edit each model's config.yaml")
    tune.add_argument("--json", action="store_true", help="print only JSON")
    for command, run in ((serve, _serve), (build, _build), (plan, _plan), (tune, _tune)):
        command.set_defaults(run=run)
        command.add_argument("sources", nargs="*", metavar="SOURCE", help="the models; see below")
        command.add_argument("--config", metavar="FILE", help="a server config, in YAML")
        add_settings(command, list(SETTINGS))

    stand_in = add_command(
        "triton", "Serve, with tritonserver's flags and defaults.", triton.EPILOG
    )
    stand_in.set_defaults(run=_triton)
    triton.add_flags(stand_in)
    stand_in.add_argument("--config", metavar="FILE", help="a server config, in YAML")
    add_settings(stand_in, BESIDE_TRITON)

    check = add_command(
        "check", "Validate models or a config, and print them as understood.", _SOURCES
    )
    check.set_defaults(run=_check)
    check.add_argument(
        "path",
        nargs="?",
        metavar="PATH",
        help="a SOURCE, a server config, a model config or a config.pbtxt",
    )
    check.add_argument("--config", metavar="FILE", help="a server config, as `serve` would get it")
    check.add_argument("--json", action="store_true", help="print only JSON")
    add_settings(check, ["device", "backend", "preset", "cache_dir", "max_cache_size"])

    doctor = add_command(
        "doctor", "Say what is installed, and test each strategy on this machine's device.", ""
    )
    doctor.set_defaults(run=_doctor)
    add_settings(doctor, ["device", "backend"])

    status = add_command(
        "status",
        "Show who holds the memory of a running server or fleet, and what has happened lately.",
        "If it needs a key, put that in TRTSERVE_API_KEY.",
    )
    status.set_defaults(run=_status)
    client_flags.add_url(status)
    status.add_argument(
        "--replica", action="store_true", help="show the server at that URL, and not its fleet"
    )

    infer = add_command("infer", "Send one request to a running server.", client_flags.INFER_EPILOG)
    infer.set_defaults(run=_infer)
    client_flags.add_infer_flags(infer)

    bench = add_command(
        "bench", "Measure a running server's throughput and latency.", client_flags.BENCH_EPILOG
    )
    bench.set_defaults(run=_bench)
    client_flags.add_bench_flags(bench)
    return parser
