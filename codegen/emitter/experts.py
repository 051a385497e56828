"""The generated calls of expert parallelism's built-in injections."""

from codegen.emitter.body import Body
from codegen.emitter.layout import call
from codegen.plan.experts import ARGUMENTS, DENSE, LISTED, PICKED, ROUTED, SORTED, kind_of, settings_of

# For each injection, the arguments that its route reads and those that it sends.
_ROLES = {
    ROUTED: (("rows", "index"), ("rows", "weights")),
    PICKED: (("rows", "index"), ("rows",)),
    SORTED: (("rows", "sizes"), ("rows",)),
    DENSE: (("rows",), ("rows",)),
}
_ROUTE = "self.parallel_experts.route"


def write_call(body: Body, result: str) -> None:
    settings, kind = settings_of(body.contract.injection), kind_of(body.contract.injection) or ""
    route, results = body.names.claim("route"), body.names.claim("results")
    forward = ("super().forward", *body.inputs.passed())
    counted = f"route: all_gather of the token counts of {settings.experts} experts"
    sent = "dispatch, tokens -> their experts' ranks: all_to_all; backward: all_to_all, then all_gather"
    summed = "backward: all_reduce of the experts' gradients, if other ranks hold copies"
    returned = "combine, results -> their tokens' ranks: all_to_all; then S(0) -> R: all_gather; backward: all_to_all"
    run = f"{route}.fetch_and_run" if settings.offload else f"{route}.local_experts"
    if settings.offload:
        summed = f"fetch, host -> device: a share of the needed experts; the CPU runs the others; {summed}"
        body.note("The experts stay in host memory; see install's route line for the share that is fetched.")
    if settings.few_tokens > 0:
        body.note(
            f"Up to {settings.few_tokens} tokens that every rank holds, as in decoding, are not dispatched:",
            "  each rank runs its own experts; combine, P(sum) -> R: all_reduce; backward: all_reduce",
        )
    if kind == LISTED:
        rows = body.names.claim("rows")
        body.note("A first pass of the forward finds each expert's tokens.")
        body.assign(route, call(_ROUTE, *forward), counted)
        body.assign(rows, call(f"{route}.dispatch"), sent)
        body.assign(results, call(run, rows), f"{summed}; all_reduce of which experts ran")
        body.assign(results, call(f"{route}.combine", results), returned)
        body.assign(result, call(f"{route}.finish", results, *forward), "the second pass")
        return

    names = {role: getattr(settings, role) for role in ARGUMENTS[kind]}
    for name in names.values():
        body.inputs.require(name)
    read, moved = ([names[role] for role in roles] for roles in _ROLES[kind])
    body.assign(route, call(_ROUTE, *read), counted)
    body.assign(", ".join(names.values()), call(f"{route}.dispatch", *moved), sent)
    body.assign(results, call(run, *forward), summed)
    body.assign(result, call(f"{route}.combine", results), returned)
