"""torch's symmetric-memory operators, through its own fallbacks over gloo."""

import contextlib
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory

from codegen.runtime.install import mesh
from codegen.runtime.transport import symmetric_memory


def one_shot(shared, values, operation, group):
    assert (shared.shape, shared.dtype, operation) == (values.shape, values.dtype, "sum") and values.nbytes % 16 == 0
    total = values.to(torch.float32, copy=True)
    dist.all_reduce(total)
    return total.to(values.dtype)


@contextlib.contextmanager
def with_peers(all_reduce=one_shot):
    """Transports that are opened inside get symmetric memory. Yields the count of each operator's calls."""
    calls = Counter()

    def counted(name, function):
        def run(*args):
            calls[name] += 1
            return function(*args)

        return run

    def opened(group, device_type, shared_memory, real=mesh.open_transport):
        return symmetric_memory.with_symmetric_memory(real(group, device_type), group, shared_memory)

    operators = {
        "one_shot_all_reduce_copy": all_reduce,
        "fused_all_gather_matmul": _symmetric_memory._fused_all_gather_matmul_fallback,
        "fused_matmul_reduce_scatter": _symmetric_memory._fused_matmul_reduce_scatter_fallback,
    }
    cuda = {"current_device": dist.get_rank, "device_count": dist.get_world_size}
    ours = {"_uuid": str, "_allocate": lambda: torch.empty(1 << 17, dtype=torch.uint8), "_rendezvous": mock.Mock()}
    with (
        mock.patch.multiple(torch.cuda, **cuda, can_device_access_peer=lambda *_: True),
        mock.patch.multiple(symmetric_memory, **ours),
        mock.patch.multiple(
            torch.ops.symm_mem, create=True, **{name: counted(name, f) for name, f in operators.items()}
        ),
        mock.patch.object(mesh, "open_transport", opened),
    ):
        yield calls
