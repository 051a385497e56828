"""Each module of an installed model knows where it stands, so that what is added to it later can be fitted in."""

import copy
from collections.abc import Mapping

import attrs
from torch import nn

from codegen.plan import paths
from codegen.plan.contracts import Site
from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.collectives.engine import collectives_for
from codegen.runtime.sharding.axis import Axis, Wire

_PLACE = "_parallel_place"


@attrs.frozen(eq=False)
class Place:
    """`site` is the module's own, or else the innermost around it."""

    path: str
    site: Site | None
    axes: Mapping[str, Axis]
    wires: list[Wire]

    @property
    def own_site(self) -> Site | None:
        return self.site if self.site and self.site.path == self.path else None

    @property
    def rank_local(self) -> tuple[str, ...]:
        return self.site.contract.rank_local if self.site else ()

    def open(self, module: nn.Module) -> dict[str, Collectives]:
        """New collectives, which the op log and debug mode see."""
        opened = {name: collectives_for(axis, paths.shown(self.path), module) for name, axis in self.axes.items()}
        for collectives in opened.values():
            collectives.wire.watch(self.wires[0].watchers if self.wires else ())
            self.wires.append(collectives.wire)
        return opened

    def __deepcopy__(self, memo: dict[int, object]) -> "Place":
        return attrs.evolve(self, wires=copy.deepcopy(self.wires, memo))


def mark_places(model: nn.Module, sites: Mapping[str, Site], axes: Mapping[str, Axis], wires: list[Wire]) -> None:
    for path, module in model.named_modules():
        site = next((sites[outer] for outer in (path, *paths.ancestors(path)) if outer in sites), None)
        vars(module)[_PLACE] = Place(path, site, axes, wires)


def place_of(module: nn.Module | None) -> Place | None:
    return getattr(module, "__dict__", {}).get(_PLACE)


def installation_of(model: nn.Module) -> Place | None:
    return next(filter(None, map(place_of, model.modules())), None)
