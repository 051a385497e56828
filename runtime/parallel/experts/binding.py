"""What install does for expert parallelism."""

import math
from collections.abc import Mapping

import attrs
import torch
from torch import nn

from codegen.plan import paths
from codegen.plan.contracts import Site
from codegen.plan.experts import EP, LISTED, kind_of, settings_of, shares
from codegen.plan.placement import R
from codegen.runtime.collectives.engine import collectives_for
from codegen.runtime.install.model_checks import INSTALLED
from codegen.runtime.parallel.experts.exchange import Ranks
from codegen.runtime.parallel.experts.folding import REPLICAS, FoldedAxis
from codegen.runtime.parallel.experts.gradients import Sums
from codegen.runtime.parallel.experts.region import REGION, Region
from codegen.runtime.parallel.experts.wrappers import hide_from_ddp, hide_from_fsdp
from codegen.runtime.sharding.axis import Axis, Usage


@attrs.frozen
class _Roles:
    """By axis: the ranks that split one batch of tokens, and those over which the experts' gradients are summed."""

    team: str | None
    replicas: tuple[str, ...]
    divisor: int = 1


def bind(model: nn.Module, sites: Mapping[str, Site], axes: Mapping[str, Axis]) -> None:
    """Called once all sites are bound, if the plan has this axis."""
    folded = axis if isinstance(axis := axes[EP], FoldedAxis) else None
    experts = []
    for path, site in sites.items():
        module = model.get_submodule(path)
        if (kind := kind_of(site.contract.injection)) is None or REGION in vars(module):
            continue
        settings, roles = settings_of(site.contract.injection), _roles(site, axes)
        on = {name: vars(module)[name] for name in axes}
        if folded and folded.replicas:
            on[REPLICAS] = collectives_for(folded.replicas, paths.shown(path), module)
            vars(model)[INSTALLED].append(on[REPLICAS].wire)
        ranks = Ranks(on[EP], on[roles.team] if roles.team else None, shares(settings.experts, axis.size))
        sums = Sums(on[EP], [on[name] for name in roles.replicas], roles.divisor, module if kind == LISTED else None)
        region = vars(module)[REGION] = Region(module, kind, settings, ranks, sums)
        experts += region.experts
        if folded and folded.fold.averaged > 1:
            region.around = [model.get_submodule(outer) for outer in (path, *paths.ancestors(path))]
    if folded and folded.fold.averaged > 1:
        hide_from_ddp(model, experts)
        hide_from_fsdp(experts)
    else:  # it cannot reduce the gradient of an empty parameter
        hide_from_fsdp([expert for expert in experts if not all(map(torch.numel, expert.parameters()))])


def usage(site: Site, axes: Mapping[str, Axis]) -> Usage:
    """For a site with one of this axis's built-in injections."""
    settings, roles, axis = settings_of(site.contract.injection), _roles(site, axes), axes[EP]
    gathers = [(roles.team, "all_gather")] if roles.team else []
    few = roles.team == EP and settings.few_tokens > 0
    reduces = [(EP, "all_reduce")] * few
    forward = [(EP, "all_gather"), (EP, "all_to_all"), *gathers, *reduces]
    backward = [(EP, "all_to_all"), *gathers, *reduces, *((a, "all_reduce") for a in roles.replicas if a in axes)]
    backward += [(EP, "all_reduce")] * (kind_of(site.contract.injection) == LISTED)
    remarks = [f"experts by rank {[len(share) for share in shares(settings.experts, axis.size)]}"]
    if few:
        remarks.append(
            f"for a few tokens (up to {settings.few_tokens}), as in decoding, one all_reduce and no dispatch"
        )
    if isinstance(axis, FoldedAxis):
        remarks.append(f"ep is folded over {axis.fold}")
        if REPLICAS in roles.replicas:
            remarks.append(f"expert gradients are summed over {len(axis.fold.replicas)} replicas")
        if axis.fold.averaged > 1:
            remarks.append("the experts average their own gradients, and DDP and FSDP leave them alone")
    return Usage(tuple(forward), tuple(backward), tuple(remarks))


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
    if not isinstance(axis, FoldedAxis):
        return _Roles(EP, apart)
    fold, alike = axis.fold, [name for name in others if name not in apart]
    if math.prod(fold.spans[name] for name in alike) == axis.size:
        team: str | None = EP
    else:
        team = next((name for name in alike if fold.spans[name] == fold.sizes[name] > 1), None)
    if team == EP and not apart:
        return _Roles(team, ())
    copies = math.prod(fold.sizes[name] for name in alike) // (axes[team].size if team else 1)
    return _Roles(team, (REPLICAS,) if axis.replicas else (), copies * fold.averaged)
