"""A schedule as data. Field names are the keys of one that is written out in a plan.

A *partial* is attention over some of the keys: the buffers `NAME.m`, `NAME.l` and `NAME.o`. Steps call it `NAME`.
"""

from typing import Any, Literal

import attrs

from codegen.plan.errors import PlanError
from codegen.plan.records import ONE_OR_MORE

KEYWORD = "decode_merge"
LOCAL_SPACES = ("scratch", "persistent")
PAYLOAD_SHAPES: dict[str, tuple[str | int, ...]] = {"m": ("rows", 1), "l": ("rows", 1), "o": ("rows", "width")}

Space = Literal["scratch", "persistent", "cache", "output"]


class ScheduleError(PlanError):
    """A schedule cannot be read, or would not give every rank the full attention."""

    def __init__(self, cause: str, fix: str = "correct the schedule, or name a built-in one") -> None:
        super().__init__(cause)
        self.fix = fix


@attrs.frozen
class Buffer:
    """`rows` stands for batch x query heads x new tokens, `width` for a value's, and `keys` for this rank's count."""

    shape: tuple[Any, ...]
    dtype: Literal["float32", "bfloat16", "float16", "model"]
    space: Space

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@attrs.frozen
class Step:
    """With no `rank`, every rank takes the step. `peer` is the other end of a message, or a broadcast's root."""

    op: Literal["load", "send", "receive", "merge", "copy_to", "write", "broadcast"]
    dst: str | None = None
    src: tuple[str, ...] = attrs.field(default=(), metadata=ONE_OR_MORE)
    rank: int | None = None
    peer: int | None = None

    def __str__(self) -> str:
        direction = "to" if self.op == "send" else "root" if self.op == "broadcast" else "from"
        peer = [] if self.peer is None else [f"{direction} {self.peer}"]
        return f"{self.op}({', '.join([*filter(None, [self.dst]), *self.src, *peer])})"


@attrs.frozen
class Schedule:
    """Each rank takes its steps in the order of the list."""

    buffers: dict[str, Buffer]
    steps: tuple[Step, ...]

    def members(self, name: str) -> tuple[str, ...]:
        """The buffers that a name in a step stands for."""
        return (name,) if name in self.buffers else payloads(name)

    def place(self, index: int) -> str:
        step = self.steps[index]
        return f"steps[{index}], {step}{'' if step.rank is None else f' on rank {step.rank}'}"


def payloads(partial: str) -> tuple[str, ...]:
    return tuple(f"{partial}.{payload}" for payload in PAYLOAD_SHAPES)


def partial_buffers(name: str, space: Space) -> dict[str, Buffer]:
    return {f"{name}.{payload}": Buffer(shape, "float32", space) for payload, shape in PAYLOAD_SHAPES.items()}
