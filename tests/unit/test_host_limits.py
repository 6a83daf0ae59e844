"""The memory that the process may use, as cgroups of each kind give it."""

import psutil
import pytest

from trtserve.host_limits import HostLimits

V1 = "40 36 0:36 {} /sys/fs/cgroup/memory rw,relatime - cgroup cgroup rw,memory"
V2 = "46 36 0:42 {} {} rw,relatime shared:9 - cgroup2 cgroup2 rw,nsdelegate"
CGROUPS = {
    "v2, limited above the process's own group": {
        "proc/self/cgroup": "0::/pod/server",
        "proc/self/mountinfo": V2.format("/", "/sys/fs/cgroup"),
        "sys/fs/cgroup/pod/server/memory.max": "max",
        "sys/fs/cgroup/pod/memory.max": "5000",
        "sys/fs/cgroup/pod/memory.stat": "anon 700\nfile 3000\nshmem 300",
    },
    "v2, throttled, and mounted elsewhere": {
        "proc/self/cgroup": "0::/",
        "proc/self/mountinfo": V2.format("/", "/cgroup2"),
        "cgroup2/memory.max": "9000",
        "cgroup2/memory.high": "5000",
        "cgroup2/memory.stat": "anon 1000",
    },
    "v1, nested in a container that sees only its own part": {
        "proc/self/cgroup": "4:memory:/docker/abc/server\n1:name=systemd:/docker/abc",
        "proc/self/mountinfo": V1.format("/docker/abc"),
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000",
        "sys/fs/cgroup/memory/server/memory.limit_in_bytes": "5000",
        "sys/fs/cgroup/memory/server/memory.stat": "total_cache 3000\ntotal_rss 1000",
    },
    "v1, limited by a group that is out of sight": {
        "proc/self/cgroup": "4:memory:/pod/abc",
        "proc/self/mountinfo": V1.format("/pod/abc"),
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712",
        "sys/fs/cgroup/memory/memory.stat": "hierarchical_memory_limit 5000\ntotal_rss 1000",
    },
}


@pytest.mark.parametrize("files", CGROUPS.values(), ids=CGROUPS)
def test_the_lowest_limit_binds(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert HostLimits(tmp_path).total_and_free_bytes() == (5000, 4000)


def test_with_no_cgroup_it_is_the_machines_memory(tmp_path):
    assert HostLimits(tmp_path).total_and_free_bytes()[0] == psutil.virtual_memory().total
