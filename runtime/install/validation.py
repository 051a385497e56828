"""Before the model changes, every rank checks it alone, and all ranks compare what they found."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import attrs
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from codegen.plan.contracts import Inventory, Site, resolve
from codegen.plan.errors import InstallError, first_line
from codegen.plan.experts import offloads
from codegen.plan.files import decisions_digest, digest
from codegen.plan.findings import FREEZE_AGAIN
from codegen.plan.paths import PathTable
from codegen.runtime.collectives.debug import content_digest
from codegen.runtime.install.generated import Generated
from codegen.runtime.install.mesh import layout_on, mesh_mismatches, replica_of
from codegen.runtime.install.model_checks import config_settings, live_inventory, model_mismatches, site_mismatches
from codegen.runtime.install.optional_outputs import FLAGS
from codegen.runtime.parallel.experts.cache import chosen_budget
from codegen.runtime.sharding.installation import installation_of
from codegen.runtime.sharding.mesh_group import MeshGroup
from codegen.runtime.sharding.modules import named_tensors

_SHOWN = 8
_ROW, _ROWS_AT_ONCE = 4093, 256


@attrs.frozen
class DryRun:
    """What a dry run found, short of a mismatch. `refused_flags` name the optional outputs that the plan gets wrong."""

    notes: tuple[str, ...] = ()
    refused_flags: tuple[str, ...] = ()
    skipped: bool = False


@attrs.frozen
class Prepared:
    """A generated folder that fits the model."""

    generated: Generated
    sites: Mapping[str, Site]
    classes: PathTable[type]
    dry_run: DryRun = DryRun()
    debug: bool = False


@attrs.frozen
class Checks:
    """What install is handed by the layers above. `preflight` yields what is wrong, and `dry_run` raises."""

    preflight: Callable[[nn.Module, Generated, Inventory], Iterable[str]] = lambda *_: ()
    dry_run: Callable[[nn.Module, Prepared], DryRun] = lambda *_: DryRun()


@attrs.frozen
class _Vote:
    refusal: str = ""
    folder: str = ""
    replica: tuple[int, ...] = ()
    weights: Mapping[str, str] = attrs.field(factory=dict)
    debug: bool = False
    refused_flags: tuple[str, ...] = ()


def prepare(model: nn.Module, generated: Generated, checks: Checks | None = None) -> Prepared:
    """All checks that need no mesh."""
    plan, checks = generated.plan, checks or Checks()
    live = live_inventory(model, plan)
    is_stale = plan.source.derived and not installation_of(model)
    _refuse(
        model_mismatches(model, plan, live),
        f"If the model has changed, {FREEZE_AGAIN}, and then emit" if is_stale else "",
    )
    _refuse(checks.preflight(model, generated, live))
    prepared = Prepared(generated, resolve(plan, live), generated.load_classes(model))
    _refuse(site_mismatches(model, plan, prepared.sites, prepared.classes))
    return attrs.evolve(prepared, dry_run=checks.dry_run(model, prepared))


def validate(
    model: nn.Module, folder: Path, mesh: DeviceMesh, expert_mesh: DeviceMesh | None, checks: Checks, debug: bool | None
) -> tuple[Prepared, DeviceMesh]:
    """If any rank objects, all raise the same error. Also returns the mesh, under the plan's names."""
    group, cause = MeshGroup.of(mesh), None
    try:
        generated = Generated.read(folder)
        plan, mesh = layout_on(generated.plan, mesh, expert_mesh)
        _refuse(mesh_mismatches(plan, mesh, expert_mesh))
        _refuse(_device_mismatches(model, mesh))
        if offloads(plan):
            chosen_budget()
        prepared = prepare(model, generated, checks)
        if plan is not generated.plan:
            sites = resolve(plan, live_inventory(model, plan))
            prepared = attrs.evolve(prepared, generated=attrs.evolve(generated, plan=plan), sites=sites)
        vote = _Vote(
            folder=digest(repr(sorted(generated.manifest.files.items())))[:12],
            replica=replica_of(plan, mesh),
            weights=_weight_checksums(model),
            debug=os.environ.get("CODEGEN_DEBUG", "0") not in ("", "0") if debug is None else debug,
            refused_flags=prepared.dry_run.refused_flags,
        )
    except Exception as error:  # whatever it is, the other ranks must hear of it
        cause, vote = error, _Vote(refusal=str(error) if isinstance(error, InstallError) else first_line(error))
    votes = group.gather(vote)
    if refusal := _verdict(votes):
        raise InstallError(refusal) from (None if isinstance(cause, InstallError) else cause)
    flags = tuple(sorted({flag for vote in votes.values() for flag in vote.refused_flags}))
    dry_run = attrs.evolve(prepared.dry_run, refused_flags=flags)
    return attrs.evolve(prepared, dry_run=dry_run, debug=any(vote.debug for vote in votes.values())), mesh


def _refuse(problems: Iterable[str], advice: str = "") -> None:
    if found := list(problems):
        more = [f"and {len(found) - _SHOWN} more"] if len(found) > _SHOWN else []
        raise InstallError("\n".join(found[:_SHOWN] + more + [advice] * bool(advice)))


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


def _device_mismatches(model: nn.Module, mesh: DeviceMesh) -> Iterable[str]:
    # A model on the CPU may be sharded first and moved afterwards.
    devices = {parameter.device.type for parameter in model.parameters()} - {"cpu", "meta", mesh.device_type}
    return [f"the model is on {device}, and the mesh is for {mesh.device_type}" for device in sorted(devices)]


def _weight_checksums(model: nn.Module) -> dict[str, str]:
    def described(tensor: torch.Tensor) -> str:
        form = f"{tensor.dtype}{list(tensor.shape)} {tensor.requires_grad}"
        return form if tensor.is_meta or not tensor.numel() else f"{form} {_checksum(tensor)}"

    return {name: described(tensor) for name, _, _, tensor in named_tensors(model)}


def _checksum(tensor: torch.Tensor) -> str:
    """Of every bit. The words are summed by row and by column on their device, which is far quicker than a hash."""
    data = tensor.detach().to_dense().contiguous().view(-1).view(torch.uint8)
    whole = len(data) - len(data) % (4 * _ROW)
    words = data[:whole] if data.storage_offset() % 4 == 0 else data[:whole].clone()
    sums, columns = [data[whole:].long()], data.new_zeros(_ROW, dtype=torch.long)
    for rows in words.view(torch.int32).view(-1, _ROW).split(_ROWS_AT_ONCE) if whole else ():
        wide = rows.long()
        sums.append(wide.sum(1))
        columns += wide.sum(0)
    return content_digest(torch.cat([*sums, columns]))


def is_derived(model: nn.Module, generated: Generated) -> bool:
    """Whether freeze derived this very plan for this model. Any other plan needs a dry run."""
    source, settings = generated.plan.source, config_settings(model)
    same_code = all(generated.manifest.classes.get(name) == record for name, record in source.classes.items())
    # Counts and switches can rearrange a weight without changing its shape.
    same_settings = all(
        settings.get(key, value) == value
        for key, value in source.config.items()
        if isinstance(value, int)
        and not key.endswith(("_token_id", "use_cache", "return_dict", "output_router_logits", *FLAGS))
    )
    return source.derived == decisions_digest(generated.plan) and same_code and same_settings
