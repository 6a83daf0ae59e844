"""Device and pinned memory. Device addresses are made up and never reused."""

from typing import NamedTuple

import numpy as np

from fake_gpu import streams
from fake_gpu.device import CudaError, gpu

GARBAGE = 0xCD
DEVICE_BASE = 1 << 60  # No host pointer is this high.
_live = {}
_next_address = DEVICE_BASE + 512


class Block:
    managed, resident = False, True

    def __init__(self, address, data):
        self.address, self.data, self.size, self.freed = address, data, data.size, False
        self.pinned, self.card = address < DEVICE_BASE, gpu.card
        # Device bytes are stored masked, so untouched pages read as garbage and cost no RAM.
        self.mask = np.uint8(0 if self.pinned else GARBAGE)
        _live[address] = self

    def free(self):
        if self.freed:
            raise gpu.misuse("memory was freed twice")
        self.card.check_current("freeing memory")
        streams.forbid_in_capture("freeing memory")
        streams.check_idle(Span(self, 0, self.size), "pinned" if self.pinned else "device")
        streams.break_captures()
        streams.wait_for_device(self.card)
        self.freed = True
        del _live[self.address]
        if self.pinned:
            self.data[:] = GARBAGE
            gpu.count(pinned_bytes=-self.size)
        else:
            self.data = None
            gpu.count(frees=1, managed_bytes=-self.size * self.managed)
            self.card.occupy(self.size * self.resident, -1)

    def touch(self):
        """Managed memory takes room on the device only from its first use."""
        with gpu.lock:
            if not self.resident:
                self.resident = True
                _occupy(self.card, self.size)
                if self.card.used_bytes > self.card.total_bytes:
                    gpu.misuse("managed memory was oversubscribed")


class Span(NamedTuple):
    block: Block
    start: int
    stop: int

    def overlaps(self, other):
        shared = max(self.start, other.start) < min(self.stop, other.stop)
        return shared and self.block is other.block

    def read(self):
        self.block.touch()
        return self.block.data[self.start : self.stop] ^ self.block.mask

    def write(self, data):
        self.block.touch()
        self.block.data[self.start : self.stop] = data ^ self.block.mask


def _occupy(card, size):
    card.occupy(size)
    gpu.peak_bytes = max(gpu.peak_bytes, gpu.used_bytes)


def allocate(size, managed=False):
    global _next_address
    gpu.need_health()
    streams.forbid_in_capture("allocating memory")
    if size <= 0:
        raise CudaError(1, "invalid argument")
    with gpu.lock:
        if not managed:
            gpu.card.need_room(size)
        address = _next_address
        _next_address += (size // 1024 + 2) * 1024  # Aligned to 512 bytes and no better.
        gpu.count(allocations=1, managed_bytes=size * managed)
        _occupy(gpu.card, 0 if managed else size)
    block = Block(address, np.zeros(size, np.uint8))
    block.managed, block.resident = managed, not managed
    return block


def allocate_pinned(size):
    gpu.need_health()
    streams.forbid_in_capture("allocating memory")
    padded = np.full(size + 512, GARBAGE, np.uint8)
    skip = -padded.ctypes.data % 512
    gpu.count(pinned_bytes=size)
    return Block(padded.ctypes.data + skip, padded[skip : skip + size])


def find(address, size, what, pinned=False):
    """The live memory at an address. Anything else there is a misuse."""
    for block in list(_live.values()):
        start = address - block.address
        if block.pinned == pinned and 0 <= start < block.size:
            if start + size > block.size:
                raise gpu.misuse(f"{what} is out of bounds: {start}+{size} of {block.size} bytes")
            block.card.need_current(what)
            return Span(block, start, start + size)
    raise gpu.misuse(f"{what} is not in live {'pinned' if pinned else 'device'} memory")
