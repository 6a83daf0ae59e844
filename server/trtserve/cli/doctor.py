"""`trtserve doctor`: says what is installed, and whether it works here.

Each line is printed as soon as it is known, so that a crash in a library still leaves a report.
"""

import faulthandler
import logging
import platform
import sys
from importlib.metadata import version

from trtserve import __version__
from trtserve.backends.selection import open_backends
from trtserve.backends.tensorrt.inventory import take_inventory, what_is_missing
from trtserve.cli.self_test import run_self_test
from trtserve.config.server import ServerConfig
from trtserve.errors import TrtserveError
from trtserve.units import format_size

_STREAM_COUNT = 3


def doctor(config: ServerConfig) -> bool:
    faulthandler.enable()
    print(f"trtserve {__version__}, Python {platform.python_version()}, {platform.platform()}")
    print("\nInstalled")
    for name in ("numpy", "onnx", "onnxruntime"):
        _print_row(name, version(name))
    for finding in take_inventory():
        _print_row(*finding)

    print("\nTo serve on a GPU", flush=True)
    print(f"    {what_is_missing(config)}.")

    print("\nSelf-test", flush=True)
    try:
        is_sound, scope = _test(config)
    except TrtserveError as error:
        _print_row("FAILED", str(error))
        is_sound, scope = False, ""
    print(f"\n{'All checks passed' if is_sound else 'Not all checks passed'}{scope}.")
    return is_sound


def _test(config: ServerConfig) -> tuple[bool, str]:
    # Why `auto` chose what it did belongs in the report.
    reasons = logging.getLogger("trtserve.backends.selection")
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("    %(message)s"))
    reasons.handlers, reasons.propagate = [handler], False
    reasons.setLevel(logging.INFO)

    device = config.device.model_copy(update={"stream_count": _STREAM_COUNT})
    config = config.model_copy(update={"device": device})
    with open_backends(config, needs_builder=True) as (backend,):
        library, info, gauges = backend.capabilities, backend.device, backend.gauges()
        _print_row("backend", f"{library.name} {library.version}")
        _print_row(
            "device",
            f"{info.id}, {info.name}, {format_size(gauges.free_bytes)} free of "
            f"{format_size(gauges.total_bytes)}, {info.stream_count} streams",
        )
        if ".onnx" not in library.file_suffixes:
            raise TrtserveError(
                "nothing was tested: this backend has no builder to make the test's model with. "
                "Run `trtserve doctor --backend tensorrt` where that is installed"
            )
        verdicts = []
        for check in run_self_test(backend, config):
            verdict = {True: "ok", False: "FAILED", None: "unsure"}[check.has_passed]
            _print_row(check.name, f"{verdict}: {check.detail}")
            verdicts.append(check.has_passed)
    scope = " on the CPU. No GPU was tested" if library.device_kind == "cpu" else f" on {info.id}"
    return False not in verdicts, scope


def _print_row(subject: str, text: str) -> None:
    print(f"    {subject:<19}{text}", flush=True)
