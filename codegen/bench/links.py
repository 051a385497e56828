"""The link side: every algorithm of a transport, over a range of sizes."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from codegen.bench.compute import filled
from codegen.bench.passes import Passes
from codegen.bench.timing import Side, clock_for
from codegen.runtime.transport.base import Transport, dtype_name
from codegen.runtime.transport.profile.decisions import BySize, Decisions, Overlap, size_text
from codegen.runtime.transport.profile.records import Sample
from codegen.runtime.transport.selection import Build
from codegen.runtime.transport.tensors import even_sizes


def message_sizes(largest: int) -> list[int]:
    """1 KiB, 4 KiB, 16 KiB and so on. Neighbours confirm each other, so they lie at least twofold apart."""
    return [*(1 << power for power in range(10, largest.bit_length() - 1, 2)), largest]


def forced(build: Build, dtype: torch.dtype, collective: str, algorithm: str) -> Transport:
    """The transport as a profile that chose this algorithm for all sizes would make it."""
    return build({dtype_name(dtype): Decisions({collective: BySize((algorithm,))}, BySize((Overlap(),)))})


def measure_links(
    passes: Passes, build: Build, compute: Side, largest: int, like: torch.Tensor, progress: Callable[[str], object]
) -> Iterator[Sample]:
    """`like` is one element, on the device and in the dtype to measure."""
    plain, clock, dtype = build({}), clock_for(like.device), like.dtype
    start = partial(plain.all_reduce.run, like)
    for collective, offer in plain.offers.items():
        if collective == "send_receive" and plain.all_reduce.group_size == 1:
            continue
        transports = [forced(build, dtype, collective, algorithm) for algorithm in offer.algorithms]
        for size in message_sizes(largest // dtype.itemsize * dtype.itemsize):
            progress(f"{plain.all_reduce.transport} {collective}, {size_text(size)}")
            tensor = filled((size // dtype.itemsize,), dtype, like.device)
            sides = [Side(_call(transport, collective, tensor), size, clock, start) for transport in transports]
            results = zip(offer.algorithms, passes.alone(sides), passes.contended(sides, compute), strict=True)
            yield from (Sample(collective, algorithm, size, rate, pair) for algorithm, rate, pair in results)


def _call(transport: Transport, collective: str, full: torch.Tensor) -> Callable[[], object]:
    rank, size = transport.rank, transport.all_reduce.group_size
    sizes = even_sizes(len(full), size)
    arguments = {
        "all_reduce": (full,),
        "all_gather": (full[: sizes[rank]], 0, sizes),
        "reduce_scatter": (full, 0, sizes),
        "all_to_all": (full, [sizes] * size),
        "broadcast": (full, 0),
        "send_receive": ({(rank + 1) % size: full}, {(rank - 1) % size: torch.empty_like(full)}),
    }
    return partial(getattr(transport, collective).run, *arguments[collective])
