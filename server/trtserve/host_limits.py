"""Finds how much memory and how many cores this process may use, in a container or outside one."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil


def usable_memory_bytes() -> int:
    """Returns the lowest memory limit of this process's cgroups, or else the machine's memory."""
    return HostLimits().total_and_free_bytes()[0]


def free_memory_bytes() -> int:
    """Returns how much more this process and its children can take now without being killed."""
    return HostLimits().total_and_free_bytes()[1]


class HostLimits:
    """The machine's size, cut down by the affinity mask and by cgroups, v1 or v2."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._folders = {name: list(self._cgroups(name)) for name in ("cpu", "memory")}

    def cores(self) -> int:
        cores = os.cpu_count() or 1
        if sys.platform == "linux":
            cores = len(os.sched_getaffinity(0))
        for folder in self._folders["cpu"]:
            share = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            if len(share) == 2:  # otherwise the quota is "max" or -1
                cores = min(cores, math.ceil(share[0] / share[1]))
        return cores

    def total_and_free_bytes(self) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        total_bytes, free_bytes = memory.total, memory.available
        for folder in self._folders["memory"]:
            words = _text(folder / "memory.stat").split()
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=False))
            # Past memory.high a process is stalled, which is no better than being killed.
            limits = _numbers(folder, "memory.max", "memory.high", "memory.limit_in_bytes")
            if "hierarchical_memory_limit" in stat:  # v1 gives it for groups that are out of sight
                limits.append(stat["hierarchical_memory_limit"])
            # The cgroup's usage counter includes file cache, which the kernel gives up.
            held = ("anon", "shmem") if "anon" in stat else ("total_rss", "total_shmem")
            used_bytes = sum(stat.get(name, 0) for name in held)
            for limit_bytes in limits:
                total_bytes = min(total_bytes, limit_bytes)
                free_bytes = min(free_bytes, max(limit_bytes - used_bytes, 0))
        return total_bytes, free_bytes

    def _cgroups(self, controller: str) -> Iterator[Path]:
        """Yields this process's cgroup and those above it, since a limit on any of them binds."""
        for line in _text(self._root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            top, mount_point = self._mount(controllers)
            group = PurePosixPath(path)
            group = group.relative_to(top if group.is_relative_to(top) else "/")
            for each in (group, *group.parents):
                yield self._root / mount_point.lstrip("/") / each

    def _mount(self, controllers: str) -> tuple[str, str]:
        """Returns the group at the top of a hierarchy's mount, and where it is mounted.

        A container often has only its own part of the hierarchy. v2's has no controller's name.
        """
        found = "/", f"/sys/fs/cgroup/{controllers}"
        for line in _text(self._root / "proc/self/mountinfo").splitlines():
            fields = line.split(" ")
            kind, options = fields[-3], set(fields[-1].split(","))
            is_v1 = kind == "cgroup" and options >= set(controllers.split(","))
            if is_v1 if controllers else kind == "cgroup2":
                found = fields[3], fields[4]
                if fields[4].startswith("/sys/fs/cgroup"):
                    break
        return found


def _numbers(folder: Path, *names: str) -> list[int]:
    return [int(word) for name in names for word in _text(folder / name).split() if word.isdigit()]


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
