"""One process that the supervisor has forked, as the supervisor sees it, and how it has ended."""

import os
import re
import signal
from dataclasses import dataclass
from typing import NamedTuple

from trtserve.processes.link import Descriptors, Link
from trtserve.processes.regions import RegionLoans

_MAX_STACKS_BYTES = 1 << 16
_FROM_OUTSIDE = signal.SIGKILL, signal.SIGTERM, signal.SIGHUP


class End(NamedTuple):
    text: str  # which names the process
    status: int  # negative for a signal. 0 too if it was killed only to stop the server.
    stacks: str  # of its threads, if it crashed
    is_from_outside: bool  # so that no model is to blame

    @property
    def thread_id(self) -> int | None:
        """The thread that crashed."""
        found = re.search(r"Current thread (0x[0-9a-f]+)", self.stacks)
        return int(found[1], 16) if found else None


@dataclass
class Forked:
    name: str
    process_id: int
    link: Link
    descriptors: Descriptors
    loans: RegionLoans
    stacks: int  # a file in memory, where it writes its threads' stacks if it crashes
    link_count: int  # of a worker: the connections to a core that it has been given
    beat: int = 0
    still_s: float = 0  # for how long that has stayed the same
    killed_for: str | None = None

    def kill(self, cause: str) -> None:
        """With an empty cause, its end is no failure."""
        self.killed_for = cause
        os.kill(self.process_id, signal.SIGKILL)

    def bury(self, status: int) -> End:
        """Takes its last messages, and lets go of all that it had."""
        self.link.drain()
        self.loans.release_all()
        stacks = os.pread(self.stacks, _MAX_STACKS_BYTES, 0).decode(errors="replace").strip()
        self.close()
        if self.killed_for:
            return End(f"{self.name} was killed, since {self.killed_for}", status, stacks, False)
        if status < 0 and self.killed_for is None:
            text = f"{self.name} was ended by a signal ({signal.strsignal(-status)})"
            return End(text, status, stacks, -status in _FROM_OUTSIDE)
        return End(f"{self.name} exited with status {status}", max(status, 0), stacks, False)

    def close(self) -> None:
        """Closes its descriptors and tells no one, so another fork may do it with its copies."""
        self.link.channel.close()
        self.descriptors.socket.close()
        os.close(self.stacks)
