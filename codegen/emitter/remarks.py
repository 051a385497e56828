"""What the generated file says about a tensor that crosses a boundary: its placements, and its collectives."""

from codegen.emitter.layout import prose
from codegen.emitter.shards import label
from codegen.plan import transitions
from codegen.plan.contracts import Placements, Port
from codegen.plan.gradients import Axes
from codegen.plan.placement import P, Placement, R, RangeShard, Sharded, StridedShard, Zigzag

SUMMED = "backward: all_reduce"
SHARED = "backward: each rank keeps a share"


def name_of(side: str, port: Port) -> str:
    return prose(port.name) if port.name.startswith(side) else f"{side} {prose(port.name)}"


def on(axis: str, axes: Axes) -> str:
    return f"{axis} " if len(axes) > 1 else ""


def placements(axes: Axes, src: Placements, dst: Placements) -> str:
    """`P(sum) -> R`, or with several axes `cp S(1), tp P(sum) -> R`."""
    moves = [
        on(axis, axes) + (label(before) if before == after else f"{label(before)} -> {label(after)}")
        for axis, before, after in zip(axes, src, dst, strict=False)
        if (before, after) != (R, R)
    ]
    return ", ".join(moves) or "R"


def redistribution(axes: Axes, port: Port) -> str:
    """Each move that the engine makes, with its collectives."""
    moves = transitions.in_order(zip(axes, port.src, port.dst, strict=True))
    clauses = [f"{on(axis, axes)}{label(src)} -> {label(dst)}: {_collectives(src, dst)}" for axis, src, dst in moves]
    return "; ".join(clauses)


def backward(what: str, over: Axes, axes: Axes) -> list[str]:
    return [what + (f" over {', '.join(over)}" if len(axes) > 1 else "")] if over else []


def _collectives(src: Placement, dst: Placement) -> str:
    ahead = transitions.collective(src, dst)
    if dst in (R, P):
        return ahead
    if isinstance(dst, Zigzag):
        return "slice; backward: all_gather, or all_reduce if too short to shard"
    if isinstance(src, RangeShard | StridedShard) or isinstance(dst, RangeShard | StridedShard):
        return ("slice" if src == R else f"{transitions.collective(src, R)}, then slice") + f"; {SUMMED}"
    return f"{ahead}; backward: {'all_to_all' if isinstance(src, Sharded) else 'all_gather'}"
