"""The live DeviceMesh: whether it fits a plan, and its axes."""

import functools
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from codegen.plan import Plan
from codegen.plan.errors import InstallError
from codegen.plan.experts import EP
from codegen.plan.records import AXES, PP, TP
from codegen.plan.tp_on_ep import experts_only
from codegen.runtime.collectives.engine import dtensor_redistribute
from codegen.runtime.parallel.experts import folding
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.lockstep import Lockstep
from codegen.runtime.sharding.mesh_group import MeshGroup
from codegen.runtime.transport import Route, backend_of, open_transport
from codegen.runtime.transport.process_group import gathered_over, timeout_of

_locksteps: "weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Lockstep]]" = weakref.WeakKeyDictionary()  # by job


def layout_on(plan: Plan, mesh: DeviceMesh, expert_mesh: DeviceMesh | None) -> tuple[Plan, DeviceMesh]:
    """What runs of a plan with `tp_on_ep`: the experts folded over tp, or the experts alone.

    Where freeze chose the size of ep, the mesh need not know of that axis: it may have it at size 1, or have no names.
    """
    sizes = dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=False))
    if plan.has_derived_ep and (sizes.get(EP) == 1 or not sizes):
        names = [f"unused {EP}" if name == EP else name for name in sizes] or [f"axis {n}" for n in range(mesh.ndim)]
        return plan, _renamed(mesh, names)
    if not plan.parallel_dims.tp_on_ep or sizes.get(TP, 1) > 1:
        return plan, mesh
    if sizes.get(EP) != plan.parallel_dims.ep_size or expert_mesh is not None:
        return experts_only(plan), mesh
    return plan, _renamed(mesh, [{EP: TP, TP: "unused tp"}.get(name, name) for name in sizes])  # type: ignore[call-overload]


def _renamed(mesh: DeviceMesh, names: list[str]) -> DeviceMesh:
    with torch.device("cpu"):
        return DeviceMesh.from_group(mesh.get_all_groups(), mesh.device_type, mesh.mesh, mesh_dim_names=tuple(names))


def mesh_mismatches(plan: Plan, mesh: DeviceMesh, expert_mesh: DeviceMesh | None = None) -> Iterator[str]:
    names = mesh.mesh_dim_names or ()
    sizes = dict(zip(names, mesh.shape, strict=False))
    if expert_mesh is not None and not folding.is_folded(plan, mesh):
        cause = "the mesh has an axis 'ep' already" if EP in sizes else "the plan has no axis 'ep'"
        yield f"expert_mesh was given, but {cause if names else 'the mesh has no named axis'}"
    if plan.stages and sizes.get(PP) != (ranks := plan.parallel_dims.pp_size):
        yield f"the plan needs a mesh axis {PP!r} of size {ranks}, and the mesh has {sizes or 'no named axis'}"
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
    return tuple(place for name, place in places if name not in (*plan.pipeline_size, *plan.mesh_dim_names))


def open_axes(
    plan: Plan, mesh: DeviceMesh, shared_memory: bool | None, expert_mesh: DeviceMesh | None = None
) -> dict[str, Axis]:
    def opened(name: str) -> Axis:
        if name != EP:
            return open_axis(mesh[name], name, shared_memory)
        if folding.is_folded(plan, mesh):
            return _open_folded(mesh, expert_mesh, plan.parallel_dims.ep_size, shared_memory)
        return open_axis(mesh[EP], EP, shared_memory, data_groups=folding.data_groups(mesh))

    axes = {name: opened(name) for name in (*plan.pipeline_size, *plan.mesh_dim_names)}
    lockstep = _lockstep_of([axis.group for axis in axes.values() if axis.group and axis.size > 1])
    return {name: attrs.evolve(axis, lockstep=lockstep) if axis.size > 1 else axis for name, axis in axes.items()}


def _lockstep_of(groups: list[dist.ProcessGroup]) -> Lockstep | None:
    """The one that these groups' ranks already share, if it is sound on all of them."""
    if len(ranks := tuple(gathered_over(groups, None))) == 1:
        return None
    known = _locksteps.setdefault(dist.group.WORLD, {})
    sound = known[ranks].name if ranks in known and not known[ranks].broken else None
    names, offered = zip(*gathered_over(groups, (sound, uuid.uuid4().hex)).values(), strict=True)
    if None in names or len(set(names)) > 1:
        known[ranks] = Lockstep(offered[0], ranks, timeout_of(groups[0]))
    return known[ranks]


def _open_folded(mesh: DeviceMesh, expert_mesh: DeviceMesh | None, size: int, shared_memory: bool | None) -> Axis:
    given = MeshGroup.of(mesh).gather(folding.members_of(expert_mesh) if expert_mesh is not None else ())
    if any(given.values()) != all(given.values()):
        raise InstallError("only some ranks were given an expert_mesh")
    fold = folding.fold_of(mesh, folding.default_groups(mesh, size) if expert_mesh is None else given)
    line = folding.mesh_of(fold.members, mesh) if expert_mesh is None else folding.line_of(expert_mesh)
    fields: dict[str, Any] = {"data_groups": folding.data_groups(mesh) if fold.averaged == 1 else (), "fold": fold}
    if len(fold.replicas) > 1:
        replicas = folding.mesh_of(fold.replicas, mesh)
        fields["replicas"] = open_axis(replicas, folding.REPLICAS, shared_memory, folded=True)
    return open_axis(line, EP, shared_memory, folded=True, **fields)


def open_axis(line: DeviceMesh, name: str, shared_memory: bool | None, **fields: Any) -> Axis:
    """`line` is a mesh of one dimension."""
    group, members = line.get_group(), line.mesh.tolist()
    order = tuple(dist.get_group_rank(group, member) for member in members)
    transport = open_transport(group, line.device_type, shared_memory=shared_memory)
    if order == tuple(range(len(order))):
        backend, run = backend_of(group, line.device_type), functools.partial(dtensor_redistribute, line)
        fields["redistribute"] = Route("redistribute", backend, "DTensor.redistribute", len(order), run)
    else:
        fields["order"] = order
    return Axis(name, members.index(dist.get_rank()), transport, group=group, device_type=line.device_type, **fields)
