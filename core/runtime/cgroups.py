"""The limits that Linux control groups put on this process, as containers, systemd and Slurm set them.

A group's limit binds all the groups below it. Slurm sets it on the job, and runs the process two levels down,
so every ancestor is read. Where there are no control groups, there are no limits.
"""

import math
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The entries of memory.stat, in v2 and in v1, that the kernel cannot reclaim as it can the page cache.
_HELD = ("anon", "shmem"), ("total_rss", "total_shmem")


def memory_left() -> float:
    """Bytes that can still be allocated before the tightest limit is met."""
    left = math.inf
    for group in _groups("memory"):
        for file, held in zip(("memory.max", "memory.limit_in_bytes"), _HELD):
            if (limit := _read(group / file)).isdecimal():  # or else "max"
                words = _read(group / "memory.stat").split()
                used = sum(int(count) for name, count in zip(words[::2], words[1::2]) if name in held)
                left = min(left, max(0, int(limit) - used))
    return left


def cpu_quota() -> float:
    """How many cores' worth of time the tightest quota allows."""
    cores = math.inf
    for group in _groups("cpu"):
        both = _read(group / "cpu.max").split()
        quota, period = both[:2] or (_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us"))
        if quota.isdecimal():  # or else "max" or -1
            cores = min(cores, int(quota) / int(period))
    return cores


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and its ancestors. A container may have only the topmost."""
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # v2 has one hierarchy, and names no controller
            mount, group = MOUNT / controller if controllers else MOUNT, Path(name.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="surrogateescape").strip()
    except OSError:
        return ""
