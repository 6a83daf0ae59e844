"""What a process has of the server once it has been forked."""

import socket
from dataclasses import dataclass

from trtserve.api.sockets import Sockets
from trtserve.config.server import ServerConfig
from trtserve.processes.history import History
from trtserve.processes.shared import SharedState


@dataclass(frozen=True)
class Seat:
    number: int
    config: ServerConfig
    shared: SharedState
    history: History
    control: socket.socket  # these two lead to the supervisor
    descriptors: socket.socket
    sockets: Sockets | None = None  # a worker's
    core: socket.socket | None = None  # likewise, unless the core is down

    @property
    def is_core(self) -> bool:
        return self.number == self.shared.core_number
