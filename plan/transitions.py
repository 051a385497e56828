"""The collectives that a change of placement takes, forward and backward."""

import itertools
from collections.abc import Iterable

from codegen.plan.placement import P, Partial, Placement, R, Sharded

Move = tuple[str, Placement, Placement]  # an axis, with the source and the target on it


def collective(src: Placement, dst: Placement) -> str:
    if isinstance(src, Partial):
        return "all_reduce" if dst == R else "reduce_scatter"
    if isinstance(dst, Partial):
        return "local"
    return "slice" if src == R else "all_gather" if dst == R else "all_to_all"


def in_order(moves: Iterable[Move]) -> tuple[Move, ...]:
    """The moves that run, one axis at a time. Axes that may shard one dimension are undone from the inside."""
    # An axis that stays as it is has to be undone only if it shards what a changing axis has sharded.
    inner = itertools.dropwhile(lambda move: move[1] == move[2], moves)
    involved = [(axis, src, dst) for axis, src, dst in inner if src != dst or isinstance(src, Sharded)]
    if any(may_share_dim(a, b) for x, y in itertools.combinations(involved, 2) for a in x[1:] for b in y[1:]):
        undone = [(axis, src, R) for axis, src, _ in reversed(involved)]
        involved = undone + [(axis, R, dst) for axis, _, dst in involved]
    result: list[Move] = []
    for axis, src, dst in involved:
        by_way_of_full = src != dst and (dst == P or may_share_dim(src, dst))
        result += [(axis, src, R), (axis, R, dst)] if by_way_of_full else [(axis, src, dst)]
    return tuple(move for move in result if move[1] != move[2])


def may_share_dim(first: Placement, second: Placement) -> bool:
    """Without the tensor, a negative and a positive dimension may be the same one."""
    if not isinstance(first, Sharded) or not isinstance(second, Sharded):
        return False
    return first.dim == second.dim or (first.dim < 0) != (second.dim < 0)
