"""How many threads a call should use."""

import math
import os
from contextlib import suppress
from pathlib import Path

_QUOTAS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
_CGROUP = Path("/sys/fs/cgroup")


def thread_count(wanted: int | None) -> int:
    """`wanted`, or what the environment says, or else every core that this process may use."""
    if wanted is None:
        settings = (os.environ.get(name, "") for name in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"))
        wanted = max(next((int(each) for each in settings if each.isdecimal()), _quota()), 1)
    elif isinstance(wanted, bool) or not isinstance(wanted, int) or wanted < 1:
        raise ValueError(f"threads must be a whole number of at least 1, not {wanted!r}")
    return min(wanted, _cores())


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _quota() -> int:
    """How many cores' worth of time a container allows. Idle workers spin, and would use it up."""
    for files in _QUOTAS:
        with suppress(OSError, ValueError):
            time, period = (int(n) for name in files for n in (_CGROUP / name).read_text().split())
            if time > 0:
                return math.ceil(time / period)
    return _cores()
