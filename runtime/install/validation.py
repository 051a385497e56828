"""Install: every rank checks alone, all agree, and only then does the model change."""

import ctypes
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import attrs
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from codegen.check.dry_run import rehearse
from codegen.plan import paths
from codegen.plan.contracts import Inventory, Site, resolve
from codegen.plan.errors import InstallError, first_line
from codegen.plan.files import digest
from codegen.plan.paths import PathTable
from codegen.plan.placement import R
from codegen.runtime.collectives import overlap
from codegen.runtime.collectives.debug import Lockstep, content_digest
from codegen.runtime.install import model_checks as fit
from codegen.runtime.install import routes
from codegen.runtime.install.bind import bind, wires_of
from codegen.runtime.install.generated import Generated
from codegen.runtime.install.mesh import from_every_rank, mesh_misfits, open_axes, replica_of
from codegen.runtime.install.optional_outputs import refuse_flags
from codegen.runtime.integrations import patches as training
from codegen.runtime.integrations import saving as checkpoint
from codegen.runtime.kernels.upcast import widen_products
from codegen.runtime.serving.generation import generate_together
from codegen.runtime.sharding.axis import Watcher
from codegen.runtime.sharding.modules import named_tensors
from codegen.runtime.training.randomness import manage_randomness
from codegen.runtime.transport.base import dtype_name
from codegen.runtime.transport.profile.agreement import IGNORED

# Checks from the layers above, which yield what is wrong.
Vet = Callable[[nn.Module, Generated, Inventory], Iterable[str]]
_SHOWN = 8
_SAMPLED = 4093


@attrs.frozen
class Prepared:
    generated: Generated
    sites: Mapping[str, Site]
    classes: PathTable[type]


@attrs.frozen
class _Vote:
    refusal: str = ""
    folder: str = ""
    replica: tuple[int, ...] = ()
    weights: Mapping[str, str] = attrs.field(factory=dict)
    debug: bool = False
    refused_flags: tuple[str, ...] = ()


def prepare(model: nn.Module, generated: Generated, vet: Vet = lambda *_: ()) -> Prepared:
    """All checks that need no mesh."""
    plan = generated.plan
    live = fit.live_inventory(model, plan)
    _refuse(fit.model_misfits(model, plan, live))
    _refuse(vet(model, generated, live))
    prepared = Prepared(generated, resolve(plan, live), generated.load_classes(model))
    _refuse(fit.site_misfits(model, plan, prepared.sites, prepared.classes))
    return prepared


def install(
    model: nn.Module,
    folder: Path,
    mesh: DeviceMesh,
    vet: Vet,
    shared_memory: bool | None,
    debug: bool | None,
    expert_mesh: DeviceMesh | None,
) -> routes.Report:
    if not isinstance(mesh, DeviceMesh) or mesh.get_coordinate() is None:
        raise InstallError(f"mesh must be a DeviceMesh that holds this rank, not {mesh!r}")
    cause = None
    try:
        generated = Generated.read(folder)
        _refuse(mesh_misfits(generated.plan, mesh, expert_mesh))
        _refuse(_device_misfits(model, mesh))
        prepared = prepare(model, generated, vet)
        rehearsal = rehearse(model, generated, prepared.sites, prepared.classes)
        vote = _Vote(
            folder=digest(repr(sorted(generated.manifest.files.items())))[:12],
            replica=replica_of(generated.plan, mesh),
            weights=_weight_samples(model),
            debug=os.environ.get("CODEGEN_DEBUG", "0") not in ("", "0") if debug is None else debug,
            refused_flags=rehearsal.refused_flags,
        )
    except Exception as error:  # whatever it is, the other ranks must hear of it
        cause, vote = error, _Vote(refusal=str(error) if isinstance(error, InstallError) else first_line(error))
    votes = from_every_rank(mesh, vote)
    if refusal := _verdict(votes):
        raise InstallError(refusal) from (None if isinstance(cause, InstallError) else cause)

    axes = open_axes(generated.plan, mesh, shared_memory, expert_mesh)
    with torch.inference_mode(False):
        bind(model, prepared.sites, prepared.classes, axes)
        _release_memory(model)
    if mesh.device_type == "cpu":
        widen_products(model)
    manage_randomness(model, list(axes.values()))
    generate_together(model, [axis for axis in axes.values() if not axis.folded])
    checkpoint.attach(model, mesh)
    training.attach(model, mesh)
    refuse_flags(model, sorted({flag for vote in votes.values() for flag in vote.refused_flags}))

    watchers: list[Watcher] = [routes.FirstDispatch()] if routes.logger.isEnabledFor(logging.DEBUG) else []
    if any(vote.debug for vote in votes.values()):
        folded = {name for name, axis in axes.items() if axis.folded}
        lockstep = Lockstep(axes.values(), mesh.device_type, _given_shards(prepared.sites.get("")) | folded)
        lockstep.attach(model)
        watchers.append(lockstep)
    for wire in wires_of(model):
        wire.watch(tuple(watchers))

    known_widths = {paths.shown(path) for path in prepared.sites if _knows_widths(model.get_submodule(path))}
    dtypes = tuple(sorted({dtype_name(p.dtype) for p in model.parameters() if p.is_floating_point()}))
    overlapped = {path for path in prepared.sites if overlap.overlaps(model.get_submodule(path))}
    report = routes.report(generated.plan, prepared.sites, axes, rehearsal.notes, known_widths, dtypes, overlapped)
    for boundary in report.boundaries:
        routes.logger.log(logging.WARNING if boundary.fallback else logging.INFO, "%s", boundary)
    for note in report.notes:
        warns = IGNORED in note or (rehearsal.skipped and note in rehearsal.notes)
        routes.logger.log(logging.WARNING if warns else logging.INFO, "%s", note)
    return report


