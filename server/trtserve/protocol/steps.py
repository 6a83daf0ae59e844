"""Long work as a generator that yields before each short step, so an event loop can do it.

A thread wouldn't do: a JSON parser holds the GIL for as long as it runs.
"""

from collections.abc import Generator, Iterator
from typing import TypeVar

from trtserve.spec.tensors import Array

T = TypeVar("T")
Steps = Generator[None, None, T]

# Each takes a few milliseconds at the most.
STEP_BYTES = 1 << 16  # of JSON, or of strings
STEP_NUMBERS = 1 << 14
STEP_STRINGS = 1 << 11


def finish(steps: Steps[T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result


def runs_of_strings(flat: Array) -> Iterator[Array]:
    """Splits strings into runs: each is one step's work, or one string longer than STEP_BYTES."""
    start = size_bytes = 0
    for index, element in enumerate(flat):
        size_bytes += len(element)
        if index > start and (size_bytes > STEP_BYTES or index - start == STEP_STRINGS):
            yield flat[start:index]
            start, size_bytes = index, len(element)
    if len(flat):
        yield flat[start:]
