"""An expert mesh made of the ranks of the other axes, for a mesh that has no `ep` axis."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from unittest import mock

import attrs
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from codegen.plan import Plan, paths
from codegen.plan.contracts import resolve
from codegen.plan.errors import InstallError
from codegen.plan.experts import EP, kind_of
from codegen.plan.placement import R
from codegen.plan.records import AXES
from codegen.runtime.transport.process_group import timeout_of

REPLICAS = "ep_replicas"
_STAGES = "pp"  # ranks of different pipeline stages share nothing


@attrs.frozen
class Fold:
    """`sizes` has the mesh's axes, and `spans` says how many ranks of each lie in one expert group.

    `replicas` are the ranks whose gradients for this rank's experts install has to add up.
    """

    sizes: Mapping[str, int]
    spans: Mapping[str, int]
    members: tuple[int, ...]
    replicas: tuple[int, ...]

    @property
    def averaged(self) -> int:
        """Over how many data-parallel ranks the experts average their own gradients. 1 leaves that to DDP or FSDP."""
        data = [name for name in self.sizes if _holds_data(name)]
        return math.prod(self.sizes[name] for name in data) if any(self.spans[name] > 1 for name in data) else 1

    def __str__(self) -> str:
        return " and ".join(f"{name}={span}" for name, span in self.spans.items() if span > 1)


def is_folded(plan: Plan, mesh: DeviceMesh) -> bool:
    names = mesh.mesh_dim_names
    return EP in plan.mesh_dim_names and names is not None and EP not in names


def unfoldable(plan: Plan) -> Iterator[str]:
    """The boundaries that need a mesh axis for the experts."""
    at, sites = plan.mesh_dim_names.index(EP), resolve(plan)
    regions = {path for path, site in sites.items() if kind_of(site.contract.injection)}
    for path, site in sites.items():
        moved = any(side[at] != R for port in site.contract.ports for side in (port.src, port.dst) if side)
        sharded = any(parameter.placements[at] != R for parameter in site.parameters)
        if moved or (sharded and regions.isdisjoint((path, *paths.ancestors(path)))):
            yield paths.shown(path)


def mismatches(plan: Plan, mesh: DeviceMesh, expert_mesh: DeviceMesh | None) -> Iterator[str]:
    """What this rank can tell alone."""
    size = plan.parallel_dims.ep_size
    if path := next(unfoldable(plan), None):
        yield f"{path} uses ep without a built-in injection, so the mesh needs an axis 'ep'"
        return
    if expert_mesh is None:
        if math.prod(_default_spans(mesh, size).values()) != size:
            yield (
                f"the plan has ep={size}, and the mesh {_sizes(mesh)} has neither an axis 'ep' nor a number of "
                f"ranks that {size} divides"
            )
    elif not isinstance(expert_mesh, DeviceMesh) or expert_mesh.get_coordinate() is None:
        yield f"expert_mesh must be a DeviceMesh that holds this rank, not {expert_mesh!r}"
    elif expert_mesh.ndim > 1 and EP not in (expert_mesh.mesh_dim_names or ()):
        yield f"expert_mesh must have one axis, or one named 'ep', and has {expert_mesh.mesh_dim_names}"
    elif expert_mesh.device_type != mesh.device_type:
        yield f"expert_mesh is for {expert_mesh.device_type}, and the mesh is for {mesh.device_type}"
    elif len(members := members_of(expert_mesh)) != size:
        yield f"expert_mesh has {len(members)} ranks, and the plan is for ep={size}"
    elif strangers := sorted(set(members) - set(mesh.mesh.flatten().tolist())):
        yield f"expert_mesh holds the ranks {strangers}, which the mesh does not"


def line_of(expert_mesh: DeviceMesh) -> DeviceMesh:
    return expert_mesh if expert_mesh.ndim == 1 else expert_mesh[EP]


def members_of(expert_mesh: DeviceMesh) -> tuple[int, ...]:
    return tuple(line_of(expert_mesh).mesh.tolist())


def default_groups(mesh: DeviceMesh, size: int) -> dict[int, tuple[int, ...]]:
    """Every rank's expert group."""
    spans = list(_default_spans(mesh, size).values())
    blocks = [[slice(at, at + span) for at in range(0, n, span)] for n, span in zip(mesh.shape, spans, strict=True)]
    groups = (tuple(sorted(mesh.mesh[block].flatten().tolist())) for block in itertools.product(*blocks))
    return {rank: group for group in groups for rank in group}


