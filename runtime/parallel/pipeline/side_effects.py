"""A forward that is only a trial must leave the modules that it calls as they were."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from codegen.runtime.collectives.guarded_tensors import on_shards


class _State:
    """A module's buffers, and its attributes that are numbers."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._numbers = {name: value for name, value in vars(module).items() if type(value) in (int, float)}
        self._buffers = {name: (each, each.clone()) for name, each in module._buffers.items() if each is not None}

    def restore(self) -> bool:
        """Returns whether anything had changed."""
        attributes, buffers = vars(self._module), self._module._buffers
        has_changed = any(repr(attributes.get(name)) != repr(value) for name, value in self._numbers.items())
        attributes.update(self._numbers)
        for name, (buffer, values) in self._buffers.items():
            now, buffers[name] = buffers.get(name), buffer
            if now is None or not now.equal(values):
                has_changed = True
                buffer.data.resize_as_(values).copy_(values)
        return has_changed


@contextlib.contextmanager
def undone(model: nn.Module) -> Iterator[list[nn.Module]]:
    """The list gets the modules that had changed. They may be of another model, such as a teacher."""
    states: dict[nn.Module, _State] = {}
    changed: list[nn.Module] = []

    @on_shards
    def watch(module: nn.Module, *_: Any) -> None:
        if module not in states:
            states.update({inner: _State(inner) for inner in module.modules() if inner not in states})

    watch(model)
    try:
        with nn.modules.module.register_module_forward_pre_hook(watch):
            yield changed
    finally:
        changed += [module for module, state in states.items() if on_shards(state.restore)()]
