"""The lines of one generated forward, and all that is at hand for writing them."""

import contextlib
from collections.abc import Iterator, Mapping

from codegen.emitter.arguments import Inputs
from codegen.emitter.layout import Code, Names, around, comment, lines
from codegen.emitter.namespace import Namespace
from codegen.emitter.signatures import parse_signature
from codegen.plan.contracts import Contract
from codegen.plan.records import ClassRecord

DEPTH = 2


class Body:
    """`names` are the forward's locals, and `sizes` those of the mesh's axes."""

    def __init__(self, contract: Contract, record: ClassRecord, namespace: Namespace, sizes: Mapping[str, int]) -> None:
        self.contract, self.record, self.namespace, self.sizes = contract, record, namespace, sizes
        self.names = Names(parameter.name for parameter in parse_signature(record.signature))
        self.inputs = Inputs(record, contract, self.names, namespace)
        self.lines: list[str] = []
        self._depth = DEPTH
        self._last_assignment: tuple[int, Code, str] | None = None  # its first line, value and remark

    def note(self, *remarks: str) -> None:
        self.lines += [line for remark in remarks for line in comment(remark, self._depth)]
        self._last_assignment = None

    def assign(self, target: str, value: Code, remark: str = "") -> None:
        self._last_assignment = len(self.lines), value, remark
        self.lines += lines(around(f"{target} = ", value), self._depth, remark)

    @contextlib.contextmanager
    def block(self, header: Code) -> Iterator[None]:
        self.lines += lines(header, self._depth)
        self._depth += 1
        yield
        self._depth -= 1
        self._last_assignment = None

    def return_last(self, name: str) -> None:
        """Return the variable that was assigned last. An assignment that ends the body becomes the return itself."""
        start, value, remark = self._last_assignment or (len(self.lines), name, "")
        self.lines[start:] = lines(around("return ", value), self._depth, remark)
