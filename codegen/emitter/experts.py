"""The generated steps of expert parallelism's built-in injections."""

from codegen.emitter.layout import call
from codegen.emitter.steps import Scope, Step
from codegen.plan.errors import PlanError, suggestion
from codegen.plan.experts import ARGUMENTS, DENSE, LISTED, PICKED, ROUTED, SORTED, kind_of, settings_of

# For each injection, the arguments that its route reads and those that it sends.
_ROLES = {
    ROUTED: (("rows", "index"), ("rows", "weights")),
    PICKED: (("rows", "index"), ("rows",)),
    SORTED: (("rows", "sizes"), ("rows",)),
    DENSE: (("rows",), ("rows",)),
}
_ROUTE = "self.parallel_experts.route"


def steps(scope: Scope) -> list[Step]:
    settings, kind = settings_of(scope.contract.injection), kind_of(scope.contract.injection) or ""
    route, results = scope.names.claim("route"), scope.names.claim("results")
    forward = ("super().forward", *scope.inputs.passed())
    counted = f"route: all_gather of the counts for {settings.experts} experts"
    sent, returned = "dispatch: all_to_all", "combine: all_to_all"
    if kind == LISTED:
        rows = scope.names.claim("rows")
        return [
            Step(None, None, "A first pass of the forward finds what each expert is given."),
            Step(route, call(_ROUTE, *forward), counted),
            Step(rows, call(f"{route}.dispatch"), sent),
            Step(results, call(f"{route}.local_experts", rows)),
            Step(results, call(f"{route}.combine", results), returned),
            Step(scope.result, call(f"{route}.finish", results, *forward), "the second pass"),
        ]

    names = {role: getattr(settings, role) for role in ARGUMENTS[kind]}
    for name in (name for name in names.values() if name not in scope.inputs.names):
        raise PlanError(f"its forward has no argument {name[:80]!r}{suggestion(name, scope.inputs.names)}")
    read, moved = ([names[role] for role in roles] for roles in _ROLES[kind])
    return [
        Step(route, call(_ROUTE, *read), counted),
        Step(", ".join(names.values()), call(f"{route}.dispatch", *moved), sent),
        Step(results, call(f"{route}.local_experts", *forward), "the model's own arithmetic"),
        Step(scope.result, call(f"{route}.combine", results), returned),
    ]
