"""The statements of a generated forward, and what is at hand for writing its call."""

from collections.abc import Mapping

import attrs

from codegen.emitter.arguments import Inputs
from codegen.emitter.layout import Code, Names, around, comment, lines
from codegen.emitter.namespace import Namespace
from codegen.plan.contracts import Contract

DEPTH = 2


@attrs.frozen
class Statement:
    """`target = value`, or a bare statement if there is no target, or a bare remark if there is no value."""

    target: str | None
    value: Code | None
    remark: str = ""
    nested: int = 0

    def lines(self) -> list[str]:
        depth = DEPTH + self.nested
        if self.value is None:
            return comment(self.remark, depth)
        return lines(around(f"{self.target} = " if self.target else "", self.value), depth, self.remark)


def note(remark: str) -> Statement:
    return Statement(None, None, remark)


@attrs.frozen
class Scope:
    """For a built-in injection's statements, the last of which assigns `result`. `names` are the forward's locals."""

    result: str
    contract: Contract
    inputs: Inputs
    names: Names
    namespace: Namespace
    sizes: Mapping[str, int]
