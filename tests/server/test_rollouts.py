"""What is kept for a model, a version or a profile is dropped with it."""

import gc
import shutil
from collections import Counter

import pytest

from tests.support.harness import tensor, write_model
from tests.support.listening import listening
from tests.support.triton_tools import adding, until

X = tensor("x", "FP32", [1, 4], [0, 0, 0, 0])


@pytest.fixture
def folder(tmp_path):
    write_model(tmp_path / "models", "m", adding(1))
    return tmp_path / "models"


def sizes(server):
    """Returns how many series, rows and live objects of the package there are."""
    sizes = {
        "metrics": server.http.get("/metrics").text.count("\n"),
        "index": len(server.http.post("/v2/repository/index").json()),
        "statistics": len(server.http.get("/v2/models/stats").json()["model_stats"]),
        "status": len(server.http.get("/v2/status").json()["models"]),
    }
    gc.collect()
    kinds = (f"{type(each).__module__}.{type(each).__name__}" for each in gc.get_objects())
    packages = tuple(
        f"trtserve.{x}"
        for x in ("repository", "executor", "scheduler", "profiler", "compiler", "memory")
    )
    return Counter(sizes) + Counter(each for each in kinds if each.startswith(packages))


def infer(server, name):
    return server.http.post(f"/v2/models/{name}/infer", json={"inputs": [X]})


def call(server, name, verb):
    server.http.post(f"/v2/repository/models/{name}/{verb}").raise_for_status()


def next_version(server, folder, step):
    write_model(folder, "m", adding(1), version=step + 1)
    shutil.rmtree(folder / "m" / str(step))
    call(server, "m", "load")
    infer(server, "m").raise_for_status()


def next_version_beside_the_old(server, folder, step):
    write_model(folder, "m", adding(1), version=step + 1)
    call(server, "m", "load")
    infer(server, "m").raise_for_status()


def next_broken_version(server, folder, step):
    write_model(folder, "m", adding(1), version=step + 1).write_text("broken")
    assert server.http.post("/v2/repository/models/m/load").status_code == 400
    shutil.rmtree(folder / "m" / str(step + 1))


def next_profile(server, folder, step):
    write_model(folder, "m", adding(1), {"profiles": [{"name": f"p{step}", "dims": {"N": 1}}]})
    call(server, "m", "load")
    infer(server, "m").raise_for_status()


def next_name(server, folder, step):
    write_model(folder, f"m{step}", adding(1))
    call(server, f"m{step}", "load")
    infer(server, f"m{step}").raise_for_status()
    call(server, f"m{step}", "unload")
    shutil.rmtree(folder / f"m{step}")


@pytest.mark.parametrize(
    "roll_out",
    [next_version, next_version_beside_the_old, next_broken_version, next_profile, next_name],
)
def test_rollouts_leave_nothing_behind(folder, roll_out):
    with listening(folder, folder.parent / "cache", triton_metrics="inference") as server:
        for step in range(1, 7):
            roll_out(server, folder, step)
        before = sizes(server)
        for step in range(7, 17):
            roll_out(server, folder, step)
        # The last request's own objects may not have gone yet.
        assert {key: more for key, more in (sizes(server) - before).items() if more > 2} == {}


def test_a_poll_drops_the_series_of_a_deleted_version_and_a_deleted_model(folder):
    write_model(folder, "gone", adding(1))
    with listening(folder, folder.parent / "cache", poll_interval="50ms") as server:
        write_model(folder, "m", adding(2), version=2)
        call(server, "m", "load")
        assert 'model="m",version="1"' in server.http.get("/metrics").text
        shutil.rmtree(folder / "m/1")
        shutil.rmtree(folder / "gone")
        until(lambda: 'version="1"' not in server.http.get("/metrics").text)
        assert "has no available versions" in infer(server, "gone").json()["error"]
        assert "version 1 is not at ready state" in infer(server, "m/versions/1").json()["error"]
