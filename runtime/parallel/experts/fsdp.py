"""What experts have to know about the FSDP2 units around them."""

import contextlib
from collections.abc import Iterator, Sequence

from torch import nn

from codegen.runtime.sharding.modules import shadowed


@contextlib.contextmanager
def cast_as_fsdp_would(experts: Sequence[nn.Module], around: Sequence[nn.Module]) -> Iterator[None]:
    """Ignored experts get rows in the dtype of the nearest mixed-precision policy, and have to compute in it."""
    states = (module._get_fsdp_state() for module in around if hasattr(type(module), "_get_fsdp_state"))  # type: ignore[operator]
    dtype = next((state._mp_policy.param_dtype for state in states), None)
    with contextlib.ExitStack() as stack:
        for expert in experts if dtype else ():
            names = tuple(n for n, p in expert.named_parameters(remove_duplicate=False) if p.is_floating_point())
            stack.enter_context(shadowed(expert, names, lambda parameter: parameter.to(dtype)))
        yield
