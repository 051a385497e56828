"""The link side: every algorithm of a transport, over a range of sizes."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch

from codegen.bench.compute import filled
from codegen.bench.passes import Passes
from codegen.bench.timing import Side, clock_for
from codegen.runtime.transport import Transport
from codegen.runtime.transport.base import dtype_name
from codegen.runtime.transport.profile.decisions import BySize, Decisions, Overlap, size_text
from codegen.runtime.transport.profile.records import Sample
from codegen.runtime.transport.tensors import even_sizes

Build = Callable[[Mapping[str, Decisions]], Transport]


def message_sizes(largest: int) -> list[int]:
    """1 KiB, 4 KiB, 16 KiB and so on. Neighbours confirm each other, so they lie at least twofold apart."""
    return [*(1 << power for power in range(10, largest.bit_length() - 1, 2)), largest]


def forced(build: Build, dtype: torch.dtype, collective: str, algorithm: str) -> Transport:
    """The transport as a profile that chose this algorithm for all sizes would make it."""
    return build({dtype_name(dtype): Decisions({collective: BySize((algorithm,))}, BySize((Overlap(),)))})


def measure_links(
    passes: Passes,
    build: Build,
    compute: Side,
    largest: int,
    device: torch.device,
    dtype: torch.dtype,
    progress: Callable[[str], object],
) -> Iterator[Sample]:
    plain, clock = build({}), clock_for(device)
    start = partial(plain.all_reduce.run, filled((1,), dtype, device))
    for collective, offer in plain.offers.items():
        if collective == "send_receive" and plain.all_reduce.group_size == 1:
            continue
        rivals = [forced(build, dtype, collective, algorithm) for algorithm in offer.algorithms]
        for size in message_sizes(largest // dtype.itemsize * dtype.itemsize):
            progress(f"{plain.all_reduce.transport} {collective}, {size_text(size)}")
            tensor = filled((size // dtype.itemsize,), dtype, device)
            sides = [Side(_call(rival, collective, tensor), size, clock, start) for rival in rivals]
            results = zip(offer.algorithms, passes.alone(sides), passes.contended(sides, compute), strict=True)
            yield from (Sample(collective, algorithm, size, rate, pair) for algorithm, rate, pair in results)


def _call(transport: Transport, collective: str, whole: torch.Tensor) -> Callable[[], object]:
    rank, size = transport.rank, transport.all_reduce.group_size
    sizes = even_sizes(len(whole), size)
    arguments = {
        "all_reduce": (whole,),
        "all_gather": (whole[: sizes[rank]], 0, sizes),
        "reduce_scatter": (whole, 0, sizes),
        "all_to_all": (whole, [sizes] * size),
        "broadcast": (whole, 0),
        "send_receive": ({(rank + 1) % size: whole}, {(rank - 1) % size: torch.empty_like(whole)}),
    }
    return partial(getattr(transport, collective).run, *arguments[collective])
