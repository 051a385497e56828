"""An expert layer whose weights are in host memory: fetch them to the device, or run them on the CPU?"""

import itertools
import random
from collections.abc import Callable

import torch

from codegen.bench.compute import streamed_bytes, streaming
from codegen.bench.passes import Passes
from codegen.bench.timing import Side, clock_for
from codegen.runtime.transport.profile.records import Pair

_HOST = torch.device("cpu")
_CHOSEN = 4  # experts that one step gathers
_PASS_SECONDS = 0.1


def measure_offload(
    passes: Passes, expert_bytes: int, device: torch.device, dtype: torch.dtype, start: Callable[[], object]
) -> tuple[Pair, Pair | None]:
    """Alone and contended. All ranks measure at once, since those of a host share its memory."""
    count = max(2 * _CHOSEN, -(-streamed_bytes(_HOST) // expert_bytes))
    experts = torch.empty(count, expert_bytes // dtype.itemsize, dtype=dtype, pin_memory=device.type == "cuda")
    scattered = itertools.cycle(random.Random(0).sample(experts.fill_(0.01).unbind(), count))
    slots = torch.empty(_CHOSEN, experts.shape[1], dtype=dtype, device=device).unbind()

    def gather() -> None:
        for slot in slots:
            slot.copy_(next(scattered), non_blocking=True)

    link, compute = Side(gather, _CHOSEN * slots[0].nbytes, clock_for(device), start), streaming(_HOST, dtype, start)
    return Pair(*passes.alone([link, compute], _PASS_SECONDS)), passes.contended([link], compute)[0]
