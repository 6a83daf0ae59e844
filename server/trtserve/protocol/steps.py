"""Long work as a generator that yields before each short step, so an event loop can do it.

A thread wouldn't do: a JSON parser holds the GIL for as long as it runs.
"""

from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]

# Each takes a few milliseconds at the most.
STEP_BYTES = 1 << 16  # of JSON
STEP_NUMBERS = 1 << 14
STEP_STRINGS = 1 << 11


def finish(steps: Steps[T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result
