"""A kernel may stand in for the forward of a module without sharded weights, if it computes the same."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch

from codegen.plan import paths
from codegen.plan.errors import InstallError
from codegen.runtime.collectives.containers import tensors_in
from codegen.runtime.sharding.installation import InstalledModule
from codegen.runtime.sharding.modules import overridden
from codegen.runtime.sharding.recomputation import outside_selective_checkpoint

_RUNNING = "_running_kernel"


def stand_in(record: InstalledModule, forward: Callable[..., Any]) -> Callable[..., Any]:
    """The module's new `forward`. At a boundary the kernel runs inside the generated one, between its collectives."""
    module = record.module
    if record.generated_class and not hasattr(module, _RUNNING):
        own: type = type(module)
        module.__class__ = _with_kernel(own, record.generated_class.__bases__[0])
    return _StandIn(record, forward.kernel if isinstance(forward, _StandIn) else forward)


@attrs.define(eq=False)
class _StandIn:
    record: InstalledModule
    kernel: Callable[..., Any]
    is_checked: bool = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.record.module
        if not self.record.generated_class:
            return self.run(type(module).forward, args, kwargs)
        with overridden([(module, _RUNNING, self)]):
            return type(module).forward(module, *args, **kwargs)

    def run(self, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.kernel(*args, **kwargs)
        record, cause = self.record, self.record.replicated_because
        record.replicated_because = "a kernel is running"  # if that calls the forward which it replaced
        try:
            result = self.kernel(*args, **kwargs)
        finally:
            record.replicated_because = cause
        if not self.is_checked:
            with torch.no_grad(), outside_selective_checkpoint():
                self._compare(result, original(record.module, *args, **kwargs))
            self.is_checked = True
        return result

    def _compare(self, result: Any, wanted: Any) -> None:
        for (_, got), (_, want) in zip(tensors_in(result), tensors_in(wanted), strict=True):
            if (got - want).float().norm() > (1e-4 if want.itemsize >= 4 else 3e-2) * want.float().norm():
                raise InstallError(
                    f"the forward of {paths.shown(self.record.path)} was replaced by one that computes something "
                    "else, and it sees only this rank's shard. Make this change before freeze and install"
                )


@functools.cache
def _with_kernel(generated: type, parent: Any) -> type:
    """The generated forward's `super()` then reaches the kernel."""

    def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        running = getattr(module, _RUNNING)
        return running.run(parent.forward, args, kwargs) if running else parent.forward(module, *args, **kwargs)

    inner = type(parent.__name__, (parent,), {"forward": forward, _RUNNING: None, "__module__": __name__})
    return type(generated.__name__, (generated, inner), {"__module__": __name__})
