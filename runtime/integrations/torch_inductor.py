"""torch's compiler."""

from collections.abc import Callable
from typing import Any


def keep_effects_in_order(original: Callable[..., None], scheduler: Any) -> None:
    """Inductor files each ordered operator's predecessor under its buffer's name, and looks under its operation's.

    Only the data then orders the collectives, and a rank with an empty shard has none that would.
    """
    from torch._inductor.virtualized import V

    earlier = V.graph.additional_star_deps
    operations: list[Any] = V.graph.operations
    for operation in operations:
        if getattr(getattr(operation, "op_overload", None), "namespace", None) == "codegen":
            earlier[operation.get_operation_name()] |= earlier[operation.get_name()]
    original(scheduler)
