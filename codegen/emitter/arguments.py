"""How a generated forward takes its arguments, finds the declared ones, and passes them on."""

from collections.abc import Sequence
from inspect import Parameter

from codegen.emitter.layout import Code, Names, around, call, literal, string
from codegen.emitter.namespace import Namespace
from codegen.emitter.signatures import POSITIONAL, VARIADIC, parse_signature
from codegen.plan.contracts import Contract
from codegen.plan.errors import PlanError, suggestion
from codegen.plan.records import ClassRecord


def declaration(parameters: Sequence[Parameter], parent: str, namespace: Namespace) -> Code:
    items: list[Code] = ["self"]
    kinds = [parameter.kind for parameter in parameters]
    for at, parameter in enumerate(parameters):
        name, kind, default = parameter.name, parameter.kind, parameter.default
        if kind == Parameter.KEYWORD_ONLY and kinds.index(kind) == at and Parameter.VAR_POSITIONAL not in kinds:
            items.append("*")
        if kind in VARIADIC:
            items.append(("*" if kind == Parameter.VAR_POSITIONAL else "**") + name)
        elif default is Parameter.empty:
            items.append(name)
        else:
            items.append(around(f"{name}=", namespace.default(parent, name) if default is ... else literal(default)))
        if kind == Parameter.POSITIONAL_ONLY and kind not in kinds[at + 1 :]:
            items.append("/")
    return around("def ", call("forward", *items), ":")


class Inputs:
    """The expression that holds each declared input, and those that hold all the others."""

    def __init__(self, record: ClassRecord, contract: Contract, names: Names, namespace: Namespace) -> None:
        self._namespace, self._record, parameters = namespace, record, parse_signature(record.signature)
        self._named = [parameter for parameter in parameters if parameter.kind not in VARIADIC]
        self.names = [parameter.name for parameter in self._named]
        self._args, self._kwargs = (next((p.name for p in parameters if p.kind == kind), None) for kind in VARIADIC)
        self.extra = names.claim("extra")
        self._extra_keys: list[str] = []
        # An idle input has to be found only to keep it out of the others.
        wanted = [port for port in contract.inputs if not (port.idle and contract.other_inputs.idle)]
        alone = len(contract.inputs) == 1
        self.declared = {port.name: self._find(port.name, alone) for port in wanted}
        first = self.names[0] if self._named and self._named[0].kind in POSITIONAL else "0"
        first = contract.inputs[0].name if alone and not self._named else first
        self.first = self._find(first, True) if contract.lookup_axis else None
        self.without_grad = {*record.without_grad, self.first}  # a lookup takes token ids

    @property
    def others(self) -> list[str]:
        variadic = [f"{self.extra}.rest"] if self._extra_keys else filter(None, (self._args, self._kwargs))
        holders = [*(name for name in self.names if name not in self.declared.values()), *variadic]
        return [holder for holder in holders if holder not in self.without_grad]

    def require(self, name: str | None) -> None:
        if name not in self.names:
            raise PlanError(f"its forward has no argument {str(name)[:80]!r}{suggestion(str(name), self.names)}")

    def collected(self) -> Code | None:
        """The value of `extra`, if declared inputs arrive in `*args` or `**kwargs`."""
        arguments = self._args or "()", self._kwargs or "{}", *map(string, self._extra_keys)
        return call(self._namespace.helper("Arguments"), *arguments) if self._extra_keys else None

    def flag(self, name: str) -> Code:
        if name in self.names:
            return name
        return call(f"{self._kwargs}.get", string(name)) if self._kwargs else "None"

    def passed(self, keywords: Sequence[Code] = (), to_parent: bool = True) -> list[Code]:
        """A user's function gets no None that it did not ask for, whatever the parent's forward takes."""
        takes_none = self._record.takes_none if to_parent else ()
        by_position: list[Code] = []
        by_keyword: list[Code] = []
        optional: list[Code] = []
        for parameter in self._named:
            name, kind, default = parameter.name, parameter.kind, parameter.default
            # A decorator may know an argument by another name, unless it is one that reads **kwargs.
            as_keyword = self._kwargs and not self._args and default is not Parameter.empty
            if kind == Parameter.POSITIONAL_ONLY or (kind in POSITIONAL and not as_keyword):
                by_position.append(name)
            else:
                omitted = default is None and self._kwargs and name not in takes_none
                (optional if omitted else by_keyword).append(f"{name}={name}")
        if self._args:
            by_position.append(f"*{self.extra}.args" if self._extra_keys else f"*{self._args}")
        by_keyword += keywords
        if optional:
            by_keyword.append(call("**" + self._namespace.helper("given"), *optional))
        if self._kwargs:
            by_keyword.append(f"**{self.extra}.kwargs" if self._extra_keys else f"**{self._kwargs}")
        return by_position + by_keyword

    def _find(self, name: str, alone: bool) -> str:
        if name in self.names:
            return name
        positional = [parameter.name for parameter in self._named if parameter.kind in POSITIONAL]
        position = int(name) if name.isdecimal() and len(name) < 6 else None
        if position is not None and position < len(positional) and not self._args:
            return positional[position]
        if position is not None and self._args:
            name = str(position)
        elif alone and (positional or (self._named and not self._args)):
            return self.names[0]
        elif not self._args and not self._kwargs:
            self.require(name)
        if name not in self._extra_keys:
            self._extra_keys.append(name)
        return f"{self.extra}[{string(name)}]"
