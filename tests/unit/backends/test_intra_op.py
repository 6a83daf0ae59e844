"""A lone run's use of the idle cores: which graphs may, and that the threads rest under load."""

import json
import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest

from tests.support import parallel_operators
from tests.support.harness import parse_model
from tests.support.parallel_operators import BODIES, UNSAFE, model_of
from tests.support.paths import ROOT
from tests.support.triton_tools import until
from trtserve.backends.onnxruntime.environment import environment
from trtserve.backends.onnxruntime.intra_op import OPERATORS, may_use_threads
from trtserve.errors import InvalidRequestError, OutOfMemoryError
from trtserve.host_limits import HostLimits

TABLE = np.random.default_rng(0).standard_normal((768, 768), np.float32) / 32
on_several_cores = pytest.mark.skipif(HostLimits().cores() < 2, reason="needs two cores")


@pytest.fixture
def device():
    return "cpu"


def add_model(host):
    model = parse_model("""g (int64[N, L] x) => (float[N, L, 768] y) {
        rows = Gather(table, x) wide = MatMul(rows, table) y = Softmax(wide)}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(TABLE, "table"))
    host.add("m", model, batching={"enabled": False})


def ask(host, count, seed=0):
    ids = np.random.default_rng(seed).integers(0, 768, (1, count))
    powers = np.exp(TABLE[ids] @ TABLE)
    expected = powers / powers.sum(-1, keepdims=True)
    np.testing.assert_allclose(host.infer("m", x=ids).outputs["y"], expected, rtol=1e-4)


def test_no_listed_operator_allocates_on_another_thread():
    command = [sys.executable, "-m", parallel_operators.__name__]
    found = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    assert found["straying"] == [UNSAFE]
    untried = OPERATORS - set(map(tuple, found["operators"]))
    assert {x for x in untried if platform.machine() == "x86_64" or "nchwc" not in x[0]} == set()
    assert [each for each in BODIES if not may_use_threads(model_of(each).graph)] == []


@pytest.mark.parametrize(
    "body",
    [
        UNSAFE,
        "y = Cast<to=10>(x)",
        "y = Cast<to=8>(x)",
        "y = TopK(x, one)",
        'y = Resize<mode="linear", antialias=1>(p, "", twice)',
        'k = Cast<to=6>(p) y = Resize<mode="linear">(k, "", twice)',
        "y = Div(i, i)",
        "y = Div(i, zero)",
        "s = Shape(x) y = Div(i, s)",
        "k = Pow(i, v) y = Div(k, k)",
        "s = Shape(x) y = ConstantOfShape<value=float16[1] {0}>(s)",
    ],
)
def test_a_graph_that_could_fail_in_a_parallel_loop_gets_one_thread(body):
    assert not may_use_threads(model_of(body).graph)


@on_several_cores
@pytest.mark.parametrize("is_on", [True, False])
def test_a_lone_run_has_help_unless_that_is_off(host, is_on):
    def helpers_s():
        python_ids = {each.native_id for each in threading.enumerate()}
        threads = psutil.Process().threads()
        return sum(x.user_time + x.system_time for x in threads if x.id not in python_ids)

    add_model(host)
    host.start(device={"enable_intra_op_threads": is_on})
    ids, before_s = np.zeros((1, 2048), np.int64), helpers_s()
    for _ in range(30):
        host.infer("m", x=ids)
    assert (helpers_s() - before_s > 0.05) == is_on


@on_several_cores
def test_they_are_held_under_load_and_come_back(host):
    add_model(host)
    host.start()
    threads = environment().threads
    threads.running |= (others := set(range(HostLimits().cores())))
    try:
        until(lambda: ask(host, 64) or threads._held_count == environment().thread_count - 1)
        # Enough to fill a held thread's queue with the pieces that were taken back.
        with ThreadPoolExecutor(2) as callers:
            list(callers.map(lambda seed: ask(host, 64, seed), range(600)))
    finally:
        threads.running -= others
    ask(host, 512)
    until(lambda: not threads._open_count)


@pytest.mark.parametrize(
    "body",
    [
        "s = Add(a, b) n = LayerNormalization(s, v, v)",
        "c = MatMul(b, table) s = Add(a, c) n = LayerNormalization(s, v, v)",
        "n = com.microsoft.SkipLayerNormalization(a, b, v, v)",
    ],
)
def test_an_input_that_alone_is_empty_never_reaches_a_fused_normalisation(host, body):
    model = parse_model(
        f"g (float[N, L, 768] a, float[N, L, 768] b) => (float[N, L, 768] y) {{{body} "
        "y = MatMul(n, table)}"
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    for name, array in {"table": TABLE, "v": TABLE[0]}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    host.add("m", model, batching={"enabled": False})
    host.start()
    whole = np.ones((2, 512, 768), np.float32)
    for empty in (whole[:0], whole[:, :0]):
        with pytest.raises(InvalidRequestError, match="is empty in only some inputs"):
            host.infer("m", a=whole, b=empty)
    assert host.infer("m", a=whole[:0], b=whole[:0]).outputs["y"].shape == (0, 512, 768)


def test_with_them_the_budget_holds_and_a_bad_index_fails_alone(host):
    add_model(host)
    host.start(memory_budget="24MiB")
    for count in (8, 64, 512, 2048):  # each outgrows the block that it is first given
        ask(host, count)
    with pytest.raises(OutOfMemoryError):
        host.infer("m", x=np.zeros((1, 8192), np.int64))
    with pytest.raises(InvalidRequestError, match="out of data bounds"):
        host.infer("m", x=np.arange(2048).reshape(1, -1))
    ask(host, 512)
    assert host.memory().peak_committed_bytes <= 24 << 20
