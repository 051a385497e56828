"""The injections that a plan names without a dot. Each belongs to one axis."""

from codegen.plan import context, experts
from codegen.plan.records import Axis, Injection

AXIS_OF = dict.fromkeys(experts.NAMES, experts.EP) | dict.fromkeys(context.NAMES, context.CP)


def builtin_axis(injection: Injection | None) -> Axis | None:
    target = injection and (injection.local_compute_fn or injection.inner_wrapper)
    return AXIS_OF.get(target.path) if target else None
