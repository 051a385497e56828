"""The CPU's counterpart of a CUDA graph: a step's kernels with their buffers, to be called again in turn.

Each matmul empties the caches, so the Python and the allocations between two of them take a fifth of a token.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from codegen.runtime.kernels.quantized import matmul as quantized

_FOLLOW_THE_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def kernels_of(compiled: Any) -> tuple[dict[str, Any], list[str]] | None:
    """The namespace of inductor's Python for a graph, and the C++ kernels in it. None unless all of them are found."""
    namespace = getattr(getattr(compiled, "current_callable", None), "__globals__", None)
    if namespace is None or compiled.device_types - {"cpu"}:
        return None
    names = [name for name in namespace if name.startswith("cpp_")]
    return (namespace, names) if len(names) == compiled.source_code.count("= async_compile.") else None


class Tape(TorchDispatchMode):
    """`is_complete` is cleared by work that would not be the same the next time."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self.is_complete = True

    def replay(self) -> None:
        for call in self.calls:
            call()

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """For work that returns new tensors, of the same shapes each time."""
        result = function(*args, **kwargs)
        work = functools.partial(function, *args, **kwargs)
        self.calls.append(functools.partial(_into if isinstance(result, Tensor) else _into_each, result, work))
        return result

    @contextlib.contextmanager
    def watching(self, namespace: dict[str, Any], kernels: Sequence[str]) -> Iterator[None]:
        """Records these kernels, and any of torch's operators."""

        def recorded(kernel: Callable[..., None], *args: Any) -> None:
            self.calls.append(functools.partial(kernel, *args))
            kernel(*args)

        originals = {name: namespace[name] for name in kernels}
        namespace.update({name: functools.partial(recorded, kernel) for name, kernel in originals.items()})
        try:
            with self:
                yield
        finally:
            namespace.update(originals)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.is_complete &= _FOLLOW_THE_DATA.isdisjoint(func.tags) or _takes_positions(func, args)
        if func is quantized.OPERATOR and (bound := quantized.bound_kernel(*args)):
            self.calls.append(bound[1])
            bound[1]()
            return bound[0]
        if func.is_view:
            return func(*args, **kwargs)
        if not func._schema.is_mutable:
            return self.run(func, args, kwargs)
        self.is_complete &= all(each.alias_info for each in func._schema.returns)
        self.calls.append(functools.partial(func, *args, **kwargs))
        return func(*args, **kwargs)


def _takes_positions(func: Any, args: Sequence[Any]) -> bool:
    """Indexing follows the data only with a mask."""
    return func is torch.ops.aten.index.Tensor and all(at is None or at.dtype == torch.long for at in args[1])


def _into(kept: Tensor, work: Callable[[], Tensor]) -> None:
    kept.copy_(work())


def _into_each(kept: Any, work: Callable[[], Any]) -> None:
    for old, new in zip(tree_leaves(kept), tree_leaves(work()), strict=True):
        if isinstance(old, Tensor):
            old.copy_(new)
