"""A plan whose tensor parallelism only keeps the ranks of an `ep` axis from repeating each other's dense work.

Where the experts are folded over data-parallel ranks, no work is repeated, and only the experts' part of it is used.
"""

import attrs

from codegen.plan import paths
from codegen.plan.contracts import Site, resolve
from codegen.plan.experts import EP, kind_of
from codegen.plan.placement import R
from codegen.plan.records import TP, Plan


def experts_only(plan: Plan) -> Plan:
    sites = resolve(plan)
    kept = _of_experts(sites)
    entries = {key: entry for key, entry in plan.param_plan.items() if kept.intersection(paths.select(key, sites))}
    return attrs.evolve(
        plan,
        mesh_dim_names=(EP,),
        parallel_dims=attrs.evolve(plan.parallel_dims, tp_size=1, tp_on_ep=False),
        param_plan=entries,
        dataflow=(),
        source=attrs.evolve(plan.source, unreached={}),
    )


def as_simulated(plan: Plan) -> Plan:
    """Where freeze has given the experts the ranks of tp, a simulation needs no others."""
    dims = plan.parallel_dims
    is_folded = plan.has_derived_ep and dims.tp_size == dims.ep_size > dims.cp_size == 1
    return attrs.evolve(plan, parallel_dims=attrs.evolve(dims, tp_on_ep=True)) if is_folded else plan


def tangled(plan: Plan) -> list[str]:
    """The experts' modules whose generated code needs tp, and so would not run in `experts_only`."""
    sites = resolve(plan)
    return sorted(path for path in _of_experts(sites) if _uses_tp(sites[path]))


def _of_experts(sites: dict[str, Site]) -> set[str]:
    """The regions, and the members of a list of experts."""

    def belongs(site: Site) -> bool:
        at = site.contract.axes.index(EP)
        return bool(kind_of(site.contract.injection)) or any(each.placements[at] != R for each in site.parameters)

    return {path for path, site in sites.items() if belongs(site)}


def _uses_tp(site: Site) -> bool:
    contract, at = site.contract, site.contract.axes.index(TP)
    sides = [side for port in contract.ports for side in (port.src, port.dst) if side]
    sides += [parameter.placements for parameter in site.parameters]
    summed = any(TP in (*port.summed, *port.shared) for port in contract.ports)
    return summed or TP in contract.rank_local or any(side[at] != R for side in sides)
