"""Builds a plan ahead of time, runs it, and reads what it holds."""

import json
import shutil

from tests.support.harness import run_command
from tests.support.two_layers import (
    SMALL_AND_LARGE,
    assert_right,
    rows,
    two_layers,
)
from trtserve.memory.ledger import Kind

GRAPHS = {"options": {"cuda_graphs": True}, "profiles": SMALL_AND_LARGE}


def prebuild(host, tmp_path, config=None, suffix=".plan", model=None, **build_config):
    """Leaves only the model "m" in the repository: a plan that trtserve has built."""
    host.add("source", model or two_layers(), **{"profiles": SMALL_AND_LARGE} | build_config)
    cache = tmp_path / "first-cache"
    result = run_command("build", host.folder, "--device", "cuda:0", "--cache-dir", cache)
    assert result.returncode == 0, result.stderr
    shutil.rmtree(host.folder / "source")
    path = host.folder / "m" / "1" / f"model{suffix}"
    path.parent.mkdir(parents=True)
    shutil.move(next(cache.rglob("model.plan")), path)
    configure(host, config or {})
    return path


def configure(host, config):
    (host.folder / "m" / "config.yaml").write_text(json.dumps(config))


def allocated_bytes(host):
    """What the ledger holds through our allocator."""
    device = host.memory()
    return device.committed_bytes - device.by_kind[Kind.OVERHEAD]


def repeat(host, name, count, times):
    for seed in range(times):
        assert_right(host.infer(name, x=rows(count, seed)), rows(count, seed))
