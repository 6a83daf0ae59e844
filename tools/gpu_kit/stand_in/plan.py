"""The stand-in's plan file, the answers that one must give, and the stand-in's counters."""

import json
import os
import threading
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

MIB = 1 << 20
COUNTS_VARIABLE = "STAND_IN_COUNTS"


@dataclass(frozen=True)
class Plan:
    """Its input `x` is INT32 [rows, length], and `y` is that times a factor that the seed gives."""

    seed: int
    # Each has the min, opt and max shapes of x.
    profiles: tuple = (((1, 1), (4, 16), (32, 64)), ((1, 65), (2, 128), (8, 1024)))
    weights_bytes: int = 8 * MIB
    width: int = 64  # activations for each element of x
    rest_us: int = 200  # a run occupies its stream for at least this long
    # y is flat, and only for each x above 1. Like a detector, it finds nothing in made-up input.
    is_selective: bool = False
    hidden_bytes: int = 0  # taken straight from the driver, as a library's kernels are

    @classmethod
    def parse(cls, content):
        return cls(**json.loads(bytes(content)))

    def write(self, repository, name, **config):
        folder = repository / name
        (folder / "1").mkdir(parents=True)
        (folder / "1/model.plan").write_text(json.dumps(asdict(self)))
        (folder / "config.yaml").write_text(json.dumps(config))

    @property
    def stride(self):
        return self.weights_bytes // 4 // self.width

    def activation_bytes(self, shape):
        return shape[0] * shape[1] * self.width * 4

    def answer(self, x):
        factor = (self.seed * 7919 + np.arange(self.width) ** 2 + 1).sum()
        y = (x * factor).astype(np.int32)
        return y[x > 1] if self.is_selective else y


class Counts:
    """What the stand-in has done in a server, in a file that another process can read."""

    NAMES = ("contexts", "enqueues", "captures")

    def __init__(self, path=None):
        """By default the file is the one that the environment names, if any."""
        path, self._lock = path or os.environ.get(COUNTS_VARIABLE), threading.Lock()
        self._values = np.zeros(len(self.NAMES), np.int64)
        if path:
            if not Path(path).exists():
                self._values.tofile(path)
            self._values = np.memmap(path, np.int64)

    def add(self, name):
        with self._lock:
            self._values[self.NAMES.index(name)] += 1

    def read(self):
        return dict(zip(self.NAMES, self._values.tolist(), strict=True))
