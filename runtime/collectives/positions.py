"""A size is the shard's, and a position the full tensor's. A loop that mixes them would stop at the shard's end."""

from types import FrameType
from typing import Any

from codegen.plan.errors import ShardError
from codegen.runtime.collectives.operator_kinds import SIZES
from codegen.runtime.sharding.spec import ShardSpec

_measured: dict[str, tuple[int, Any]] = {}  # by tensor's name, the last call of a function that read its size


def require_one_meaning(operator: str, args: Any, spec: Any, frame: FrameType) -> None:
    """Refuses a slice that reaches the shard's end, and not the full tensor's, in a call that has read the size."""
    if not isinstance(spec, ShardSpec):
        return
    if operator in SIZES:
        _measured[spec.name] = id(frame), frame.f_code
    elif operator in ("__getitem__", "__setitem__") and _measured.get(spec.name) == (id(frame), frame.f_code):
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        for _, split in spec.splits:
            part = index[split.dim] if split.dim < len(index) else None
            start, stop = (part.start or 0, part.stop) if isinstance(part, slice) else (0, None)
            if type(start) is not int or type(stop) is not int:
                continue
            if stop < split.extent and any(0 <= start < size <= stop for size in split.sizes):
                raise ShardError(
                    f"this code reads the size of {spec.name}, which is the shard's, and slices up to it, which picks "
                    "from the full tensor. Take the size from the config, or use `with codegen.whole(parameter)` for "
                    "the full tensor, or `codegen.local(parameter)` for this rank's shard"
                )
