"""ONNX Runtime with no server, knowing every request beforehand: the limit for batching."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.speed.peers.client import whole_passes
from benchmarks.speed.peers.hosted.runner import open_session
from benchmarks.speed.peers.wire import TOLERANCE

THREADS = 2


class Bare:
    """Sorts the requests by length, and pads them into groups of at most `group_tokens`."""

    def __init__(self, workload, group_tokens):
        self._session = open_session(workload.model)
        self._answers = workload.answers
        requests = workload.requests
        lengths = [each["input_ids"].shape[1] for each in requests]
        self._groups = []
        # The longest go first, so that neither thread ends late.
        left = sorted(range(len(requests)), key=lambda index: -lengths[index])
        while left:
            longest = lengths[left[0]]
            rows = max(1, group_tokens // longest)
            members, left = left[:rows], left[rows:]
            feeds = {
                name: np.concatenate([_padded(requests[index][name], longest) for index in members])
                for name in requests[0]
            }
            self._groups.append((members, feeds))

    def check(self, count=None):
        for members, y in self._run(iter(self._groups[::-1][:count])):
            expected = np.concatenate([self._answers[index] for index in members])
            if not np.allclose(y, expected, 0, TOLERANCE):
                sys.exit("padding changed an answer of bare ONNX Runtime")

    def load(self, seconds):
        started_s = time.monotonic()
        results = self._run(whole_passes(self._groups, seconds))
        count = sum(len(members) for members, _ in results)
        return {"requests_per_s": count / (time.monotonic() - started_s)}

    def cpu_s(self):
        """Nothing of it runs between calls."""
        return 0

    def _run(self, groups):
        lock, results = threading.Lock(), []

        def work():
            while True:
                with lock:
                    members, feeds = next(groups, (None, None))
                if members is None:
                    return
                results.append((members, self._session.run(None, feeds)[0]))

        with ThreadPoolExecutor(THREADS) as threads:
            for each in [threads.submit(work) for _ in range(THREADS)]:
                each.result()
        return results


def _padded(array, length):
    return np.pad(array, ((0, 0), (0, length - array.shape[1])))
