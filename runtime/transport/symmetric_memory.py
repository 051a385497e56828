"""GPUs that can read each other's memory: small sums in one kernel, and collectives that overlap with a matmul.

Both are torch's operators on its symmetric memory. They are used once they have given NCCL's results on all ranks.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from codegen.plan.errors import first_line
from codegen.runtime.transport import host
from codegen.runtime.transport.base import FusedMatmuls, Transport
from codegen.runtime.transport.process_group import all_gather_object
from codegen.runtime.transport.profile.decisions import size_text
from codegen.runtime.transport.rendezvous import Unavailable, on_all_ranks, require_wanted

_ONE_SHOT_BYTES = 128 << 10  # each rank reads all others' tensors, so a larger sum is better left to NCCL
_DTYPES = (torch.float32, torch.bfloat16)
_ALIGNMENT = 16  # bytes
_EXAMPLE = (2, 8, 16), (16, 24)  # the shapes of a shard and a matrix


def with_symmetric_memory(plain: Transport, group: ProcessGroup, wanted: bool | None) -> Transport:
    """All ranks must call this."""
    try:
        places = on_all_ranks(group, functools.partial(_place, wanted))
        on_all_ranks(group, functools.partial(_require_peers, places))
        block = _everywhere(group, _allocate)
        _everywhere(group, lambda: _rendezvous(block, group))
        route = plain.all_reduce
        algorithm = f"one_shot_all_reduce up to {size_text(_ONE_SHOT_BYTES)}, else {route.algorithm}"
        run = functools.partial(_all_reduce, block, group.group_name, route.run)
        name = group.group_name
        fused = FusedMatmuls(functools.partial(_gather_matmuls, name), functools.partial(_matmul_scatter, name))
        faster = attrs.evolve(plain, all_reduce=attrs.evolve(route, algorithm=algorithm, run=run), fused=fused)
        _everywhere(group, lambda: _compare(faster, plain, block.device))
    except Unavailable as reason:
        return attrs.evolve(plain, note=f"no symmetric memory: {reason}")
    return faster


def _place(wanted: bool | None) -> tuple[Any, str]:
    require_wanted(wanted)
    return host.identity(), _uuid(torch.cuda.current_device())


def _uuid(device: int) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def _require_peers(places: Sequence[tuple[Any, str]]) -> None:
    hosts, cards = zip(*places, strict=True)
    if len(set(hosts)) > 1 or len(set(cards)) < len(cards):
        raise Unavailable("the ranks are not on different GPUs of one host")
    own, visible = torch.cuda.current_device(), {_uuid(at): at for at in range(torch.cuda.device_count())}
    others = [visible.get(card) for card in cards if visible.get(card) != own]
    if not all(other is not None and torch.cuda.can_device_access_peer(own, other) for other in others):
        raise Unavailable("the GPUs cannot all read each other's memory")


def _allocate() -> Tensor:
    from torch.distributed import _symmetric_memory

    device = torch.device("cuda", torch.cuda.current_device())
    return _symmetric_memory.empty(_ONE_SHOT_BYTES, dtype=torch.uint8, device=device)


def _rendezvous(block: Tensor, group: ProcessGroup) -> None:
    torch.distributed._symmetric_memory.rendezvous(block, group)


def _everywhere(group: ProcessGroup, work: Callable[[], Any]) -> Any:
    """Its result, unless it fails on any rank."""
    try:
        result, problem = work(), ""
    except (RuntimeError, Unavailable) as error:
        result, problem = None, first_line(error)
    if problem := next(filter(None, all_gather_object(group, problem)), ""):
        raise Unavailable(problem)
    return result


def _all_reduce(block: Tensor, group: str, otherwise: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    if tensor.dtype not in _DTYPES or not 0 < tensor.nbytes <= _ONE_SHOT_BYTES or tensor.nbytes % _ALIGNMENT:
        return otherwise(tensor)
    flat = tensor.detach().reshape(-1)
    if not flat.is_contiguous() or flat.data_ptr() % _ALIGNMENT:
        flat = flat.clone(memory_format=torch.contiguous_format)
    shared = block[: flat.nbytes].view(flat.dtype)
    total: Tensor = torch.ops.symm_mem.one_shot_all_reduce_copy(shared, flat, "sum", group)
    return total.view(tensor.shape)


def _gather_matmuls(group: str, shard: Tensor, matrices: Sequence[Tensor], dim: int) -> list[Tensor]:
    full, products = torch.ops.symm_mem.fused_all_gather_matmul(shard.contiguous(), list(matrices), dim, group)
    return [each.contiguous() for each in (full, *products)]


def _matmul_scatter(group: str, rows: Tensor, matrix: Tensor, dim: int) -> Tensor:
    shard: Tensor = torch.ops.symm_mem.fused_matmul_reduce_scatter(rows.contiguous(), matrix, "sum", dim, group)
    return shard.contiguous()


def _compare(faster: Transport, plain: Transport, device: torch.device) -> None:
    """Small whole numbers make the matmuls exact. A sum of fractions must have the same bits on all ranks."""
    assert faster.fused
    ranks, generator, alike = plain.all_reduce.group_size, torch.Generator().manual_seed(plain.rank), []
    for dtype in _DTYPES:
        values = torch.randn(1, 256, generator=generator).to(device, dtype)
        totals = plain.all_gather.run(faster.all_reduce.run(values), 0, [1] * ranks)
        near = torch.allclose(totals[0].float(), plain.all_reduce.run(values.float())[0], atol=0.02 * ranks)
        shard, matrix = (torch.randint(2, shape, generator=generator).to(device, dtype) for shape in _EXAMPLE)
        full = plain.all_gather.run(shard, 1, sizes := [shard.shape[1]] * ranks)
        want = full, full @ matrix, plain.reduce_scatter.run(full @ matrix, 1, sizes)
        got = *faster.fused.gather_matmuls(shard, [matrix], 1), faster.fused.matmul_scatter(full, matrix, 1)
        alike += [near, bool((totals == totals[0]).all()), *map(torch.equal, got, want)]
    if not all(alike):
        raise Unavailable("its results differ from NCCL's")
