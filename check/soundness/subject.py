"""A plan with all that is known of its model, indexed once for every rule."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal

from codegen.plan import paths
from codegen.plan.context import kind_of
from codegen.plan.contracts import Inventory, Placements, Port, Site, resolve
from codegen.plan.paths import PathTable
from codegen.plan.placement import Placement, R, Sharded
from codegen.plan.records import Plan, placements_on

# The dimension of `weight` that runs along the output features, for the layers whose arithmetic is known.
OUTPUT_DIM = {"Linear": 0, "Conv1D": 1, "Embedding": 1}


def is_opaque(site: Site) -> bool:
    """Whether an injection decides what the module computes. Those of cp run its own forward."""
    return site.contract.injection is not None and not kind_of(site.contract.injection)


class Subject:
    def __init__(self, plan: Plan, live: Inventory | None, signatures: Mapping[str, str]) -> None:
        self.plan = plan
        self.is_live = live is not None
        self.inventory = live or Inventory.recorded(plan)
        self.shapes = self.inventory.shapes if self.inventory else {}
        self.signatures = {name: record.signature for name, record in plan.source.classes.items()} | dict(signatures)
        self.axes: tuple[str, ...] = plan.mesh_dim_names
        self.sizes = plan.axis_sizes
        self.sites = resolve(plan, self.inventory)
        self.boundaries = [site for site in self.sites.values() if site.entry.boundary or site.contract.injection]
        self.is_transformer = plan.source.model_type is not None
        # Only the caller of a hand-written plan's model may pass shards in or take shards out.
        self.covers_model = self.is_transformer or bool(plan.dataflow)
        self.declared: dict[str, Placements] = {
            paths.join(path, name): placements_on(layout, self.axes)
            for path, site in self.sites.items()
            for name, layout in site.entry.params.items()
        }
        self._class_names = PathTable[str](dict(plan.boundary_classes.items()))
        # With no inventory a site's path may hold a `*`, and still enclose paths that are written out.
        self._site_at = self.sites.get if self.inventory else PathTable(self.sites).get
        self.inner: dict[str, list[Site]] = defaultdict(list)
        for site in self.boundaries:
            for outer in self.around(site.path):
                self.inner[outer.path].append(site)

    def around(self, path: str) -> list[Site]:
        """The sites that enclose a module or a parameter, nearest first."""
        return [site for outer in paths.ancestors(path) if (site := self._site_at(outer))]

    def is_nested_in_local_work(self, site: Site, axis: str) -> bool:
        """There, a tensor declared `R` is whatever this rank holds."""
        return any(axis in outer.contract.rank_local for outer in self.around(site.path)[:1])

    def is_injected(self, path: str) -> bool:
        """Whether a user's function runs in place of, or around, the code that uses this parameter or module."""
        return any(map(is_opaque, self.around(path)))

    def placement(self, parameter: str, axis: str) -> Placement:
        return self.declared[parameter][self.axes.index(axis)] if parameter in self.declared else R

    def class_of(self, module: str) -> str | None:
        """The class's bare name, though a plan may give it with its module."""
        if self.inventory:
            return self.inventory.classes.get(module, "").rpartition(".")[2] or None
        # Every `*_proj` of transformers is a Linear, but for GPT-2's `c_proj`.
        by_name = self.is_transformer and module.endswith("_proj") and not module.endswith(".c_proj")
        return (self._class_names.get(module) or "").rpartition(".")[2] or ("Linear" if by_name else None)

    def rank_of(self, parameter: str) -> int | None:
        if parameter in self.shapes:
            return len(self.shapes[parameter])
        module, _, name = parameter.rpartition(".")
        return {"weight": 2, "bias": 1}.get(name) if self.class_of(module) in OUTPUT_DIM else None

    def role(self, parameter: str, axis: str) -> Literal["column", "row"] | None:
        """How the weight of a linear layer is sharded. None for any other parameter."""
        module, _, name = parameter.rpartition(".")
        layer, placement = self.class_of(module), self.placement(parameter, axis)
        if name != "weight" or layer not in ("Linear", "Conv1D") or not isinstance(placement, Sharded):
            return None
        return "column" if placement.dim % 2 == OUTPUT_DIM[layer] else "row"

    def is_self_contained(self, parameter: str, axis: str) -> bool:
        """Whether its layer takes and gives full tensors, so that no other code sees its shards."""
        site = self.sites.get(parameter.rpartition(".")[0])
        if site is None or self.role(parameter, axis) is None:
            return False
        inputs, outputs = self.moves(site.contract.inputs, axis), self.moves(site.contract.outputs, axis)
        outside = [src for src, _ in inputs] + [dst for _, dst in outputs]
        return set(outside) == {R} and any(src != dst for src, dst in inputs + outputs)

    def moves(self, ports: Iterable[Port], axis: str) -> list[tuple[Placement, Placement]]:
        at = self.axes.index(axis)
        return [(port.src[at], port.dst[at]) for port in ports]

    def sources(self, ports: Iterable[Port], axis: str) -> set[Placement]:
        """What these ports hold before their transitions, other than `R`."""
        return {src for src, _ in self.moves(ports, axis) if src != R}

    def targets(self, ports: Iterable[Port], axis: str) -> set[Placement]:
        """What these ports hold after their transitions, other than `R`."""
        return {dst for _, dst in self.moves(ports, axis) if dst != R}
