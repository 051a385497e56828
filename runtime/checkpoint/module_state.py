"""`state_dict` and `load_state_dict` of a module that holds cut tensors."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from codegen.runtime.checkpoint.local_shard import LocalShard, to_held
from codegen.runtime.sharding.spec import Layout, local_part
from codegen.runtime.sharding.split import Cuts


class ModuleState:
    """The hooks sit on the tensors' own module, where no wrapper has renamed a key yet."""

    alive: ClassVar["weakref.WeakSet[ModuleState]"] = weakref.WeakSet()

    def __new__(cls, *_: object) -> Self:
        state = super().__new__(cls)
        cls.alive.add(state)  # here, so that the copy of a model is known too
        return state

    def __init__(self, owner: nn.Module, cuts: Mapping[str, Cuts]) -> None:
        self._owner, self._cuts = owner, cuts
        owner.register_state_dict_post_hook(self)
        owner.register_load_state_dict_pre_hook(self._before_load)

    def __call__(self, owner: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        for attribute, cuts in self._cuts.items():
            value = state.get(prefix + attribute)
            # `keep_vars` asks for the parameters themselves.
            if cuts and value is not None and value is not getattr(owner, attribute):
                state[prefix + attribute] = LocalShard(local_part(value), Layout.of(value, cuts))

    def tensors(self) -> Iterator[tuple[str, Tensor, Cuts]]:
        # After a forward FSDP may hold gathered parameters. Asking for the state brings its shards back.
        state = self._owner.state_dict(keep_vars=True)
        return ((name, state[name], cuts) for name, cuts in self._cuts.items() if cuts and name in state)

    def _before_load(self, _: nn.Module, state: dict[str, Any], prefix: str, *rest: object) -> None:
        for attribute, tensor, cuts in self.tensors():
            if (key := prefix + attribute) in state:
                state[key] = to_held(state[key], Layout.of(tensor, cuts), key)
