"""Groups of execution contexts, and who may take which."""

from dataclasses import dataclass, field
from operator import attrgetter

from trtserve.backends.contract import Context, Use
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import InputShapes

_SIZE_BYTES = attrgetter("size_bytes")


@dataclass(eq=False)
class Slot:
    """A place for one context. Whoever has taken it from its group may touch it."""

    profile: int
    # Its own block's size on the profile that it starts on. None: it isn't made at load.
    load_block_bytes: int | None
    use: Use
    context: Context | None = None  # None until it is needed
    stream: int | None = None  # of its last run
    shapes: InputShapes | None = None  # likewise, where a change of them is slow

    @property
    def block_bytes(self) -> int:
        return self.context.block_bytes if self.context else 0

    @property
    def held_bytes(self) -> int:
        return sum(map(_SIZE_BYTES, self.context.blocks)) if self.context else 0

    def close(self) -> None:
        if self.context:
            self.context.close()
            self.context, self.stream, self.shapes = None, None, None


@dataclass(eq=False)
class ContextGroup:
    """The contexts that some profiles share. footprint.py says which."""

    strategy: Strategy
    slots: list[Slot]
    keeps_shapes: bool = False  # a context is slow to change its shapes
    idle: list[Slot] = field(init=False)  # the most recently used last

    def __post_init__(self) -> None:
        self.idle = self.slots[::-1]

    def best_idle(self, profile: int, stream: int, shapes: InputShapes) -> Slot | None:
        """One already on the profile, since a switch is slow; else the one unused for longest.

        Of those on it, one that last ran on this stream still has its addresses, and its graph.
        """
        if self.keeps_shapes and (slot := self._best_for_shapes(profile, stream, shapes)):
            return slot
        best = None
        for slot in reversed(self.idle):
            if slot.profile == profile:
                if slot.stream == stream:
                    return slot
                best = best or slot
        return best or next(iter(self.idle), None)

    def _best_for_shapes(self, profile: int, stream: int, shapes: InputShapes) -> Slot | None:
        """One that has these shapes; else the one unused for longest, so the others keep theirs."""
        same = oldest = None
        for slot in reversed(self.idle):
            if slot.profile == profile and slot.context:
                if slot.shapes == shapes:
                    if slot.stream == stream:
                        return slot
                    same = same or slot
                oldest = slot
        return same or oldest
