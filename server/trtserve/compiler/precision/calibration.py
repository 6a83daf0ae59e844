"""Takes calibration statistics: how large a model's inner tensors get on its samples."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from onnx import helper

from trtserve.spec.tensors import Array


class Statistics(NamedTuple):
    """A tensor's values on the samples: the largest magnitude, and the root mean square."""

    peak: float
    rms: float


def open_session(
    model: onnx.ModelProto, scratch: Path, options: onnxruntime.SessionOptions
) -> onnxruntime.InferenceSession:
    path = scratch / "session.onnx"
    onnx.save(model, path)
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    # Sums, and so scales, mustn't depend on the number of cores.
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(
        path, options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
    )


def measure_statistics(
    model: onnx.ModelProto,
    names: Sequence[str],
    samples: Sequence[Mapping[str, Array]],
    scratch: Path,
) -> dict[str, Statistics]:
    """Runs the samples, and returns the statistics of each named fp32 tensor."""
    if not names:
        return {}
    graph = model.graph
    node_count, output_count = len(graph.node), len(graph.output)
    # Reducing inside the graph saves holding every tensor at once.
    for name in names:
        graph.node.extend(
            [
                helper.make_node("Abs", [name], [f"{name}#abs"]),
                helper.make_node("ReduceMax", [f"{name}#abs"], [f"{name}#peak"]),
                helper.make_node("ReduceSumSquare", [name], [f"{name}#squares"]),
                helper.make_node("Size", [name], [f"{name}#size"]),
            ]
        )
    probes = [f"{name}#{kind}" for name in names for kind in ("peak", "squares", "size")]
    graph.output.extend(onnx.ValueInfoProto(name=probe) for probe in probes)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = open_session(model, scratch, options)
    del graph.node[node_count:], graph.output[output_count:]

    runs = [[each.max(initial=0) for each in session.run(probes, dict(feed))] for feed in samples]
    peaks, squares, sizes = np.array(runs, np.float64).reshape(len(samples), -1, 3).T
    rms = np.sqrt(squares.sum(axis=1) / np.maximum(sizes.sum(axis=1), 1))
    return dict(zip(names, map(Statistics, peaks.max(axis=1).tolist(), rms.tolist()), strict=True))
