"""What the built-in injections of experts send, as runtime/parallel/experts/exchange.py does it on an ep axis."""

import math

from codegen.check.explain import sizes
from codegen.check.soundness.subject import Subject
from codegen.plan.contracts import Site
from codegen.plan.errors import PlanError
from codegen.plan.experts import DENSE, EP, ROUTED, kind_of, settings_of
from codegen.plan.records import ITEM_BYTES

# What transformers' configs call the number of experts of one token.
_SLOTS = ("num_experts_per_tok", "moe_topk", "moe_top_k", "top_k_experts", "num_selected_experts", "moe_k")
_ROUTING_BYTES = 8  # an id and a weight, as floats


def exchange_bytes(subject: Subject, site: Site) -> int | None:
    """For each token of the batch, if the router picks evenly."""
    try:
        settings = settings_of(site.contract.injection)
    except PlanError:
        return None  # the report lists this among its findings
    ranks, kind, experts = subject.sizes.get(EP, 1), kind_of(site.contract.injection), settings.experts
    if ranks == 1:
        return 0
    slots = experts if kind == DENSE else sizes.setting(subject, *_SLOTS)
    given, made = settings.widths or (sizes.stream_width(subject, site),) * 2
    item = ITEM_BYTES[sizes.dtype_of(subject)]
    if not (slots and given and made) or slots > min(experts, 2**12) or not 0 < given + made < 2**53:
        return None
    if kind == ROUTED:  # a token goes once to each rank that has any of its experts
        missed = math.prod(max(0.0, 1 - experts / ranks / (experts - taken)) for taken in range(slots))
        rows, sent, routing = 1, (ranks - 1) * (1 - missed), slots * _ROUTING_BYTES
    else:
        rows, sent, routing = slots, slots * (ranks - 1) / ranks, _ROUTING_BYTES
    # Each rank dispatches its share of the tokens, and then they gather the results.
    exchanged = sent * ((given + made) * item + routing) + rows * made * item * (ranks - 1)
    return round(exchanged / ranks / subject.sizes.get("cp", 1))
