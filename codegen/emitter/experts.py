"""The generated statements of expert parallelism's built-in injections."""

from codegen.emitter.layout import call
from codegen.emitter.statements import Scope, Statement, note
from codegen.plan.experts import ARGUMENTS, DENSE, LISTED, PICKED, ROUTED, SORTED, kind_of, settings_of

# For each injection, the arguments that its route reads and those that it sends.
_ROLES = {
    ROUTED: (("rows", "index"), ("rows", "weights")),
    PICKED: (("rows", "index"), ("rows",)),
    SORTED: (("rows", "sizes"), ("rows",)),
    DENSE: (("rows",), ("rows",)),
}
_ROUTE = "self.parallel_experts.route"


def statements(scope: Scope) -> list[Statement]:
    settings, kind = settings_of(scope.contract.injection), kind_of(scope.contract.injection) or ""
    route, results = scope.names.claim("route"), scope.names.claim("results")
    forward = ("super().forward", *scope.inputs.passed())
    counted = f"route: all_gather of the token counts of {settings.experts} experts"
    sent = "dispatch, tokens -> their experts' ranks: all_to_all; backward: all_to_all, then all_gather"
    summed = "backward: all_reduce of the experts' gradients, if other ranks hold copies"
    returned = "combine, results -> their tokens' ranks: all_to_all; then S(0) -> R: all_gather; backward: all_to_all"
    few = (
        f"Up to {settings.few_tokens} tokens that every rank holds, as in decoding, are not dispatched:",
        "  each rank runs its own experts, and combine is P(sum) -> R: all_reduce; backward: all_reduce",
    )
    notes = [note(line) for line in few if settings.few_tokens > 0]
    if kind == LISTED:
        rows = scope.names.claim("rows")
        return [
            *notes,
            note("A first pass of the forward finds each expert's tokens."),
            Statement(route, call(_ROUTE, *forward), counted),
            Statement(rows, call(f"{route}.dispatch"), sent),
            Statement(results, call(f"{route}.local_experts", rows), f"{summed}; all_reduce of which ran"),
            Statement(results, call(f"{route}.combine", results), returned),
            Statement(scope.result, call(f"{route}.finish", results, *forward), "the second pass"),
        ]

    names = {role: getattr(settings, role) for role in ARGUMENTS[kind]}
    for name in names.values():
        scope.inputs.require(name)
    read, moved = ([names[role] for role in roles] for roles in _ROLES[kind])
    return [
        *notes,
        Statement(route, call(_ROUTE, *read), counted),
        Statement(", ".join(names.values()), call(f"{route}.dispatch", *moved), sent),
        Statement(results, call(f"{route}.local_experts", *forward), summed),
        Statement(scope.result, call(f"{route}.combine", results), returned),
    ]
