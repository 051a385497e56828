"""One rank of a parallel job, whose peers are its mirror images.

Every collective hands the rank's own data back, so a run holds that rank's kernels, launches and host waits, and no
time on any link. Its results mean nothing.
"""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import codegen
from codegen.runtime.install import mesh
from codegen.runtime.transport import Route, Transport


def mirror_transport(size: int, device_type: str) -> Transport:
    """Each collective writes as many bytes as the real one."""

    def all_to_all(rows: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
        if (missing := max(sent[0] for sent in counts) - len(rows)) > 0:
            rows = torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])])
        return torch.cat([rows[: sent[0]] for sent in counts])

    def send_receive(sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        for target in receives.values():
            target.zero_()

    def copied(tensor: Tensor, *_: object) -> Tensor:
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    runs: dict[str, Any] = {
        "all_reduce": copied,
        "all_gather": lambda shard, dim, sizes: torch.cat([shard.detach().narrow(dim, 0, n) for n in sizes], dim),
        "reduce_scatter": lambda full, dim, sizes: copied(full.narrow(dim, 0, sizes[0])),
        "all_to_all": all_to_all,
        "broadcast": copied,
        "send_receive": send_receive,
    }
    backend = "nccl" if device_type == "cuda" else "gloo"
    return Transport(0, *(Route(name, backend, "mirror", size, run) for name, run in runs.items()))


@contextlib.contextmanager
def mirrored_job(size: int) -> Iterator[None]:
    def opened(group: Any, device_type: str, **_: object) -> Transport:
        return mirror_transport(group.size(), device_type)

    def gather_objects(values: list[Any], value: Any, group: Any = None) -> None:
        values[:] = [value] * len(values)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        with (
            mock.patch.multiple(mesh, open_transport=opened, backend_of=lambda *_: "mirror"),
            mock.patch.object(dist, "all_gather_object", gather_objects),
        ):
            yield
    finally:
        dist.destroy_process_group()


def installed(model: Any, **layout: Any) -> Any:
    """The first of `layout` names the mesh's axis."""
    axis = next(iter(layout))
    with tempfile.TemporaryDirectory() as parent:
        folder = codegen.emit(codegen.freeze(model, **layout), f"{parent}/generated")
        codegen.install(model, folder, init_device_mesh(model.device.type, (layout[axis],), mesh_dim_names=(axis,)))
    return model
