"""The generated statements of context parallelism's built-in injections."""

from codegen.emitter import schedules
from codegen.emitter.layout import around, call
from codegen.emitter.statements import Scope, Statement, note
from codegen.plan.context import kind_of
from codegen.plan.schedules import KEYWORD

_ATTENTION = {
    "all_gather": (
        "K and V, Z -> R: all_gather. Q stays Z.",
        "backward: all_gather of K and V; reduce_scatter of their gradients",
    ),
    "ulysses": (
        "Q, K and V, Z -> S(heads): all_to_all. The result, S(heads) -> Z: all_to_all.",
        "backward: all_to_all of both gradients, the other way",
    ),
    "ring": (
        "K and V go round the cp ranks, one all_to_all per shift. Q stays Z.",
        "backward: all_to_all shifts of K and V, and of their gradients",
    ),
}
_EVERY_KIND = (
    "  recomputed by activation checkpointing: all_gather of the shards' lengths",
    "For output_attentions, or an unsupported attention function or cache:",
    "  inputs, Z -> R: all_gather; backward: reduce_scatter",
    "Filling the KV cache:",
    "  K and V, Z -> striped over cp: all_to_all; Z -> R: all_gather, if the cache cannot be sharded",
    "Decoding over the striped cache:",
    "  inputs that are long enough to be sharded, Z -> R: all_gather",
)


def statements(scope: Scope) -> list[Statement]:
    kind = kind_of(scope.contract.injection) or ""
    rounds, merge = schedules.rendered(scope)
    notes = ["Attention over cp:", *(f"  {line}" for line in _ATTENTION[kind]), *_EVERY_KIND, *rounds]
    arguments = scope.inputs.passed([around(f"{KEYWORD}=", merge)])
    return [
        *map(note, notes),
        Statement(scope.result, call(f"self.cp_attention.{kind}", "super().forward", *arguments)),
    ]
