"""The body of one generated forward: the way in, the call, and the way out."""

import json
from collections.abc import Mapping, Sequence
from inspect import Parameter

import attrs

from codegen.emitter import context, experts, remarks
from codegen.emitter.arguments import Inputs
from codegen.emitter.layout import Code, Group, Names, around, call, fits, literal, prose, string
from codegen.emitter.namespace import Namespace
from codegen.emitter.steps import DEPTH, Scope, Step
from codegen.plan.builtins import builtin_axis
from codegen.plan.contracts import Contract, Port
from codegen.plan.convert import is_dotted_name
from codegen.plan.errors import PlanError
from codegen.plan.forms import Form
from codegen.plan.placement import R
from codegen.plan.records import ClassRecord, Injection, Target

LOCAL_NAMES = ("extra", "others", "outside", "output", "outputs")
_BUILT_IN = {"ep": experts.steps, "cp": context.steps}


class Forward:
    def __init__(
        self,
        contract: Contract,
        record: ClassRecord,
        parameters: Sequence[Parameter],
        namespace: Namespace,
        sizes: Mapping[str, int],
    ) -> None:
        self._contract, self._helper, self._function = contract, namespace.helper, namespace.function
        self._namespace, self._sizes = namespace, sizes
        self._names = Names(parameter.name for parameter in parameters)
        self._inputs = Inputs(parameters, contract, self._names, namespace)
        self._outside = self._names.claim("outside")
        plain = record.module.startswith("torch.nn") and record.qualname in ("Linear", "Embedding")
        self._returns_tensor = (contract.returns_tensor or plain) and len(contract.outputs) <= 1

    def sections(self) -> dict[str, list[str]]:
        """The lines of `entry`, `call` and `exit`, for the form's template."""
        contract = self._contract
        entry = self._entry()
        untouched = all(port.idle and not port.on_request for port in (*contract.outputs, contract.other_outputs))
        if untouched and not contract.deferred_biases and not contract.lookup_axis:
            notes = [step for port in contract.outputs for step in self._unchanged("output", port)]
            call_steps, exit_steps = [*notes, *_returning(self._call("output"))], []
        elif self._returns_tensor:
            output = self._names.claim("output")
            call_steps = self._call(output)
            exit_steps = self._exit([output], None if contract.outputs else output)
            foldable = exit_steps and exit_steps[-1].value and not exit_steps[-1].nested
            exit_steps = _returning(exit_steps) if foldable else [*exit_steps, Step(None, f"return {output}")]
        else:
            outputs = self._names.claim("outputs")
            keys = [string(port.name) for port in contract.outputs]
            call_steps = self._call(outputs)
            exit_steps = [
                Step(outputs, call(self._helper("Outputs"), outputs, *keys)),
                *self._exit([f"{outputs}[{key}]" for key in keys], f"{outputs}.rest"),
                Step(None, f"return {outputs}.pack()"),
            ]
        steps = {"entry": entry, "call": call_steps, "exit": exit_steps}
        return {section: [line for step in steps[section] for line in step.lines()] for section in steps}

    def _entry(self) -> list[Step]:
        contract, inputs = self._contract, self._inputs
        steps = [Step(None, statement) for statement in inputs.opening()]
        for port in contract.inputs:
            steps += self._unchanged("input", port) if port.idle else self._cross(inputs.declared[port.name], port)
        if not contract.other_inputs.idle and inputs.others:
            steps += self._cross_together(inputs.others, contract.other_inputs)
        if inputs.first:
            rows = call(f"self.{contract.lookup_axis}.local_rows", inputs.first)
            steps.append(Step(f"{inputs.first}, {self._outside}", rows, "this rank's rows of the table"))
        return steps

    def _cross_together(self, holders: Sequence[str], port: Port) -> list[Step]:
        if len(holders) == 1:
            return self._cross(holders[0], port)
        together, listed = Group("(", tuple(holders), ")"), ", ".join(holders)
        direct = self._cross(listed, port, source=together)
        if all(fits(f"{step.target} = {step.value}", DEPTH) for step in direct):
            return direct
        others = self._names.claim("others")
        unpack = f"{listed} = {others}"
        unpacking = unpack if fits(unpack, DEPTH) else around("", together, f" = {others}")
        return [Step(others, together), *self._cross(others, port), Step(None, unpacking)]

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
        return self._inputs.passed(_keywords(target))

    def _call(self, target: str) -> list[Step]:
        contract, rule = self._contract, self._contract.injection or Injection()
        contexts: list[Code] = []
        if contract.deferred_biases:
            contexts.append(call(self._helper("without_bias"), "self", *map(string, contract.deferred_biases)))
        if contract.split_biases:
            contexts.append(call("self.tp.split_bias", *map(string, contract.split_biases)))
        if axis := builtin_axis(rule):
            steps = _BUILT_IN[axis](Scope(target, contract, self._inputs, self._names, self._namespace, self._sizes))
        else:
            steps = [Step(target, self._invocation())]
        if not axis and rule.inner_wrapper and rule.inner_target and not self._wraps_self(rule):
            wrapping = string(rule.inner_target), self._function(rule.inner_wrapper), *_keywords(rule.inner_wrapper)
            contexts.append(call(self._helper("wrapped"), "self", *wrapping))
        if not contexts:
            return steps
        header = around("with ", contexts[0], ":") if len(contexts) == 1 else f"with {', '.join(map(str, contexts))}:"
        if len(contexts) > 1 and not fits(header, DEPTH):
            header = Group("with (", tuple(contexts), "):")
        return [Step(None, header), *(attrs.evolve(step, nested=step.nested + 1) for step in steps)]

    def _exit(self, holders: Sequence[str], rest: str | None) -> list[Step]:
        contract = self._contract
        if contract.deferred_biases and not contract.outputs:
            raise PlanError("it has deferred_bias_params, but no output to add them to")
        steps = []
        if contract.lookup_axis:
            zeroed = call(f"self.{contract.lookup_axis}.zero_rows", holders[0], self._outside)
            steps.append(Step(holders[0], zeroed, "other ranks fill these in"))
        for holder, port in zip(holders, contract.outputs, strict=False):
            biases = contract.deferred_biases if port is contract.outputs[0] else ()
            crossing = self._cross(holder, port, biases=biases)
            steps += self._on_request(holder, port.on_request, crossing) if port.on_request else crossing
            steps += self._unchanged("output", port) if port.idle else []
        return steps + (self._cross(rest, contract.other_outputs) if rest else [])

    def _on_request(self, holder: str, flag: str, steps: Sequence[Step]) -> list[Step]:
        asked = call(self._helper("requested"), "self", string(flag), self._inputs.flag(flag))
        dropped = Step(holder, "None", nested=1)
        if not steps:
            return [Step(None, around("if not ", asked, ":")), dropped]
        indented = [attrs.evolve(step, nested=1) for step in steps]
        return [Step(None, around("if ", asked, ":")), *indented, Step(None, "else:"), dropped]

    def _unchanged(self, side: str, port: Port) -> list[Step]:
        if self._contract.form != Form.GENERIC:
            return []
        stays = remarks.transition(self._contract.axes, port.src, port.dst)
        name = side if port.name == side else f"{side} {prose(port.name)}"
        return [Step(None, None, f"{name} stays {stays}")]

    def _cross(self, holder: str, port: Port, biases: Sequence[str] = (), source: Code | None = None) -> list[Step]:
        """Take one value across the boundary: share its gradient, move it, add biases, sum its gradient."""
        value = source or holder
        steps = [Step(holder, call(f"self.{axis}.share_grad", value), f"R; {remarks.SHARED}") for axis in port.shared]
        summed, remark = list(port.summed), remarks.transition(self._contract.axes, port.src, port.dst)
        if port.op:
            options = [] if port.op.tensor_dim is None else [f"dim={port.op.tensor_dim}"]
            if port.op.kind == "all_gather" and "tp" in summed and not biases:
                summed.remove("tp")
                options.append("sum_grad=True")
                remark += "; backward: reduce_scatter"
            steps.append(Step(holder, call(f"self.tp.{port.op.kind}", value, *options), remark))
        elif port.src != port.dst:
            pairs = zip(self._contract.axes, port.src, port.dst, strict=True)
            moves = [around(f"{axis}=", literal((str(a), str(b)))) for axis, a, b in pairs if (a, b) != (R, R)]
            steps.append(Step(holder, call("self.parallel_engine.redistribute", value, *moves), remark))
        steps += [Step(holder, call(self._helper("add_bias"), value, "self", string(name))) for name in biases]
        return steps + [Step(holder, call(f"self.{axis}.sum_grad", value), f"R; {remarks.SUMMED}") for axis in summed]


def _returning(steps: Sequence[Step]) -> list[Step]:
    """The same steps, with the last value returned instead of assigned."""
    *earlier, last = steps
    return [*earlier, attrs.evolve(last, target=None, value=around("return ", last.value or ""))]


def _keywords(target: Target) -> list[Code]:
    # Through JSON, so that a plan built in Python gives the same text as its file.
    values = json.loads(json.dumps(target.keywords, sort_keys=True))
    plain = [key for key in values if "." not in key and is_dotted_name(key) and key != "__debug__"]
    odd = {key: value for key, value in values.items() if key not in plain}
    return [around(f"{key}=", literal(values[key])) for key in plain] + ([around("**", literal(odd))] if odd else [])
