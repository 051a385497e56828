"""How many of the offloaded experts that a step needs are fetched. See docs/offloading.md."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from codegen.plan.errors import first_line
from codegen.runtime.transport.profile import files, hardware
from codegen.runtime.transport.profile.records import Offload, Setup


@attrs.frozen
class Share:
    """Without a `fraction`, one expert of each layer is fetched. `origin` says where that comes from."""

    fraction: float | None = None
    origin: str = "no profile"

    def of(self, needed: int) -> int:
        """Any share above zero fetches one, or the cache would never fill."""
        if self.fraction is None:
            return min(needed, 1)
        return max(round(self.fraction * needed), min(needed, math.ceil(self.fraction)))

    def __str__(self) -> str:
        if self.fraction is None:
            return f"fetch one expert a layer, and the CPU computes the rest ({self.origin})"
        if self.fraction == 1:
            return f"fetch all needed experts ({self.origin})"
        return f"fetch {self.fraction:.0%} of the needed experts, and the CPU computes the rest ({self.origin})"


def share_of(offload: Offload) -> float:
    return 1.0 if offload.verdict == "offload" else offload.contended.share


def agree_on_share(gather: Callable[[Any], list[Any]], device_type: str, dtype: str) -> Share:
    """The first rank whose file fits decides. `gather` gives every rank's value, so all must call this."""
    setup = hardware.setup_of(gather(hardware.place(device_type)), device_type, "")
    try:
        path = files.default_path()
        own = _measured(files.read(path).offloads, str(path), setup, dtype) if path.exists() else Share()
    except Exception as error:  # whatever it is, the peers are waiting
        own = Share(origin=f"the profile cannot be read: {first_line(error)}")
    shares: list[Share] = gather(own)
    return next((share for share in shares if share.fraction is not None), shares[0])


def _measured(offloads: Sequence[Offload], path: str, setup: Setup, dtype: str) -> Share:
    """Ranks of one host compete for its memory, so the nearest number of them counts."""
    here = [
        each
        for each in offloads
        if (each.setup.hardware, each.setup.device_type) == (setup.hardware, setup.device_type)
    ]
    if not here:
        is_foreign = offloads and all(each.setup.hardware != setup.hardware for each in offloads)
        lack = "is of another machine" if is_foreign else f"has nothing on offloading to {setup.device_type}"
        return Share(origin=f"the profile {path} {lack}")

    def distance(offload: Offload) -> tuple[bool, float]:
        ranks = offload.setup.group_size / offload.setup.hosts
        return offload.dtype != dtype, abs(math.log(ranks * setup.hosts / setup.group_size))

    best = min(reversed(here), key=distance)
    origin = f"verdict {best.verdict}, measured for {best.dtype} on {best.setup.group_size} rank(s) in {path}"
    return Share(share_of(best), origin)
