"""Knobs, counters, the record of misuses and each thread's stack of contexts."""

import json
import os
import sys
import threading
import traceback
from collections import Counter
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

EXCLUSIVE_PROCESS = 3

KNOBS = {
    "has_driver": True,
    "driver_version": 13000,
    "compute_mode": 0,
    "owner_pid": 0,  # In exclusive-process mode, the process that holds a context.
    "mig": False,
    "has_nvml": True,
    "has_managed_memory": True,
    "device_count": 1,
    "devices": [],  # For each in turn, what it has in place of the next three knobs.
    "name": "Fake GPU",
    "total_bytes": 2 << 30,
    "compute_capability": (8, 9),
    "version": "11.4.0.106",
    "rtx_version": "1.7.1.116",
    "noise": True,  # Of rounding, which differs by profile and shape.
    "granule_bytes": 2 << 20,  # The device hands out whole ones.
    # Taken from the device directly, where no allocator sees it.
    "cuda_context_bytes": 32 << 20,
    "engine_overhead_bytes": 1 << 20,
    "context_overhead_bytes": 128 << 10,  # Half of it comes with the first enqueue.
    "graph_overhead_bytes": 64 << 10,
    "neighbour_bytes": 0,  # What another process holds on each device.
    "neighbour_step_bytes": 4
    << 20,  # It takes this much more while each of the first 8 engines loads.
    "enqueue_error": None,  # Every enqueue fails in this way: a key of ENQUEUE_ERRORS.
    "fail_every": 199,  # One enqueue in this many fails, for no reason that lasts.
    "fail_on_value": None,  # So does one whose first input starts with this value.
    "enqueue_needs_bytes": 0,  # An enqueue fails unless the device has this much free.
    "temporary_bytes_per_value": 64,  # Of the outputs of a model whose shapes depend on the data.
    "first_enqueue_s": 0.005,  # Of a context, and again for kernels that RTX has to compile.
    "allocates_on_own_thread": False,  # What a first enqueue keeps.
    "resizes_activations": True,  # Otherwise any shape needs its profile's whole block.
    "refuse_on_value": None,  # Like the next, but the enqueue fails on a shape that the data gave.
    "build_error": None,  # Builds fail with this text.
    "fail_captures": False,
    # An input whose first element has this value faults the device when its run executes.
    "fault_on_value": None,
    "hang_on_value": None,  # Likewise, but its run never ends.
    "freeze_on_value": None,  # Nor then does any Python, as when pycuda frees behind such a run.
    "unwritten_output": None,  # Runs leave the output of this name as they found it.
    "build_delay_s": 0,
    # How ON_PROFILE_CHANGE swaps blocks; also free_then_new, never_shrinks or at_enqueue.
    "switch": "new_then_free",
    "first_enqueue_bytes": 0,
    # These mark the plans that are built while they are set.
    "needs_host_code": False,
    "needs_plugin": None,
    "vectorized": False,
    "output_error": 0,  # Float outputs are off by this share, unless the builder's level is 0.
    "half_error": 0,  # The same, for models that hold FP16 weights.
}


class CudaError(Exception):
    """A driver status other than success. Each library turns it into its own kind of failure."""

    def __init__(self, code, text):
        super().__init__(text)
        self.code = code


class Sealed:
    """Takes no public attribute that its class lacks, like an object of an extension module."""

    def __setattr__(self, name, value):
        if not name.startswith("_") and callable(getattr(type(self), name, callable)):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        super().__setattr__(name, value)


