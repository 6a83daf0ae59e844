"""Knobs, counters, the record of misuses and each thread's stack of contexts."""

import json
import os
import sys
import threading
import traceback
from collections import Counter
from pathlib import Path

KNOBS = {
    "has_driver": True,
    "has_nvml": True,
    "total_bytes": 2 << 30,
    "version": "11.4.0.106",
    "rtx_version": "1.7.1.116",
    "compute_capability": (8, 9),
    "fail_captures": False,
    # An input whose first element has this value faults the device when its run executes.
    "fault_on_value": None,
    "build_delay_s": 0,
    # How ON_PROFILE_CHANGE swaps blocks; also free_then_new, never_shrinks or at_enqueue.
    "switch": "new_then_free",
    "first_enqueue_bytes": 0,
    # These mark the plans that are built while they are set.
    "needs_host_code": False,
    "needs_plugin": None,
    "vectorized": False,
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


class _Stack(list):
    def __del__(self):
        if "pycuda" in self and gpu.watching:
            gpu.misuse("a thread ended with a context pushed, which makes pycuda abort")


class Gpu:
    uuid = bytes(range(16))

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
        self.live_graphs = self.live_contexts = 0
        self.contexts_by_strategy = Counter()  # All that were ever made, by the strategy's name.
        self._threads = threading.local()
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
        """For each context pushed in this thread, the library that pushed it."""
        return vars(self._threads).setdefault("stack", _Stack())

    def push(self, library):
        if not self.primary_refs:
            raise self.misuse("push of a context that was released", 201)
        self.stack.append(library)

    def pop(self, library):
        if self.stack[-1:] != [library]:
            raise self.misuse(f"pop from an empty stack: {library} pushed nothing", 201)
        self.stack.pop()

    def release_primary(self):
        if not self.primary_refs:
            raise self.misuse("the primary context was released twice", 201)
        self.count(primary_refs=-1)

    def need_context(self, call):
        if not self.stack or not self.primary_refs:
            raise self.misuse(f"{call} in a thread with no current context", 201)

    def need_health(self):
        if self.error:
            illegal = "an illegal memory access was encountered"
            raise CudaError(self.error, illegal if self.error == 700 else "the device has failed")


gpu = Gpu()
