"""What install does for expert parallelism."""

from collections.abc import Mapping

from torch import nn

from codegen.plan.contracts import Site
from codegen.runtime.axis import Axis, Usage


def bind(model: nn.Module, sites: Mapping[str, Site], axes: Mapping[str, Axis]) -> None:
    """Called once all sites are bound, if the plan has this axis."""


def usage(site: Site, axes: Mapping[str, Axis]) -> Usage:
    """For a site with one of this axis's built-in injections."""
    raise NotImplementedError
