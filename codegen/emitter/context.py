"""The generated steps of context parallelism's built-in injections."""

from codegen.emitter import schedules
from codegen.emitter.layout import around, call
from codegen.emitter.steps import Scope, Step
from codegen.plan.context import kind_of
from codegen.plan.schedules import KEYWORD

_COMMUNICATION = {
    "all_gather": (
        "Attention: all_gather of K and V on cp; this rank's queries attend to all of them.",
        "backward: all_gather of K and V, reduce_scatter of their gradients",
    ),
    "ulysses": (
        "Attention: all_to_all of Q, K and V on cp, from tokens to heads; all_to_all of the result, back to tokens.",
        "backward: the same two, reversed",
    ),
    "ring": (
        "Attention: K and V go round the cp ranks, in {steps}; partial results merge in fp32.",
        "backward: K and V go round again, with their gradients",
    ),
}


def steps(scope: Scope) -> list[Step]:
    kind, shifts = kind_of(scope.contract.injection) or "", scope.sizes.get("cp", 1) - 1
    remarks = [text.format(steps=f"{shifts} all_to_all shift" + "s" * (shifts != 1)) for text in _COMMUNICATION[kind]]
    decoding, merge = schedules.rendered(scope)
    arguments = scope.inputs.passed([around(f"{KEYWORD}=", merge)])
    invocation = call(f"self.cp_attention.{kind}", "super().forward", *arguments)
    return [*(Step(None, None, remark) for remark in remarks), *decoding, Step(scope.result, invocation)]
