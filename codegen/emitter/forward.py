"""The body of one generated forward: the way in, the call, and the way out."""

import contextlib
from collections.abc import Sequence

import attrs

from codegen.emitter import context, experts, remarks
from codegen.emitter.body import DEPTH, Body
from codegen.emitter.layout import Code, Group, around, call, fits, json_literal, string
from codegen.emitter.shards import by_rank
from codegen.plan.builtins import builtin_axis
from codegen.plan.context import CP
from codegen.plan.contracts import Port
from codegen.plan.convert import is_dotted_name
from codegen.plan.errors import PlanError
from codegen.plan.experts import EP
from codegen.plan.forms import Form
from codegen.plan.placement import Placement, R, RangeShard
from codegen.plan.records import Injection, Target

LOCAL_NAMES = ("extra", "outside", "output", "outputs")
_BUILT_IN = {EP: experts.write_call, CP: context.write_call}


class Forward(Body):
    def write(self) -> list[str]:
        contract, outside = self.contract, self.names.claim("outside")
        self._enter(outside)
        plain = self.record.module.startswith("torch.nn") and self.record.qualname in ("Linear", "Embedding")
        untouched = all(port.idle and not port.on_request for port in (*contract.outputs, contract.other_outputs))
        if untouched and not contract.deferred_biases and not contract.lookup_axis:
            for port in contract.outputs:
                self._note_unchanged("output", port)
            self.return_last(self._call("output"))
        elif (contract.returns_tensor or plain) and len(contract.outputs) <= 1:
            output = self._call("output")
            self._leave([output], None if contract.outputs else output, outside)
            self.return_last(output)
        else:
            outputs, keys = self._call("outputs"), [string(port.name) for port in contract.outputs]
            self.assign(outputs, call(self.namespace.helper("Outputs"), outputs, *keys))
            self._leave([f"{outputs}[{key}]" for key in keys], f"{outputs}.rest", outside)
            self.assign(outputs, f"{outputs}.pack()")
            self.return_last(outputs)
        return self.lines

    def _enter(self, outside: str) -> None:
        contract, inputs = self.contract, self.inputs
        if collected := inputs.collected():
            self.assign(inputs.extra, collected)
        for port in contract.inputs:
            if inputs.declared.get(port.name, "") in inputs.without_grad:
                port = attrs.evolve(port, shared=(), summed=())
            if port.idle:
                self._note_unchanged("input", port)
            else:
                self._cross(inputs.declared[port.name], port)
        # Every other argument takes the same calls, so each kind of call gets one remark.
        for alike in zip(*(self._crossing(holder, contract.other_inputs) for holder in inputs.others), strict=True):
            self.note(f"other arguments, if they need a gradient: {alike[0][1]}")
            for holder, (value, _) in zip(inputs.others, alike, strict=True):
                self.assign(holder, value)
        if inputs.first:
            rows = call(f"self.{contract.lookup_axis}.local_rows", inputs.first)
            self.assign(f"{inputs.first}, {outside}", rows, "this rank's rows of the table")

    def _call(self, wish: str) -> str:
        """Returns the name of the variable that holds the result."""
        result, rule, axis = self.names.claim(wish), self.contract.injection, builtin_axis(self.contract.injection)
        rule = rule if rule and not axis else Injection()
        header = self._with_header(rule)
        with self.block(header) if header else contextlib.nullcontext():
            if axis:
                _BUILT_IN[axis](self, result)
            else:
                self.assign(result, self._invocation(rule))
        return result

    def _with_header(self, rule: Injection) -> Code | None:
        contract, helper = self.contract, self.namespace.helper
        contexts: list[Code] = []
        if contract.deferred_biases:
            contexts.append(call(helper("without_bias"), "self", *map(string, contract.deferred_biases)))
        if contract.split_biases:
            contexts.append(call("self.tp.split_bias", *map(string, contract.split_biases)))
        if rule.inner_wrapper and rule.submodule:
            wrapper = self.namespace.function(rule.inner_wrapper), *_keywords(rule.inner_wrapper)
            contexts.append(call(helper("wrapped"), "self", string(rule.submodule), *wrapper))
        if len(contexts) < 2:
            return around("with ", contexts[0], ":") if contexts else None
        flat = f"with {', '.join(map(str, contexts))}:"
        return flat if fits(flat, DEPTH) else Group("with (", tuple(contexts), "):")

    def _invocation(self, rule: Injection) -> Code:
        wrapper = None if rule.submodule else rule.inner_wrapper
        if rule.local_compute_fn and wrapper:
            raise PlanError("a local_compute_fn replaces the forward, so its inner_wrapper needs an inner_target")
        if not (target := rule.local_compute_fn or wrapper):
            return call("super().forward", *self.inputs.passed())
        if twice := sorted(set(target.keywords) & set(self.inputs.names)):
            raise PlanError(f"the keyword {twice[0]!r} for {target.path} is also an argument of its forward")
        leading = ("self", "super().forward") if wrapper else ("self",)
        return call(self.namespace.function(target), *leading, *self.inputs.passed(_keywords(target), to_parent=False))

    def _leave(self, holders: Sequence[str], rest: str | None, outside: str) -> None:
        contract = self.contract
        if contract.deferred_biases and not contract.outputs:
            raise PlanError("it has deferred_bias_params, but no output to add them to")
        if contract.lookup_axis:
            zeroed = call(f"self.{contract.lookup_axis}.zero_rows", holders[0], outside)
            self.assign(holders[0], zeroed, "other ranks fill these in")
        for holder, port in zip(holders, contract.outputs, strict=False):
            if port.idle:
                self._note_unchanged("output", port)
            biases = contract.deferred_biases if port is contract.outputs[0] else ()
            if port.on_request:
                self._cross_on_request(holder, port, port.on_request, biases)
            else:
                self._cross(holder, port, biases)
        if rest:
            self._cross(rest, contract.other_outputs)

    def _cross_on_request(self, holder: str, port: Port, flag: str, biases: Sequence[str]) -> None:
        asked = call(self.namespace.helper("requested"), "self", string(flag), self.inputs.flag(flag))
        otherwise = around("if not ", asked, ":")
        if biases or not port.idle:
            with self.block(around("if ", asked, ":")):
                self._cross(holder, port, biases)
            otherwise = "else:"
        with self.block(otherwise):
            self.assign(holder, "None")

    def _note_unchanged(self, side: str, port: Port) -> None:
        if self.contract.form == Form.GENERIC:
            stays = remarks.placements(self.contract.axes, port.src, port.dst)
            self.note(f"{remarks.name_of(side, port)} stays {stays}")

    def _cross(self, holder: str, port: Port, biases: Sequence[str] = ()) -> None:
        for value, remark in self._crossing(holder, port, biases):
            self.assign(holder, value, remark)

    def _crossing(self, holder: str, port: Port, biases: Sequence[str] = ()) -> list[tuple[Code, str]]:
        """Take one value across the boundary: share its gradient, move it, add biases, sum its gradient."""
        axes, summed = self.contract.axes, list(port.summed)

        def backward_only(axis: str, method: str, what: str) -> tuple[Code, str]:
            return call(f"self.{axis}.{method}", holder), f"{remarks.on(axis, axes)}R; {what}"

        calls = [backward_only(axis, "share_grad", remarks.SHARED) for axis in port.shared]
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
            moved = call("self.parallel_engine.redistribute", holder, *moves)
            calls.append((moved, remarks.redistribution(axes, port)))
        calls += [(call(self.namespace.helper("add_bias"), holder, "self", string(name)), "") for name in biases]
        return calls + [backward_only(axis, "sum_grad", remarks.SUMMED) for axis in summed]

    def _placement(self, placement: Placement, port: Port) -> str:
        """Written-out ranges grow with the ranks, so they get a name at the top of the file."""
        text = string(str(placement))
        if not isinstance(placement, RangeShard):
            return text
        words = f"dim {placement.dim}; {by_rank(placement.ranges)}"
        return self.namespace.constant(text, f"{port.name}_shards".upper(), remark=words)


def _keywords(target: Target) -> list[Code]:
    values = target.keywords
    plain = [key for key in sorted(values) if "." not in key and is_dotted_name(key) and key != "__debug__"]
    odd = {key: value for key, value in values.items() if key not in plain}
    keywords = [around(f"{key}=", json_literal(values[key])) for key in plain]
    return [*keywords, around("**", json_literal(odd))] if odd else keywords