def _given_shards(root: Site | None) -> set[str]:
    ports, axes = (root.contract.inputs, root.contract.axes) if root else ((), ())
    return {axis for port in ports for axis, placement in zip(axes, port.src, strict=True) if placement != R}


def _knows_widths(module: nn.Module) -> bool:
    return bool(getattr(vars(module).get("tp"), "output_widths", None))


def _refuse(problems: Iterable[str]) -> None:
    if found := list(problems):
        more = [f"and {len(found) - _SHOWN} more"] if len(found) > _SHOWN else []
        raise InstallError("\n".join(found[:_SHOWN] + more))


def _verdict(votes: Mapping[int, _Vote]) -> str:
    """The same text on every rank, and empty where all may go ahead."""
    for vote in votes.values():
        if vote.refusal:
            ranks = [rank for rank, other in votes.items() if other.refusal == vote.refusal]
            return vote.refusal if len(ranks) == len(votes) else f"on rank {', '.join(map(str, ranks))}: {vote.refusal}"
    first, leaders = min(votes), {vote.replica: rank for rank, vote in reversed(list(votes.items()))}
    for rank, vote in votes.items():
        if vote.folder != votes[first].folder:
            return f"ranks {first} and {rank} hold different plans or generated code"
        leader = leaders[vote.replica]
        for name in {**votes[leader].weights, **vote.weights}:
            if votes[leader].weights.get(name) != vote.weights.get(name):
                return f"ranks {leader} and {rank} hold different values of {name}; load, seed and freeze them alike"
    return ""


def _device_misfits(model: nn.Module, mesh: DeviceMesh) -> Iterable[str]:
    # A model on the CPU may be cut first and moved afterwards.
    devices = {parameter.device.type for parameter in model.parameters()} - {"cpu", "meta", mesh.device_type}
    return [f"the model is on {device}, and the mesh is for {mesh.device_type}" for device in sorted(devices)]


def _weight_samples(model: nn.Module) -> dict[str, str]:
    def sample(tensor: torch.Tensor) -> str:
        form = f"{tensor.dtype}{list(tensor.shape)} {tensor.requires_grad}"
        if tensor.is_meta or tensor.layout != torch.strided:
            return form
        flat = tensor.detach().reshape(-1)
        return f"{form} {content_digest(flat[:: 1 + len(flat) // _SAMPLED])}"

    return {name: sample(tensor) for name, _, _, tensor in named_tensors(model)}


def _release_memory(model: nn.Module) -> None:
    for parameter in model.parameters():
        # One replicated parameter that is a view would keep a whole checkpoint mapped.
        storage = parameter.untyped_storage()
        if not parameter.is_meta and (storage.nbytes() > parameter.nbytes or not storage.resizable()):
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.data.clone()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc otherwise keeps the freed pages
