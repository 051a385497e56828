"""Every gradient sum that a plan implies is derived here.

A boundary is *rank-local* on an axis when its work differs across that axis. Inside it, each rank holds
only its own share of a replicated tensor's gradient; outside, each rank holds all of it. So a replicated
tensor has its gradient summed on the way in, and shared out on the way out, and the replicated
parameters inside have theirs summed.
"""

from collections.abc import Sequence

from codegen.plan.forms import Form
from codegen.plan.placement import Placement, R, has_copies
from codegen.plan.records import Entry, placement_on

Axes = tuple[str, ...]


def rank_local_axes(entry: Entry, form: Form, axes: Sequence[str], around: Axes) -> Axes:
    """The axes on which the work inside a boundary is rank-local, given those of the code `around` it."""
    first_output = entry.out_src.get(entry.output_names[0]) if entry.output_names else None

    def is_local(axis: str) -> bool:
        if placement_on(first_output, axis) != R or (entry.rank_local and axis == "tp"):
            return True
        if entry.rank_local is False and axis == "tp":
            return False
        # Moving its first output off R marks an island of replicated work. Anything else just goes along.
        island = form != Form.IDENTITY and any(
            placement_on(entry.out_dst.get(name), axis) != R for name in entry.output_names[:1]
        )
        return axis in around and not island

    return tuple(filter(is_local, axes))


def crossing(
    src: Sequence[Placement], dst: Sequence[Placement], axes: Axes, left: Axes, entered: Axes
) -> tuple[Axes, Axes]:
    """For a tensor that leaves one kind of code and enters another, the axes on which its gradient is
    shared out before the transition, and those on which it is summed after it."""
    shared = {axis for axis, placement in zip(axes, src, strict=True) if placement == R and axis in left}
    summed = {axis for axis, placement in zip(axes, dst, strict=True) if placement == R and axis in entered}
    return tuple(sorted(shared - summed)), tuple(sorted(summed - shared))


def parameter_sums(placements: Sequence[Placement], axes: Axes, used_in: Axes) -> Axes:
    """The axes over which a parameter's gradient is summed, given where the code that uses it is rank-local."""
    pairs = zip(axes, placements, strict=True)
    return tuple(axis for axis, placement in pairs if (placement == R and axis in used_in) or has_copies(placement))
