"""A fleet's arguments, and the config that they give each replica's server."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from trtserve.api.auth.hosts import parse_allowed_hosts
from trtserve.cli.settings import SETTINGS
from trtserve.config.fields import Count, OneOrMany, Settings, suggest
from trtserve.config.files import dotted, validate
from trtserve.config.flags import load_server_config
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError

_FIXED = {"workers": "0", "load": "on-demand"}
_RAYS_OWN = ("host", "port")  # a config may have them, for the plain server that shares it
_LACKING = ("grpc_port", "metrics_port", "tls_cert", "tls_key")


class Fleet(Settings):
    sources: Annotated[tuple[str, ...], OneOrMany] = ()
    config: Path | None = None
    replicas: Count = 2
    gpus: float = Field(default=0, ge=0, allow_inf_nan=False)
    cpus: float = Field(default=1, ge=0, allow_inf_nan=False)

    @property
    def config_path(self) -> Path | None:
        path = self.config or os.environ.get("TRTSERVE_CONFIG")
        return Path(path) if path else None

    def server_config(self, flags: Mapping[str, str]) -> ServerConfig:
        """Returns the config that a server would have in this process's environment."""
        given = {**dict.fromkeys(SETTINGS), **flags, **_FIXED}
        config = load_server_config(self.config_path, given, os.environ)
        if lacking := [key for key in _LACKING if getattr(config, key) is not None]:
            raise ConfigError(f"{lacking[0]}: a fleet has only Ray's HTTP port. Leave it out")
        if config.peers:
            raise ConfigError("peers: Ray finds a fleet's replicas itself. Leave it out")
        if config.allow_client_shm:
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


def read_arguments(args: Mapping[str, Any]) -> tuple[Fleet, dict[str, str]]:
    """Parts the fleet's own arguments from the flags of `trtserve serve`."""
    refused = (*_FIXED, *_RAYS_OWN, *_LACKING)
    choices = [*Fleet.keys(), *(key for key in SETTINGS if key not in refused)]
    for key in args:
        if key in _FIXED:
            raise ConfigError(f"{key}: a replica's is always {_FIXED[key]}. Leave it out")
        if key in _RAYS_OWN:
            raise ConfigError(f"{key}: a replica opens no port. Set it in Serve's `http_options`")
        if key not in (*choices, *_LACKING):
            raise ConfigError(f"{key}: there is no such argument. {suggest(key, choices)}")
    fleet = validate({key: args[key] for key in args if key not in SETTINGS}, Fleet, dotted)
    if fleet.gpus > 1 and fleet.gpus % 1:
        raise ConfigError(f"gpus: got {fleet.gpus}, expected a share of one, or a whole number")
    return fleet, {key: _as_flag(args[key]) for key in SETTINGS if args.get(key) is not None}


def _as_flag(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
