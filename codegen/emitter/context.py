"""The generated call of context parallelism's built-in injections, with the collectives that it runs."""

from collections import defaultdict

from codegen.emitter.body import Body
from codegen.emitter.layout import around, call, json_literal, shortened
from codegen.plan.context import CP, kind_of, merge_of
from codegen.plan.schedules import KEYWORD, check, schedule_of

_ATTENTION = {
    "all_gather": (
        "K and V, Z -> R: all_gather. Q stays Z.",
        "backward: all_gather of K and V; reduce_scatter of their gradients",
    ),
    "ulysses": (
        "Q, K and V, Z -> S(heads): all_to_all; the result, S(heads) -> Z: all_to_all",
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
    "  ranks send and receive partial results (maximum m, sum l, output O)",
)


def write_call(body: Body, result: str) -> None:
    kind, size = kind_of(body.contract.injection) or "", body.sizes.get(CP, 1)
    merge = merge_of(body.contract.injection, size)
    body.note("Attention over cp:", *(f"  {line}" for line in _ATTENTION[kind]), *_EVERY_KIND)
    body.note(*(f"  {line}" for line in _rounds(merge, size)))
    value = json_literal(merge)
    keyword = around(
        f"{KEYWORD}=", value if isinstance(merge, str) else body.namespace.constant(value, KEYWORD.upper())
    )
    body.assign(result, call(f"self.cp_attention.{kind}", "super().forward", *body.inputs.passed([keyword])))


def _rounds(merge: object, size: int) -> list[str]:
    program = check(schedule_of(merge, size), size)
    sends: dict[int, list[str]] = defaultdict(list)
    for index, step in enumerate(program.schedule.steps):
        if step.op == "send":
            sends[program.round_of[index]].append(f"{step.rank}->{step.peer}")
    rounds = []
    for turn, pairs in sorted(sends.items()):
        everyone = size > 2 and len(pairs) == size * (size - 1)
        routes = "from each rank to every other" if everyone else ", ".join(shortened(pairs))
        rounds.append(f"round {turn}: send (m, l, O) {routes}")
    hosts = "a tree in each host, then one across hosts, which one all_gather finds; on a single host:"
    last = program.schedule.steps[-1]
    ending = f"rank {last.peer} writes O / l, and broadcasts it" if last.op == "broadcast" else "each rank writes O / l"
    return [*[hosts] * (merge == "two_level" and size > 1), *shortened(rounds), ending]
