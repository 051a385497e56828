"""The tensors of offloaded experts as they are at a call, and the experts' module over other tensors."""

import inspect
import types
from collections.abc import Iterator, Mapping, Sequence

import attrs
import torch
from torch import Tensor, nn

from codegen.plan import paths
from codegen.plan.errors import InstallError
from codegen.runtime.collectives.full_tensors import shares_memory
from codegen.runtime.parallel.experts.parts import parts_of
from codegen.runtime.sharding.installation import installed
from codegen.runtime.sharding.modules import owner_of

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


@attrs.frozen(eq=False)
class Weights:
    """All parameters and buffers of a module that holds `count` experts, as its forward would read them now.

    `is_stacked` says which run over the experts. The others serve all of them. With `are_stored`, none was computed for
    this call, as a weight with an adapter's part is.
    """

    module: nn.Module
    count: int
    names: Sequence[str]
    tensors: Sequence[Tensor]
    is_stacked: Sequence[bool]
    are_stored: bool
    _parts: dict[int, Sequence[Tensor]] = attrs.field(init=False, factory=dict)

    @classmethod
    def of(cls, module: nn.Module, count: int, unstacked: frozenset[str]) -> "Weights":
        """`unstacked` names what install found not to run over the experts: tensors, and modules with only such."""
        names, tensors, is_stacked, are_stored = [], [], [], True
        held = list(_tensors_in(module))
        host = next(stored.device for _, stored, _ in held if stored is not None)
        for name, stored, shown in held:
            shared = count == 1 or not shown.dim() or not unstacked.isdisjoint((name, *paths.ancestors(name)))
            names.append(name)
            tensors.append(shown.to(host))
            is_stacked.append(not shared and len(shown) % count == 0)
            if stored is not None and stored is not shown:
                are_stored &= shares_memory(parts_of([shown])[0], parts_of([stored])[0])
        return cls(module, count, names, tensors, is_stacked, are_stored)

    @property
    def expert_bytes(self) -> int:
        pairs = zip(self.tensors, self.is_stacked, strict=True)
        return sum(tensor.nbytes // (self.count if stacked else 1) for tensor, stacked in pairs)

    def of_expert(self, position: int) -> list[Tensor]:
        """Views, in which a stack has one expert."""
        return [self._part(at, position) if stacked else self.tensors[at] for at, stacked in enumerate(self.is_stacked)]

    def _part(self, at: int, position: int) -> Tensor:
        stack = self.tensors[at]
        height = len(stack) // self.count
        if not (stack.requires_grad and torch.is_grad_enabled()):
            return stack.narrow(0, position * height, height)
        if at not in self._parts:  # the backward of each narrow would fill a whole stack with zeros
            self._parts[at] = stack.split([height] * self.count)
        return self._parts[at][position]


def unstacked_in(module: nn.Module) -> Iterator[str]:
    """The tensors that the plan does not shard by expert, and the submodules that have no others."""
    stacks = []
    for name, _, _ in _tensors_in(module):
        owner, attribute = owner_of(module, name)
        if (record := installed(owner)) and attribute in record.specs:
            stacks.append(name)
        else:
            yield name
    yield from (path for path, _ in module.named_modules() if not any(paths.is_under(name, path) for name in stacks))


def _tensors_in(module: nn.Module) -> Iterator[tuple[str, Tensor | None, Tensor]]:
    """Each name with its parameter or buffer, and what the attribute gives. Pruning sets a plain attribute."""
    for path, owner in module.named_modules(remove_duplicate=False):
        stored = owner._parameters | owner._buffers
        plain = {name: value for name, value in vars(owner).items() if isinstance(value, Tensor)}
        for name, shown in (stored | plain).items():
            if shown is not None:
                yield paths.join(path, name), stored.get(name), shown


def with_tensors(module: nn.Module, tensors: Mapping[str, Tensor], path: str = "") -> nn.Module:
    """A shallow copy that holds these tensors. The module itself is left alone, since two threads run it at once."""
    twin = object.__new__(type(module))
    state = vars(twin)
    state.update(vars(module))
    state.update({name: tensors[paths.join(path, name)] for name, value in state.items() if isinstance(value, Tensor)})
    for kind in ("_parameters", "_buffers"):
        state[kind] = {name: tensors.get(paths.join(path, name)) for name in state[kind]}
        for name in state[kind]:
            state.pop(name, None)
    children = module._modules.items()
    state["_modules"] = {
        name: None if child is None else with_tensors(child, tensors, paths.join(path, name))
        for name, child in children
    }

    # What install has added acts on the module itself, and has run around this call.
    own = {handle.id for handle in record.hooks.values()} if (record := installed(module)) else ()
    for kind in _HOOKS if own else ():
        state[kind] = {key: hook for key, hook in state[kind].items() if key not in own}
    for name in ("_call_impl", "_compiled_call_impl"):
        state.pop(name, None)
    if (forward := state.get("forward")) is not None:
        if not (inspect.ismethod(forward) and forward.__self__ is module):
            name = record.path if record else type(module).__name__
            raise InstallError(f"the forward of {name} was replaced, so it would not use the weights that are fetched")
        state["forward"] = types.MethodType(forward.__func__, twin)
    return twin
