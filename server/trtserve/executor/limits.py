"""How much of a device the server may hold."""

from typing import NamedTuple

from trtserve.backends.contract import Backend
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError
from trtserve.memory.budget import PAGE_BYTES
from trtserve.units import format_size, parse_share_bytes


class Limits(NamedTuple):
    budget_bytes: int
    pool_bytes: int | None  # None: what the budget leaves


def limits_of(backend: Backend, config: ServerConfig, first: Backend) -> Limits:
    """Sizes are written for the server's `first` device, so a CPU beside GPUs has them cut down."""
    gauges, pool = backend.gauges(), config.device.memory_pool_size
    is_host = backend.capabilities.device_kind == "cpu"
    budget_bytes = config.budget_bytes(gauges.total_bytes, gauges.free_bytes, is_host=is_host)
    if is_beside := backend.capabilities.device_kind != first.capabilities.device_kind:
        default = config.model_copy(update={"memory_budget": None})
        budget_bytes = min(
            budget_bytes,
            default.budget_bytes(gauges.total_bytes, gauges.free_bytes, is_host=is_host),
        )
    if pool is None:
        return Limits(budget_bytes, None)
    if (pool_bytes := parse_share_bytes(pool, budget_bytes)) > budget_bytes and not is_beside:
        text = (
            f"got {pool}, above the budget of {backend.device.id}, {format_size(budget_bytes)}. "
            "Lower it, or raise --memory-budget"
        )
        raise ConfigError.at((("device", "memory_pool_size"), text))
    return Limits(budget_bytes, max(pool_bytes // PAGE_BYTES, 1) * PAGE_BYTES)
