"""Who is blamed for a crash, how many workers there are, and that a worker's core lacks nothing."""

import sys

import pytest

from trtserve.config.server import ServerConfig
from trtserve.core.core import Core
from trtserve.crash_marks import Mark
from trtserve.host_limits import HostLimits
from trtserve.processes.count import worker_count
from trtserve.processes.history import CRASH_WINDOW_S, History
from trtserve.processes.remote_core import RemoteCore


def set_aside(crashes, step_s=1):
    history = History()
    return [history.note_crash(*each, index * step_s)[1] for index, each in enumerate(crashes)]


def test_the_thread_that_crashed_names_the_model():
    marks = [Mark(1, 0, "new"), Mark(2, 1000, "old")]
    assert set_aside([(marks, 2)] * 3) == [None, None, "old"]


def test_a_busy_model_is_not_blamed_for_one_that_never_finishes_a_run():
    busy, bad = Mark(1, 5000, "busy"), Mark(2, 0, "bad")
    assert set_aside([([busy, bad], None)] * 3 + [([busy], None)]) == [None, None, "bad", None]


def test_crashes_far_apart_or_in_different_models_set_none_aside():
    assert not any(set_aside([([Mark(1, 0, "m")], 1)] * 9, CRASH_WINDOW_S * 0.6))
    assert not any(set_aside([([Mark(1, 0, name)], 1) for name in "abcabc"]))
    assert not any(set_aside([([], None)] * 9))


@pytest.mark.parametrize(
    ("cores", "settings", "count"),
    [
        (16, {"device": "cpu"}, 0),
        (3, {"device": "cuda:0"}, 0),
        (4, {"device": "cuda:0", "workers": "auto"}, 2),
        (64, {"backend": "tensorrt"}, 8),
        (64, {"device": "cuda:0", "workers": 0}, 0),
        (1, {"device": "cpu", "workers": 3}, 3),
    ],
)
def test_the_count_of_workers(monkeypatch, cores, settings, count):
    monkeypatch.setattr(HostLimits, "cores", lambda _: cores)
    assert worker_count(ServerConfig.model_validate(settings)) == count


@pytest.mark.parametrize("device", ["double"])
def test_auto_finds_a_gpu_without_opening_it_here(monkeypatch, host, gpu):
    monkeypatch.setattr(HostLimits, "cores", lambda _: 8)
    assert worker_count(ServerConfig()) == 4
    assert "cuda.bindings.driver" not in sys.modules


def test_every_method_of_the_core_has_its_twin_or_needs_none():
    only_in_its_own_process = {
        "expire",
        "delay",
        "record_step",
        "record_ensemble_run",
        "record_times",
    }
    need_no_models = {"require_load_calls", "public_text"}
    missing = {name for name in vars(Core) if name[0] != "_"} - set(vars(RemoteCore))
    assert missing == only_in_its_own_process | need_no_models
