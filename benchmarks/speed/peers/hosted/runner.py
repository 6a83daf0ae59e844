"""Runs the model, in the same way for every peer. This folder runs in the peers' environments."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime


def open_session(path=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    path = path or os.environ["BENCHMARK_MODEL"]
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run_together(session, requests):
    """One call for requests of one row each, and of one shape. Returns each one's `y`."""
    if len(requests) == 1:
        return session.run(None, requests[0])
    feeds = {name: np.concatenate([each[name] for each in requests]) for name in requests[0]}
    return list(session.run(None, feeds)[0][:, None])
