"""What Linux says about this host: its identity, its processes and its cores."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist


def identity() -> tuple[str, str, int]:
    """Equal for two processes when they run as one user, and share their process ids and their network."""
    namespaces = " ".join(os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net"))
    return Path("/proc/sys/kernel/random/boot_id").read_text(), namespaces, os.geteuid()


def start_time(pid: int) -> int | None:
    """When a live process started, which tells it from a later one with its id. None if it is dead."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] in (b"Z", b"X") else int(fields[19])


def cpu_quota(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> float:
    """The cores' worth of time that this process's cgroup and its ancestors allow."""
    quota = math.inf
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # cgroup v1, v2
        own = Path(path.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # no limit reads "max" or -1
                text = " ".join((root / controllers / folder / name).read_text() for name in files)
                allowed, period = map(int, text.split())
                if allowed > 0:
                    quota = min(quota, allowed / period)
    return quota


def ranks_on_host() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or dist.get_world_size())


def every_rank_has_a_core(affinities: Sequence[set[int]], quota: float, ranks_on_host: int) -> bool:
    """`affinities` are those of one group, and `ranks_on_host` counts other groups too. Errs towards no."""
    taken: set[int] = set()
    for cores in sorted(affinities, key=len):
        if cores <= taken:
            return False
        taken.add(min(cores - taken))
    reachable = len(set().union(*affinities))
    pinned = reachable == sum(map(len, affinities))  # then other groups presumably have other cores
    return min(quota, (os.cpu_count() or 1) if pinned else reachable) >= ranks_on_host
