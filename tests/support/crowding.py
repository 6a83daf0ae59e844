"""Models with heavy weights, and a neighbour that fills the double's card."""

import numpy as np
import onnx

from tests.support.harness import parse_model

MIB = 1 << 20


def add_heavy(host, *names):
    """Each has 16 MiB of weights, and all share one plan."""
    model = parse_model("g (int64[1] x) => (float[1] y) {y = Gather(table, x)}")
    table = np.arange(4 * MIB, dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    for name in names:
        host.add(name, model)


def ask(host, *names):
    for name in names:
        assert host.infer(name, x=np.int64([7])).outputs["y"].tolist() == [7]


def loaded(host):
    return {name for name, servable in host.repository.servables.items() if servable.copies}


def leave_free(gpu, size_bytes):
    gpu.neighbour_bytes += gpu.cards[0].free_bytes - size_bytes
