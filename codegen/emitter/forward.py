"""The body of one generated forward: the way in, the call, and the way out."""

import json
from collections.abc import Mapping, Sequence

import attrs

from codegen.emitter import context, experts, remarks
from codegen.emitter.arguments import Inputs
from codegen.emitter.layout import Code, Group, Names, around, call, fits, literal, string
from codegen.emitter.namespace import Namespace
from codegen.emitter.signatures import parse_signature
from codegen.emitter.statements import DEPTH, Scope, Statement, note
from codegen.plan.builtins import builtin_axis
from codegen.plan.contracts import Contract, Port
from codegen.plan.convert import is_dotted_name
from codegen.plan.errors import PlanError
from codegen.plan.forms import Form
from codegen.plan.placement import Placement, R, RangeShard
from codegen.plan.records import ClassRecord, Injection, Target

LOCAL_NAMES = ("extra", "outside", "output", "outputs")
_BUILT_IN = {"ep": experts.statements, "cp": context.statements}


class Forward:
    def __init__(self, contract: Contract, record: ClassRecord, namespace: Namespace, sizes: Mapping[str, int]) -> None:
        self._contract, self._helper, self._function = contract, namespace.helper, namespace.function
        self._namespace, self._sizes = namespace, sizes
        self._names = Names(parameter.name for parameter in parse_signature(record.signature))
        self._inputs = Inputs(record, contract, self._names, namespace)
        self._outside = self._names.claim("outside")
        plain = record.module.startswith("torch.nn") and record.qualname in ("Linear", "Embedding")
        self._returns_tensor = (contract.returns_tensor or plain) and len(contract.outputs) <= 1

    def lines(self) -> list[str]:
        return [line for statement in [*self._entry(), *self._call_and_exit()] for line in statement.lines()]

    def _entry(self) -> list[Statement]:
        contract, inputs = self._contract, self._inputs
        statements = [Statement(None, statement) for statement in inputs.opening()]
        for port in contract.inputs:
            if inputs.declared.get(port.name, "") in inputs.without_grad:
                port = attrs.evolve(port, shared=(), summed=())
            statements += self._unchanged("input", port) if port.idle else self._cross(inputs.declared[port.name], port)
        for alike in zip(*(self._cross(holder, contract.other_inputs) for holder in inputs.others), strict=True):
            statements += [note(f"other arguments: {alike[0].remark}"), *(attrs.evolve(s, remark="") for s in alike)]
        if inputs.first:
            rows = call(f"self.{contract.lookup_axis}.local_rows", inputs.first)
            statements.append(Statement(f"{inputs.first}, {self._outside}", rows, "this rank's rows of the table"))
        return statements

    def _call_and_exit(self) -> list[Statement]:
        contract = self._contract
        untouched = all(port.idle and not port.on_request for port in (*contract.outputs, contract.other_outputs))
        if untouched and not contract.deferred_biases and not contract.lookup_axis:
            notes = [statement for port in contract.outputs for statement in self._unchanged("output", port)]
            return [*notes, *_returning(self._call("output"))]
        if self._returns_tensor:
            output = self._names.claim("output")
            called, leaving = self._call(output), self._exit([output], None if contract.outputs else output)
            foldable = leaving and leaving[-1].value and not leaving[-1].nested
            return called + (_returning(leaving) if foldable else [*leaving, Statement(None, f"return {output}")])
        outputs, keys = self._names.claim("outputs"), [string(port.name) for port in contract.outputs]
        return [
            *self._call(outputs),
            Statement(outputs, call(self._helper("Outputs"), outputs, *keys)),
            *self._exit([f"{outputs}[{key}]" for key in keys], f"{outputs}.rest"),
            Statement(None, f"return {outputs}.pack()"),
        ]

    def _invocation(self) -> Code:
        rule = self._contract.injection or Injection()
        if rule.local_compute_fn:
            if self._wraps_self(rule):
                raise PlanError("a local_compute_fn replaces the forward, so its inner_wrapper needs an inner_target")
            return call(self._function(rule.local_compute_fn), "self", *self._passed(rule.local_compute_fn))
        if rule.inner_wrapper and self._wraps_self(rule):
            return call(
                self._function(rule.inner_wrapper), "self", "super().forward", *self._passed(rule.inner_wrapper)
            )
        return call("super().forward", *self._inputs.passed())

    @staticmethod
    def _wraps_self(rule: Injection) -> bool:
        return rule.inner_wrapper is not None and rule.inner_target in (None, "", "self")

    def _passed(self, target: Target) -> list[Code]:
        if twice := sorted(set(target.keywords) & set(self._inputs.names)):
            raise PlanError(f"the keyword {twice[0]!r} for {target.path} is also an argument of its forward")
        return self._inputs.passed(_keywords(target), to_parent=False)

    def _call(self, target: str) -> list[Statement]:
        contract, rule = self._contract, self._contract.injection or Injection()
        contexts: list[Code] = []
        if contract.deferred_biases:
            contexts.append(call(self._helper("without_bias"), "self", *map(string, contract.deferred_biases)))
        if contract.split_biases:
            contexts.append(call("self.tp.split_bias", *map(string, contract.split_biases)))
        if axis := builtin_axis(rule):
            statements = _BUILT_IN[axis](
                Scope(target, contract, self._inputs, self._names, self._namespace, self._sizes)
            )
        else:
            statements = [Statement(target, self._invocation())]
        if not axis and rule.inner_wrapper and rule.inner_target and not self._wraps_self(rule):
            wrapping = string(rule.inner_target), self._function(rule.inner_wrapper), *_keywords(rule.inner_wrapper)
            contexts.append(call(self._helper("wrapped"), "self", *wrapping))
        if not contexts:
            return statements
        header = around("with ", contexts[0], ":") if len(contexts) == 1 else f"with {', '.join(map(str, contexts))}:"
        if len(contexts) > 1 and not fits(header, DEPTH):
            header = Group("with (", tuple(contexts), "):")
        return [
            Statement(None, header),
            *(attrs.evolve(statement, nested=statement.nested + 1) for statement in statements),
        ]

    def _exit(self, holders: Sequence[str], rest: str | None) -> list[Statement]:
        contract = self._contract
        if contract.deferred_biases and not contract.outputs:
            raise PlanError("it has deferred_bias_params, but no output to add them to")
        statements = []
        if contract.lookup_axis:
            zeroed = call(f"self.{contract.lookup_axis}.zero_rows", holders[0], self._outside)
            statements.append(Statement(holders[0], zeroed, "other ranks fill these in"))
        for holder, port in zip(holders, contract.outputs, strict=False):
            biases = contract.deferred_biases if port is contract.outputs[0] else ()
            crossing = self._cross(holder, port, biases=biases)
            statements += self._on_request(holder, port.on_request, crossing) if port.on_request else crossing
            statements += self._unchanged("output", port) if port.idle else []
        return statements + (self._cross(rest, contract.other_outputs) if rest else [])

    def _on_request(self, holder: str, flag: str, statements: Sequence[Statement]) -> list[Statement]:
        asked = call(self._helper("requested"), "self", string(flag), self._inputs.flag(flag))
        dropped = Statement(holder, "None", nested=1)
        if not statements:
            return [Statement(None, around("if not ", asked, ":")), dropped]
        indented = [attrs.evolve(statement, nested=1) for statement in statements]
        return [Statement(None, around("if ", asked, ":")), *indented, Statement(None, "else:"), dropped]

    def _unchanged(self, side: str, port: Port) -> list[Statement]:
        if self._contract.form != Form.GENERIC:
            return []
        stays = remarks.placements(self._contract.axes, port.src, port.dst)
        return [note(f"{remarks.name_of(side, port)} stays {stays}")]

    def _cross(self, holder: str, port: Port, biases: Sequence[str] = ()) -> list[Statement]:
        """Take one value across the boundary: share its gradient, move it, add biases, sum its gradient."""
        axes, summed = self._contract.axes, list(port.summed)
        calls = [(call(f"self.{axis}.share_grad", holder), f"R; {remarks.SHARED}") for axis in port.shared]
        if port.op:
            remark = remarks.placements(axes, port.src, port.dst)
            options = [] if port.op.tensor_dim is None else [f"dim={port.op.tensor_dim}"]
            if port.op.kind == "all_gather" and "tp" in summed and not biases:
                summed.remove("tp")
                options.append("sum_grad=True")
                remark += "; backward: reduce_scatter"
            elif port.op.kind == "reduce_scatter":
                remark += "; backward: all_gather"
            calls.append((call(f"self.tp.{port.op.kind}", holder, *options), remark))
        elif port.src != port.dst:
            pairs = [(axis, pair) for axis, *pair in zip(axes, port.src, port.dst, strict=True) if pair != [R, R]]
            moves = [Group(f"{axis}=(", tuple(self._placement(p, port) for p in pair), ")") for axis, pair in pairs]
            calls.append(
                (call("self.parallel_engine.redistribute", holder, *moves), remarks.redistribution(axes, port))
            )
        calls += [(call(self._helper("add_bias"), holder, "self", string(name)), "") for name in biases]
        calls += [(call(f"self.{axis}.sum_grad", holder), f"R; {remarks.SUMMED}") for axis in summed]
        return [Statement(holder, value, remark) for value, remark in calls]

    def _placement(self, placement: Placement, port: Port) -> str:
        """Written-out ranges grow with the ranks, so they get a name at the top of the file."""
        text = string(str(placement))
        return (
            self._namespace.constant(text, f"{port.name}_shards".upper()) if isinstance(placement, RangeShard) else text
        )


def _returning(statements: Sequence[Statement]) -> list[Statement]:
    """The same statements, with the last value returned instead of assigned."""
    *earlier, last = statements
    return [*earlier, attrs.evolve(last, target=None, value=around("return ", last.value or ""))]


def _keywords(target: Target) -> list[Code]:
    # Through JSON, so that a plan built in Python gives the same text as its file.
    values = json.loads(json.dumps(target.keywords, sort_keys=True))
    plain = [key for key in values if "." not in key and is_dotted_name(key) and key != "__debug__"]
    odd = {key: value for key, value in values.items() if key not in plain}
    return [around(f"{key}=", literal(values[key])) for key in plain] + ([around("**", literal(odd))] if odd else [])