def _whole_granules(size):
    return -(-size // gpu.granule_bytes) * gpu.granule_bytes


class Card:
    """One device. Its ordinal is the machine's, whatever CUDA_VISIBLE_DEVICES says."""

    def __init__(self, ordinal):
        self.ordinal = ordinal
        self.uuid = bytes([ordinal, *range(1, 16)])
        self.uuid_text = f"GPU-{UUID(bytes=self.uuid)}"
        self.primary_refs = self.used_bytes = self.enqueues = 0
        self.outside_bytes = 0
        self._large_bytes = self._small_bytes = 0

    def _knob(self, name):
        own = gpu.devices[self.ordinal] if self.ordinal < len(gpu.devices) else {}
        return own.get(name, getattr(gpu, name))

    name = property(lambda self: self._knob("name"))
    total_bytes = property(lambda self: self._knob("total_bytes"))
    compute_capability = property(lambda self: self._knob("compute_capability"))

    @property
    def process_bytes(self):
        """All that this process takes. `used_bytes` is only what it has asked for."""
        rounded = self._large_bytes + _whole_granules(self._small_bytes)
        return rounded + self.outside_bytes + gpu.cuda_context_bytes * bool(self.primary_refs)

    @property
    def free_bytes(self):
        neighbour = gpu.neighbour_bytes + gpu.neighbour_step_bytes * min(gpu.engine_loads, 8)
        return max(self.total_bytes - neighbour - self.process_bytes, 0)

    def occupy(self, size, sign=1):
        """Small blocks share granules, and a large one has whole granules of its own."""
        with gpu.lock:
            self.count(used_bytes=sign * size)
            if size > gpu.granule_bytes // 2:
                self._large_bytes += sign * _whole_granules(size)
            else:
                self._small_bytes += sign * size

    def need_room(self, size):
        if size <= gpu.granule_bytes // 2:
            size = _whole_granules(self._small_bytes + size) - _whole_granules(self._small_bytes)
        self._need_free(_whole_granules(size))

    def take_outside(self, size):
        """Or gives it back, if negative."""
        with gpu.lock:
            self._need_free(size)
            self.outside_bytes += size

    def _need_free(self, size):
        if size > self.free_bytes:
            gpu.count(out_of_memories=1)
            raise CudaError(2, "out of memory")

    def count(self, **changes):
        """Here and in the totals."""
        with gpu.lock:
            gpu.count(**changes)
            for name, change in changes.items():
                vars(self)[name] += change
            is_exclusive = gpu.compute_mode == EXCLUSIVE_PROCESS
            if "primary_refs" in changes and is_exclusive and not gpu.is_shut_out:
                gpu.owner_pid = os.getpid() if gpu.primary_refs else 0

    def release_primary(self):
        if not self.primary_refs:
            raise gpu.misuse("the primary context was released twice", 201)
        self.count(primary_refs=-1)

    def check_current(self, action):
        """Records the misuse and returns its error, if another device's context is current."""
        if gpu.stack and gpu.card is not self:
            whose = f"of GPU {self.ordinal} while GPU {gpu.card.ordinal} is current"
            return gpu.misuse(f"{action} {whose}", 400)
        return None

    def need_current(self, what):
        if error := self.check_current(f"use of {what}"):
            raise error


class Pushed(NamedTuple):
    library: str
    card: Card


class _Stack(list):
    def __del__(self):
        if any(each.library == "pycuda" for each in self) and gpu.watching:
            gpu.misuse("a thread ended with a context pushed, which makes pycuda abort")


class Gpu:
    """All the devices. Its counters are their totals."""

    def __init__(self):
        self.lock = threading.RLock()
        self.misuses = []
        self.misuse_file = os.environ.get("FAKE_GPU_MISUSES")
        self.error = 0
        self.initialised = self.retired = False
        self.plugins = set()
        self.primary_refs = 0
        self.allocations = self.frees = self.used_bytes = self.peak_bytes = self.pinned_bytes = 0
        self.enqueues = self.captures = self.graph_launches = self.undefined_runs = 0
        self.managed_bytes = self.waits = self.output_allocations = self.downloaded_bytes = 0
        self.engine_loads = self.out_of_memories = self.stalls = self.broken_captures = 0
        self.tried_enqueues = self.failed_enqueues = self.first_enqueues = self.shape_changes = 0
        self.kernel_compiles = 0
        self.specializations = Counter()  # Of all RTX contexts that were ever made, by name.
        self.live_graphs = self.live_contexts = 0
        self.contexts_by_strategy = Counter()  # All that were ever made, by the strategy's name.
        self.calls = Counter()  # Into any of the libraries, by the name that Python calls.
        self.timeline = None
        self.during_capture = None  # Called by an enqueue that is being captured.
        self._threads = threading.local()
        self._cards = {}
        vars(self).update(KNOBS)
        for name, value in json.loads(os.environ.get("FAKE_GPU", "{}")).items():
            setattr(self, name, value)

    def __setattr__(self, name, value):
        if "version" in vars(self) and name not in vars(self):
            raise AttributeError(f"the fake GPU has no knob '{name}'")
        vars(self)[name] = value
        if name in KNOBS and not self.retired:  # Processes started from now on inherit it.
            os.environ["FAKE_GPU"] = json.dumps({knob: getattr(self, knob) for knob in KNOBS})

    def count(self, **changes):
        with self.lock:
            for name, change in changes.items():
                vars(self)[name] += change

    def count_call(self, name):
        with self.lock:
            self.calls[name] += 1

    @property
    def cards(self):
        return [self._cards.setdefault(n, Card(n)) for n in range(self.device_count)]

    @property
    def visible_cards(self):
        """As CUDA numbers them. The list ends at the first entry that names no device."""
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        if listed is None or self.device_count == 1:  # Then it may be meant for real GPUs.
            return self.cards
        by_name = {
            name: each for each in self.cards for name in (str(each.ordinal), each.uuid_text)
        }
        names = takewhile(by_name.__contains__, map(str.strip, listed.split(",")))
        return [by_name[name] for name in names]

    def visible_card(self, ordinal):
        if not 0 <= ordinal < len(cards := self.visible_cards):
            raise CudaError(101, "invalid device ordinal")
        return cards[ordinal]

    @property
    def card(self):
        """This thread's. With no context pushed, the CUDA runtime takes the first that it sees."""
        return self.stack[-1].card if self.stack else self.visible_card(0)

    @property
    def is_shut_out(self):
        """Another process holds the device, in exclusive-process mode."""
        return self.compute_mode == EXCLUSIVE_PROCESS and self.owner_pid not in (0, os.getpid())

    def used_bytes_on(self, ordinal):
        return self.cards[ordinal].used_bytes

    def enqueues_on(self, ordinal):
        return self.cards[ordinal].enqueues

    def fault(self, code=700):
        """From now on the device answers everything with this status."""
        self.error = code

    def misuse(self, text, code=1):
        """Records a broken rule, and returns the error for a caller that has to fail."""
        self.misuses.append(text)
        print(f"GPU MISUSE: {text}\n{''.join(traceback.format_stack()[:-1])}", file=sys.stderr)
        if self.misuse_file:
            with Path(self.misuse_file).open("a") as file:
                print(text, file=file)
        return CudaError(code, text)

    @property
    def watching(self):
        """Destructors that run after the test, or as the interpreter exits, are not judged."""
        return not self.retired and not sys.is_finalizing()

    @property
    def stack(self):
        """The contexts pushed in this thread."""
        return vars(self._threads).setdefault("stack", _Stack())

    def push(self, library, card):
        if not card.primary_refs:
            raise self.misuse("push of a context that was released", 201)
        self.stack.append(Pushed(library, card))

    def pop(self, library):
        if not self.stack or self.stack[-1].library != library:
            raise self.misuse(f"pop from an empty stack: {library} pushed nothing", 201)
        return self.stack.pop().card

    def need_context(self, call):
        if not self.stack or not self.card.primary_refs:
            raise self.misuse(f"{call} in a thread with no current context", 201)

    def need_health(self):
        if self.error:
            illegal = "an illegal memory access was encountered"
            raise CudaError(self.error, illegal if self.error == 700 else "the device has failed")


gpu = Gpu()
