"""Gathers the server's settings: flags beat TRTSERVE_* variables, the file, and the preset."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trtserve.config.document import KeyPath
from trtserve.config.files import read_settings
from trtserve.config.server import ServerConfig, device_section


def load_server_config(
    path: Path | None,
    flags: Mapping[str, object],
    environ: Mapping[str, str],
    defaults: Mapping[str, object] | None = None,
) -> ServerConfig:
    """Returns the server's config.

    `flags` has every flag of the command by its name with underscores; None if not given.
    `defaults` has the command's own, for the keys that nothing else gives.
    """
    given: dict[str, tuple[object, str]] = {}  # by flag: its value, and where that was written
    for flag, value in flags.items():
        variable = f"TRTSERVE_{flag.upper()}"
        if value is not None:
            given[flag] = value, f"--{flag.replace('_', '-')}"
        # Kubernetes sets TRTSERVE_PORT=tcp://... for a Service of that name.
        elif (value := environ.get(variable)) and not re.match(r"(tcp|udp|sctp)://", value):
            given[flag] = value, variable
    config = read_settings(path, ServerConfig, _overriding(given, defaults or {}))
    # Made absolute, so that what `check` prints means the same wherever it is saved.
    paths: dict[str, object] = {}
    for key, own in config:
        base = path.parent if path and key not in given else Path()
        if isinstance(own, Path) and not own.is_absolute():
            paths[key] = (base / own).absolute()
        elif isinstance(own, tuple) and own and isinstance(own[0], Path):
            paths[key] = tuple((base / each).absolute() for each in own)
    return config.model_copy(update=paths) if paths else config


def _overriding(
    given: Mapping[str, tuple[object, str]], defaults: Mapping[str, object]
) -> Callable[[dict[str, Any]], dict[KeyPath, str]]:
    def override(data: dict[str, Any]) -> dict[KeyPath, str]:
        origins: dict[KeyPath, str] = {}
        for flag, (value, origin) in given.items():
            if flag not in ("device", "streams"):
                data[flag], origins[flag,] = value, origin
                continue
            own = _as_section(value) if flag == "device" else {"stream_count": value}
            section = _as_section(data.get("device") or {})
            if not isinstance(own, dict):
                data["device"], origins["device",] = own, origin
            elif isinstance(section, dict):
                data["device"] = section | own
                origins |= {("device", key): origin for key in own}
        for key, value in defaults.items():
            if isinstance(value, dict):  # the one section that a command has defaults in
                if isinstance(section := _as_section(data.get(key) or {}), dict):
                    data[key] = value | section if section.get("device_id") is None else section
            elif data.get(key) is None:
                data[key] = value
        return origins

    return override


def _as_section(value: object) -> object:
    """Expands `cuda:1` and the like.

    What is wrong stays, for validation to report with the rest.
    """
    try:
        return device_section(value)
    except ValueError:
        return value
