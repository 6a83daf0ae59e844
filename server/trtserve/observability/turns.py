"""Lets a report's thread take turns with the threads that serve requests.

A thread that only computes keeps the GIL for 5 ms after another asks for it, and a request asks
again after each of its system calls. So a report that never paused would delay each by tens of ms.
"""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_SHORTEST_S, _LONGEST_S = 0.0003, 0.003
_PAUSE_S = 0.00001  # the kernel makes it longer, which is enough for another thread to wake


class Turns:
    """Those of one report. All its long loops go through `over`."""

    def __init__(self) -> None:
        self._end_s = time.perf_counter() + _SHORTEST_S

    def over(self, items: Iterable[T]) -> Iterator[T]:
        """Yields the items, and pauses between two whenever its turn is over."""
        clock = time.perf_counter
        for item in items:
            if clock() > self._end_s:
                self._pause()
            yield item

    def _pause(self) -> None:
        """The next turn is as long as the others took, so a busy server can't starve it."""
        began_s = time.perf_counter()
        time.sleep(_PAUSE_S)
        now_s = time.perf_counter()
        self._end_s = now_s + min(max(now_s - began_s, _SHORTEST_S), _LONGEST_S)