def fold_of(mesh: DeviceMesh, groups: Mapping[int, tuple[int, ...]]) -> Fold:
    """From every rank's expert group. Raises the same error on all of them."""
    sizes, me = _sizes(mesh), dist.get_rank()
    places = dict(zip(mesh.mesh.flatten().tolist(), itertools.product(*map(range, mesh.shape)), strict=True))
    shapes = set()
    for rank, members in groups.items():
        for other in (other for other in members if groups[other] != members):
            raise InstallError(
                f"the expert mesh of rank {rank} is {list(members)}, and that of rank {other} is {list(groups[other])}"
            )
        shapes.add(shape := tuple(len(set(along)) for along in zip(*map(places.__getitem__, members), strict=True)))
        if (
            math.prod(shape) != len(members)
            or len(shapes) > 1
            or dict(zip(sizes, shape, strict=True)).get(_STAGES, 1) > 1
        ):
            raise InstallError(
                f"the expert mesh {list(members)} does not fit the mesh {sizes}: every expert mesh must take the "
                "same number of ranks from each axis, in all their combinations"
            )
    fold = Fold(sizes, dict(zip(sizes, shapes.pop(), strict=True)), groups[me], ())
    apart = [at for at, name in enumerate(sizes) if name == _STAGES or (_holds_data(name) and fold.averaged == 1)]
    replicas = (
        rank
        for rank, members in groups.items()
        if members.index(rank) == groups[me].index(me) and all(places[rank][at] == places[me][at] for at in apart)
    )
    return attrs.evolve(fold, replicas=tuple(sorted(replicas)))


def mesh_of(ranks: Sequence[int], mesh: DeviceMesh) -> DeviceMesh:
    """These rising ranks as a mesh of their own. Only they call this."""
    groups = (mesh.get_group(dim) for dim in range(mesh.ndim))
    group = next((group for group in groups if dist.get_process_group_ranks(group) == list(ranks)), None)
    if group is None:
        group = _new_group(list(ranks), mesh)
    with torch.device("cpu"):
        return DeviceMesh.from_group(group, mesh.device_type, mesh_dim_names=(EP,))


def data_groups(mesh: DeviceMesh) -> tuple[dist.ProcessGroup, ...]:
    return tuple(mesh.get_group(name) for name in _sizes(mesh) if _holds_data(name))


def shared_places(mesh: DeviceMesh) -> tuple[int, ...]:
    """Ranks that agree in these must hold the same weights before they are sharded."""
    return tuple(at for name, at in zip(_sizes(mesh), mesh.get_coordinate() or (), strict=True) if name == _STAGES)


def _new_group(ranks: list[int], mesh: DeviceMesh) -> dist.ProcessGroup:
    """torch would name it by how many groups this rank is in, and ranks with different counts would never meet."""
    c10d, backend = dist.distributed_c10d, dist.get_backend(mesh.get_group(0))
    name = f"codegen_{hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]}"
    number = (c10d._get_default_store().add(f"codegen/groups/{name}", 1) - 1) // len(ranks)
    # A mesh's groups have torch's default timeout unless the user gave them one, whatever the job's is.
    chosen = set(map(timeout_of, mesh.get_all_groups())) - {c10d._get_default_timeout(backend).total_seconds()}
    timeout = timedelta(seconds=max(chosen, default=timeout_of(c10d._get_default_group())))
    with mock.patch.object(c10d, "_process_group_name", lambda *_, **__: f"{name}_{number}"):
        group: dist.ProcessGroup = dist.new_group(ranks, timeout, backend, use_local_synchronization=True)
    return group


def _default_spans(mesh: DeviceMesh, size: int) -> dict[str, int]:
    """The plan's own axes first, and then the others from the innermost: the nearest ranks exchange the tokens."""
    sizes = _sizes(mesh)
    spans = dict.fromkeys(sizes, 1)
    for name in sorted(sizes, key=lambda name: name in AXES)[::-1]:
        spans[name] = 1 if name == _STAGES else math.gcd(size, sizes[name])
        size //= spans[name]
    return spans


def _holds_data(name: str) -> bool:
    return name not in (*AXES, _STAGES)


def _sizes(mesh: DeviceMesh) -> dict[str, int]:
    return dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=True))
