"""The live DeviceMesh: whether it fits a plan, and its axes."""

import functools
from collections.abc import Iterator
from typing import Any

import attrs
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from codegen.plan import Plan
from codegen.plan.errors import InstallError
from codegen.plan.experts import EP
from codegen.plan.records import AXES
from codegen.runtime.collectives.engine import dtensor_redistribute
from codegen.runtime.parallel.experts import folding
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.mesh_group import MeshGroup
from codegen.runtime.transport import Route, backend_of, open_transport


def mesh_mismatches(plan: Plan, mesh: DeviceMesh, expert_mesh: DeviceMesh | None = None) -> Iterator[str]:
    names = mesh.mesh_dim_names or ()
    sizes = dict(zip(names, mesh.shape, strict=False))
    if expert_mesh is not None and not folding.is_folded(plan, mesh):
        cause = "the mesh has an axis 'ep' already" if EP in sizes else "the plan has no axis 'ep'"
        yield f"expert_mesh was given, but {cause if names else 'the mesh has no named axis'}"
    for axis in AXES:
        wanted = plan.parallel_dims.size(axis)
        if axis == EP and folding.is_folded(plan, mesh):
            yield from folding.mismatches(plan, mesh, expert_mesh)
        elif axis not in sizes and (wanted > 1 or axis in plan.mesh_dim_names):
            yield f"the plan needs a mesh axis {axis!r} of size {wanted}, and the mesh has {sizes or 'no named axis'}"
        elif sizes.get(axis, 1) != wanted:
            yield f"the mesh axis {axis!r} has size {sizes[axis]}, and the plan is for {axis}={wanted}"
        elif wanted > 1 and axis not in plan.mesh_dim_names:
            yield f"the plan has {axis}={wanted}, but {axis!r} is not in its mesh_dim_names"


def replica_of(plan: Plan, mesh: DeviceMesh) -> tuple[int, ...]:
    """This rank's place on the axes that are not the plan's."""
    if folding.is_folded(plan, mesh):
        return folding.shared_places(mesh)
    places = zip(mesh.mesh_dim_names or (), mesh.get_coordinate() or (), strict=False)
    return tuple(place for name, place in places if name not in plan.mesh_dim_names)


def open_axes(
    plan: Plan, mesh: DeviceMesh, shared_memory: bool | None, expert_mesh: DeviceMesh | None = None
) -> dict[str, Axis]:
    folded = folding.is_folded(plan, mesh)
    axes = {}
    for name in plan.mesh_dim_names:
        if name == EP and folded:
            axes[str(name)] = _open_folded(mesh, expert_mesh, plan.parallel_dims.ep_size, shared_memory)
        elif name == EP:
            fields = attrs.asdict(open_axis(mesh, name, shared_memory), recurse=False)
            axes[str(name)] = folding.ExpertAxis(**fields, data_groups=folding.data_groups(mesh))
        else:
            axes[str(name)] = open_axis(mesh, name, shared_memory)
    return axes


def _open_folded(mesh: DeviceMesh, expert_mesh: DeviceMesh | None, size: int, shared_memory: bool | None) -> Axis:
    members = folding.default_members(mesh, size) if expert_mesh is None else folding.members_of(expert_mesh)
    chosen = MeshGroup.of(mesh).gather((members, expert_mesh is None))
    if len({by_default for _, by_default in chosen.values()}) > 1:
        raise InstallError("only some ranks were given an expert_mesh")
    fold = folding.fold_of(mesh, {rank: group for rank, (group, _) in chosen.items()})
    line = folding.mesh_of(members, mesh) if expert_mesh is None else folding.line_of(expert_mesh)
    axis, replicas = _open_line(line, EP, shared_memory), None
    if len(fold.replicas) > 1:
        replicas = _open_line(folding.mesh_of(fold.replicas, mesh), folding.REPLICAS, shared_memory)
        replicas = attrs.evolve(replicas, folded=True)
    fields: dict[str, Any] = attrs.asdict(axis, recurse=False) | {"folded": True, "replicas": replicas}
    groups = folding.data_groups(mesh) if fold.averaged == 1 else ()
    return folding.FoldedAxis(**fields, data_groups=groups, fold=fold)


def open_axis(mesh: DeviceMesh, name: str, shared_memory: bool | None) -> Axis:
    return _open_line(mesh[name], name, shared_memory)


def _open_line(line: DeviceMesh, name: str, shared_memory: bool | None) -> Axis:
    group = line.get_group()
    members = line.mesh.tolist()
    order = tuple(dist.get_group_rank(group, member) for member in members)
    transport = open_transport(group, line.device_type, shared_memory=shared_memory)
    position = members.index(dist.get_rank())
    if order != tuple(range(len(order))):
        return Axis(name, position, transport, order=order, group=group, device_type=line.device_type)
    run = functools.partial(dtensor_redistribute, line)
    route = Route("redistribute", backend_of(group, line.device_type), "DTensor.redistribute", len(order), run)
    return Axis(name, position, transport, redistribute=route, group=group, device_type=line.device_type)
