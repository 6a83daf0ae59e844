"""Compiles, conversions and checks are stopped at the budget, and before the host runs out."""

import logging
import os
from contextlib import nullcontext

import numpy as np
import pytest

from harness import run_command
from trtserve import child_memory
from trtserve.child import call_in_child
from trtserve.child_memory import Allowance
from trtserve.errors import OutOfMemoryError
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


def test_a_child_is_stopped_before_the_host_runs_out(monkeypatch):
    free = iter(range(100 * MIB, 0, -20 * MIB))
    monkeypatch.setattr(child_memory, "free_memory_bytes", lambda: next(free))
    with pytest.raises(OutOfMemoryError, match=r"filling was stopped .* has no more memory"):
        call_in_child("os:urandom", 1 << 30, activity="filling")


def test_a_child_goes_on_once_it_has_been_granted_more():
    asked = []
    allowance = Allowance(lambda size_bytes: nullcontext(asked.append(size_bytes)), MIB, 0)
    assert len(call_in_child("os:urandom", 32 * MIB, activity="", allowance=allowance)) == 32 * MIB
    assert asked[0] == MIB
    assert sum(asked) > 32 * MIB


def test_a_childs_log_lines_arrive_at_the_parents_level(caplog):
    caplog.set_level(logging.INFO, "trtserve")
    call_in_child("trtserve.locks:logger.info", "from the child", activity="")
    (record,) = caplog.records
    assert (record.message, record.process != os.getpid()) == ("from the child", True)
