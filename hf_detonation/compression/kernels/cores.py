"""How many of the machine's cores a process can call its own."""

import os
from contextlib import suppress
from pathlib import Path

# For both versions of cgroups: the files that hold the CPU time which a container may use, and the period for it.
_QUOTAS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def cores_in_node(replica_size: int) -> int:
    """Give this process's share among all that its launcher has started here, or without one among its replica's."""
    return own_cores(int(os.environ.get("LOCAL_WORLD_SIZE", replica_size)))


def own_cores(processes: int, cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Give this process's share, if so many run on its machine. A container often sees far more than it may use."""
    # A launcher may have bound each of its processes to a part of its own cores.
    own = _allowed(os.getpid())
    share = min(own, max(own, _allowed(os.getppid())) / processes)
    for files in _QUOTAS:
        with suppress(OSError, ValueError):  # without a limit, the first number is a word or negative
            quota, period = map(int, " ".join((cgroups / file).read_text() for file in files).split())
            share = min(share, quota / period / processes) if quota > 0 else share
    return max(1, int(share))


def _allowed(process: int) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    try:
        return len(os.sched_getaffinity(process))
    except OSError:  # the parent has ended
        return 0
