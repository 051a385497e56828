"""What a rank runs on."""

import functools
import os
import platform
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from codegen.runtime.transport.profile.records import Setup

_CPUS = Path("/sys/devices/system/cpu")


class Place(NamedTuple):
    host: str
    hardware: str


def place(device_type: str) -> Place:
    hardware = processor()
    if device_type == "cuda":
        import torch

        hardware += f", {torch.cuda.get_device_name()}"
    return Place(socket.gethostname(), hardware)


def setup_of(places: Sequence[Place], device_type: str, backend: str) -> Setup:
    """Host names are only counted, so a profile fits every machine that is built alike."""
    hardware = tuple(sorted({member.hardware for member in places}))
    return Setup(hardware, len({member.host for member in places}), device_type, backend, len(places))


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def last_level_cache_bytes(cpus: Path = _CPUS) -> int | None:
    """Of all the host's cores together. None where the system does not say."""
    caches = {
        (int((size.parent / "level").read_text()), (size.parent / "shared_cpu_list").read_text()): size.read_text()
        for size in cpus.glob("cpu[0-9]*/cache/index*/size")
    }
    last = max((level for level, _ in caches), default=None)
    sizes = [int(size.strip().removesuffix("K")) << 10 for (level, _), size in caches.items() if level == last]
    return sum(sizes) or None


@functools.cache
def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().split("\n\n")[0].splitlines() if info.exists() else []
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    # Virtual machines give many generations one name, and Arm gives none.
    numbers = "/".join(fields[key] for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in fields)
    return " ".join(filter(None, (fields.get("model name"), numbers, platform.machine()))) + f", {os.cpu_count()} cores"
