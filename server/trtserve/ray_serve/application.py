"""Describes the fleet to Ray Serve: one deployment, with a request router of its own."""

from collections.abc import Mapping
from typing import Any

from ray import serve

from trtserve.ray_serve.arguments import read_arguments
from trtserve.ray_serve.replica import Server
from trtserve.ray_serve.roster import MAX_CALLS
from trtserve.ray_serve.router import FrontRouter

_REPORT_S = 0.5
_EXIT_S = 4.0  # for Ray to see that the requests have ended, and for the server to close


def build_application(args: Mapping[str, Any]) -> serve.Application:
    fleet, flags = read_arguments(args)
    config = fleet.server_config(flags)
    stop_s = (config.shutdown_delay_ns + config.grace_period_ns) / 1e9 + _EXIT_S
    deployment = serve.deployment(
        num_replicas=fleet.replicas,
        ray_actor_options={"num_cpus": fleet.cpus, "num_gpus": fleet.gpus},
        max_ongoing_requests=MAX_CALLS,  # at Ray's default of 5, no batch could be larger
        health_check_period_s=2,
        graceful_shutdown_timeout_s=stop_s,
        logging_config={"enable_access_log": False},
        request_router_config={
            "request_router_class": FrontRouter,
            "request_routing_stats_period_s": _REPORT_S,
        },
    )
    return deployment(Server).bind(fleet, flags)
