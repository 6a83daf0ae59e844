"""How much of a GPU the automatic profiles of one model may take."""

import sys
from dataclasses import dataclass

from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.spec.profiles import Strategy

# What one run may take: of the room beside all the weights that stay, and of the whole budget.
_SHARE_OF_ROOM_ALONE = 0.8
_SHARE_OF_ROOM = 0.5
_SHARE_OF_BUDGET = 0.25


@dataclass(frozen=True)
class Room:
    """A device, as one model finds it.

    It follows from the settings and the files, and not from what is loaded just now. So `plan`,
    `build` and each start come to the same profiles.
    """

    budget_bytes: int | None = None  # None: unknown, as when building for a GPU elsewhere
    pool_bytes: int | None = None
    others_bytes: int = 0  # the weights of the models that can't be evicted
    model_count: int = 1  # that are to be loaded at once, with this one

    def free_bytes(self, weights_bytes: int) -> int:
        return (self.budget_bytes or sys.maxsize) - self.others_bytes - weights_bytes

    def max_run_bytes(
        self, weights_bytes: int, config: ModelConfig, server: ServerConfig, *, is_told: bool
    ) -> int:
        """Returns the limit on a run. `is_told`: its config names shapes that it must serve."""
        free_bytes = self.free_bytes(weights_bytes)
        most_bytes = free_bytes * _SHARE_OF_ROOM_ALONE
        if forced_strategy(config, server) in (None, Strategy.USER_MANAGED):
            limit_bytes = self.pool_bytes or most_bytes
        else:  # each context keeps such a block, and the other models' may too
            block_count = config.contexts or server.device.stream_count
            limit_bytes = most_bytes / (self.model_count * block_count + 1)
        if self.model_count > 1 and not is_told:
            of_budget = (self.budget_bytes or sys.maxsize) * _SHARE_OF_BUDGET
            most_bytes = min(free_bytes * _SHARE_OF_ROOM, of_budget)
        return max(int(min(most_bytes, limit_bytes)), 1)


def forced_strategy(config: ModelConfig, server: ServerConfig) -> Strategy | None:
    """Returns the strategy that the user has chosen for all of a model's profiles, if any."""
    is_chosen = "strategy" in server.model_fields_set or server.strategy != Strategy.USER_MANAGED
    return config.strategy or (server.strategy if is_chosen else None)
