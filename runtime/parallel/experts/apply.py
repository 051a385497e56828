"""What install does for expert parallelism."""

import math
from collections.abc import Mapping

import attrs
import torch
from torch import nn

from codegen.plan import paths
from codegen.plan.contracts import Site
from codegen.plan.experts import EP, LISTED, Settings, kind_of, offloads, settings_of, shares
from codegen.plan.placement import R
from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.parallel.experts.cache import ExpertCache
from codegen.runtime.parallel.experts.exchange import Ranks
from codegen.runtime.parallel.experts.folding import REPLICAS
from codegen.runtime.parallel.experts.gradients import Sums
from codegen.runtime.parallel.experts.host import keep_on_host
from codegen.runtime.parallel.experts.offload import Offload
from codegen.runtime.parallel.experts.region import REGION, Region
from codegen.runtime.parallel.experts.weights import unstacked_in
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.installation import Installation, Usage, record_of
from codegen.runtime.transport.base import dtype_name
from codegen.runtime.transport.profile.offload_share import Share, agree_on_share


@attrs.frozen
class _Roles:
    """By axis: the ranks that split one batch of tokens, and those over which the experts' gradients are summed."""

    batch_group: str | None
    replicas: tuple[str, ...]
    divisor: int = 1


def apply_expert_parallel(model: nn.Module, installation: Installation) -> None:
    axes = installation.axes
    fetching = _share_and_cache(model, installation) if offloads(installation.plan) else None
    for site, record in installation.boundaries if EP in axes else ():
        if (kind := kind_of(site.contract.injection)) is None:
            continue
        axis, module, on = axes[EP], record.module, dict(record.collectives)
        settings, roles = settings_of(site.contract.injection), _roles(site, axes)
        if axis.replicas:
            on[REPLICAS] = Collectives(axis.replicas, paths.shown(site.path), module)
        ranks = Ranks(on[EP], on[roles.batch_group] if roles.batch_group else None, shares(settings.experts, axis.size))
        sums = Sums(on[EP], [on[name] for name in roles.replicas], roles.divisor, module if kind == LISTED else None)
        region = vars(module)[REGION] = Region(module, kind, settings, ranks, sums)
        record.usages.append(_usage(kind, settings, roles, axes))
        if fetching and settings.offload:
            _offload(region, installation, *fetching)
        averages = axis.fold and axis.fold.averaged > 1
        if averages:
            region.around = [model.get_submodule(outer) for outer in (site.path, *paths.ancestors(site.path))]
        for expert in region.experts:
            is_empty = not all(map(torch.numel, expert.parameters()))  # FSDP cannot reduce such a gradient
            for inner in expert.modules():
                record_of(inner).ignored_by = ("ddp", "fsdp") if averages else ("fsdp",) * is_empty


def _share_and_cache(model: nn.Module, installation: Installation) -> tuple[Share, ExpertCache]:
    """All ranks take the same share. Simulated ones have no machine, and so no profile."""
    if (group := installation.group) is None:
        return Share(), ExpertCache(0, "simulated")
    floats = (parameter for parameter in model.parameters() if parameter.is_floating_point())
    dtype = dtype_name(max(floats, key=torch.numel).dtype)
    share = agree_on_share(
        lambda value: [each for _, each in sorted(group.gather(value).items())], group.device_type, dtype
    )
    return share, ExpertCache.for_device(group.device_type)


def _offload(region: Region, installation: Installation, share: Share, cache: ExpertCache) -> None:
    fold, ranks = installation.axes[EP].fold, region.ranks
    has_copies = any(
        axis.size > (fold.spans[name] if fold else 1) for name, axis in installation.axes.items() if name != EP
    )
    device_type = installation.group.device_type if installation.group else None
    unstacked = frozenset(() if region.kind == LISTED else unstacked_in(region.module))
    region.offload = Offload(ranks.group, ranks.own, share, cache, has_copies, device_type, unstacked)
    for holder in region.experts if device_type else ():
        keep_on_host(holder, device_type or "", cache)
    record_of(region.module).usages.append(Usage(remarks=(f"the experts are offloaded: {share}", str(cache))))


def _usage(kind: str, settings: Settings, roles: _Roles, axes: Mapping[str, Axis]) -> Usage:
    axis = axes[EP]
    gathers = [(roles.batch_group, "all_gather")] if roles.batch_group else []
    few = roles.batch_group == EP and settings.few_tokens > 0
    reduces = [(EP, "all_reduce")] * few
    forward = [(EP, "all_gather"), (EP, "all_to_all"), *gathers, *reduces]
    backward = [(EP, "all_to_all"), *gathers, *reduces, *((a, "all_reduce") for a in roles.replicas if a in axes)]
    backward += [(EP, "all_reduce")] * (kind == LISTED)
    remarks = [f"experts by rank {[len(share) for share in shares(settings.experts, axis.size)]}"]
    if few:
        remarks += [f"for a few tokens (up to {settings.few_tokens}), as in decoding, one all_reduce and no dispatch"]
    if axis.fold:
        remarks.append(f"ep is folded over {axis.fold}")
        if REPLICAS in roles.replicas:
            remarks.append(f"expert gradients are summed over {len(axis.fold.replicas)} replicas")
        if axis.fold.averaged > 1:
            remarks.append("the experts average their own gradients, and DDP and FSDP leave them alone")
    return Usage(tuple(forward), tuple(backward), remarks=tuple(remarks))


def without_sums(sites: Mapping[str, Site]) -> Mapping[str, Site]:
    """A region sums its experts' gradients itself: only it knows which ranks hold the same ones."""
    kinds = {path: kind for path, site in sites.items() if (kind := kind_of(site.contract.injection))}

    def changed(site: Site) -> Site:
        kind = next((kinds[at] for at in (site.path, *paths.ancestors(site.path)) if at in kinds), None)
        if kind is None or EP not in site.contract.axes:
            return site
        at = site.contract.axes.index(EP)
        own = (attrs.evolve(p, summed=()) if kind != LISTED or p.placements[at] != R else p for p in site.parameters)
        return attrs.evolve(site, parameters=tuple(own))

    return {path: changed(site) for path, site in sites.items()}


def _roles(site: Site, axes: Mapping[str, Axis]) -> _Roles:
    """Along an axis on which a site is rank-local, tokens or their gradients differ. Along the others they do not."""
    axis, others = axes[EP], [name for name in axes if name != EP]
    apart = tuple(name for name in others if name in site.contract.rank_local)
    if not axis.fold:
        return _Roles(EP, apart)
    fold, alike = axis.fold, [name for name in others if name not in apart]
    if math.prod(fold.spans[name] for name in alike) == axis.size:
        batch_group: str | None = EP
    else:
        batch_group = next((name for name in alike if fold.spans[name] == fold.sizes[name] > 1), None)
    if batch_group == EP and not apart:
        return _Roles(batch_group, ())
    copies = math.prod(fold.sizes[name] for name in alike) // (axes[batch_group].size if batch_group else 1)
    return _Roles(batch_group, (REPLICAS,) if axis.replicas else (), copies * fold.averaged)
