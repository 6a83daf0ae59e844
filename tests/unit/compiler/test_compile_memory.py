"""Compiles, conversions and checks are stopped at the budget, and before the host runs out."""

import logging
import os
from contextlib import nullcontext

import numpy as np
import onnx
import pytest

from tests.support.harness import parse_model, run_command
from trtserve import child_memory
from trtserve.backends.onnx.file import read_onnx_file
from trtserve.child import call_in_child
from trtserve.child_memory import Allowance
from trtserve.errors import OutOfMemoryError, UnsupportedModelError
from trtserve.units import parse_share_bytes

MIB = 1 << 20


@pytest.fixture
def device():
    return "cpu"


def folding_to(count, mib_each):
    """A file of a few hundred bytes, with that many constants of that size."""
    makes = (f"w{i} = ConstantOfShape<value=float[1] {{{i + 2}}}>(size)" for i in range(count))
    uses = (f"y{i} = Gather(w{i}, x)" for i in range(count))
    total = f"y = Sum({', '.join(f'y{i}' for i in range(count))})"
    head = f"g (int64[1] x) => (float[1] y) <int64[1] size = {{{mib_each * MIB // 4}}}>"
    return f"{head} {{{' '.join([*makes, *uses, total])}}}"


def stopped_at_bytes(message):
    size = message.partition("was stopped at ")[2].partition(". ")[0].partition(",")[0]
    return parse_share_bytes(size.replace(" ", ""), 0)


@pytest.mark.parametrize(("precision", "most_mib"), [("native", 400), ("fp16", 500)])
def test_constants_that_fold_to_gigabytes(host, precision, most_mib):
    host.add("m", folding_to(4, 512), precision=precision)
    with pytest.raises(OutOfMemoryError, match=r"memory budget of 100(\.0)? MiB") as caught:
        host.start(memory_budget="100MiB")
    assert stopped_at_bytes(str(caught.value)) < most_mib * MIB


def test_constants_that_outgrow_the_estimate_and_fit(host):
    host.add("m", folding_to(2, 48))
    host.start(memory_budget="500MiB")
    assert host.infer("m", x=np.array([7])).outputs["y"] == 5
    assert host.memory("m").weights_bytes > 96 * MIB


def test_build_stops_at_what_could_never_be_loaded(host):
    result = run_command("build", host.add("m", folding_to(4, 512)), "--memory-budget", "20MiB")
    assert (result.returncode, "Raise --memory-budget" in result.stderr) == (1, True)
    assert stopped_at_bytes(result.stderr) < 400 * MIB


def test_sparse_weights_are_charged_as_a_session_holds_them(host):
    model = parse_model("g (int64[1] x) => (float[1] y) {y = Gather(w, x)}")
    values = onnx.numpy_helper.from_array(np.ones(1, np.float32), "w")
    indices = onnx.numpy_helper.from_array(np.array([7]))
    model.graph.sparse_initializer.append(
        onnx.helper.make_sparse_tensor(values, indices, [4 * MIB])
    )
    host.add("m", model)
    assert host.start().infer("m", x=np.array([7])).outputs["y"] == 1
    assert host.memory("m").weights_bytes > 16 * MIB
    with pytest.raises(OutOfMemoryError, match="of weights"):
        host.start(memory_budget="8MiB")


@pytest.mark.parametrize("last_calls", ["Neg", "local.f0"])
def test_local_functions_that_multiply_or_never_end(host, last_calls):
    calls = [f"local.f{depth}" for depth in range(1, 40)] + [last_calls]
    functions = (
        f'<domain: "local", opset_import: ["": 21, "local": 1]> f{depth} (x) => (y) '
        f"{{t = {call}(x) y = {call}(t)}}"
        for depth, call in enumerate(calls)
    )
    graph = f"g (float[1] x) => (float[1] y) {{y = local.f0(x)}} {' '.join(functions)}"
    with pytest.raises(UnsupportedModelError, match="expand to more than 1,000,000 nodes"):
        read_onnx_file(host.add("m", graph))


def test_a_child_is_stopped_before_the_host_runs_out(monkeypatch):
    free = iter(range(100 * MIB, 0, -20 * MIB))
    monkeypatch.setattr(child_memory, "free_memory_bytes", lambda: next(free))
    with pytest.raises(OutOfMemoryError, match=r"filling was stopped .* has no more memory"):
        call_in_child("os:urandom", 1 << 30, activity="filling")


def test_a_child_goes_on_once_it_has_been_granted_more():
    asked = []

    def make_room(least_bytes, takes_more):
        asked.append(least_bytes)
        return nullcontext(least_bytes)

    allowance = Allowance(make_room, MIB, 0)
    assert len(call_in_child("os:urandom", 32 * MIB, activity="", allowance=allowance)) == 32 * MIB
    assert asked[0] == MIB
    assert asked[-1] > 32 * MIB


def test_a_childs_log_lines_arrive_at_the_parents_level(caplog):
    caplog.set_level(logging.INFO, "trtserve")
    call_in_child("trtserve.locks:logger.info", "from the child", activity="")
    (record,) = caplog.records
    assert (record.message, record.process != os.getpid()) == ("from the child", True)
