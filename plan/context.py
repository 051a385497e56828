"""The built-in injections of context parallelism."""

from codegen.plan.records import Axis, Injection
from codegen.plan.schedules import KEYWORD, default_kind

CP = Axis("cp")
KINDS = ("all_gather", "ulysses", "ring")
NAMES: tuple[str, ...] = tuple(f"{kind}_attention" for kind in KINDS)

# The keyword that says which function the module calls, where that is not transformers' attention interface.
CALLS, SDPA = "calls", "scaled_dot_product_attention"


def kind_of(injection: Injection | None) -> str | None:
    """Which of KINDS a rule asks for, if any."""
    wrapper = injection and injection.inner_wrapper
    return KINDS[NAMES.index(wrapper.path)] if wrapper and wrapper.path in NAMES else None


def merge_of(injection: Injection | None, size: int) -> object:
    """The decode schedule that a rule names or writes out, or else the default one."""
    value = injection.inner_wrapper.keywords.get(KEYWORD) if injection and injection.inner_wrapper else None
    return default_kind(size) if value is None else value
