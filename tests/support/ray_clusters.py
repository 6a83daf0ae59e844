"""Starts Ray so that it reaches nothing, and nothing reaches it."""

import os
import re
from contextlib import contextmanager

import psutil

from tests.support.paths import ROOT

# Flags of `unshare`: a network that has only loopback, and process ids that all end with the first.
ISOLATED = ["--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def interfaces():
    return [name for name, stats in psutil.net_if_stats().items() if stats.isup]


@contextmanager
def local_cluster(folder, **variables):
    """Yields Ray's context. It changes this process's environment, and `folder` is its home."""
    if interfaces() != ["lo"]:
        raise RuntimeError("this network has more than loopback, so Ray isn't started")
    # Without this file Ray asks the clouds' metadata addresses, even with usage reporting off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    for name in [x for x in os.environ if x.startswith("RAY_") or x.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ |= {
        "HOME": str(folder),
        "RAY_TMPDIR": str(folder),
        **dict(re.findall(r"^export (\w+)=(.*)", (ROOT / "deploy/ray/safe.env").read_text(), re.M)),
        "RAY_worker_niceness": "0",  # or beside busy processes its workers would hardly run
        **variables,
    }
    import ray

    # Unlike `ray start`, this doesn't report that reporting is off.
    cluster = ray.init(
        address="local",
        num_cpus=1,
        num_gpus=0,
        resources={"TPU": 0},  # or it would ask a metadata address about any that it finds
        include_dashboard=False,
        object_store_memory=100 << 20,
    )
    try:
        yield cluster
    finally:
        ray.shutdown()
