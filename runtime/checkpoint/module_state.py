"""`state_dict` and `load_state_dict` of a module that holds sharded tensors.

The hooks sit on the tensors' own module, where no wrapper has renamed a key yet.
"""

from typing import Any

from torch import nn

from codegen.runtime.checkpoint.local_shard import LocalShard, to_held
from codegen.runtime.sharding.installation import installed, record_of
from codegen.runtime.sharding.spec import local_part


def register_state_dict_hooks(model: nn.Module) -> None:
    for module in model.modules():
        if (record := installed(module)) and record.specs:
            record.add_hook(module.register_state_dict_post_hook, _after_state_dict)
            record.add_hook(module.register_load_state_dict_pre_hook, _before_load)


def _after_state_dict(owner: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for attribute, spec in record_of(owner).specs.items():
        value = state.get(prefix + attribute)
        # `keep_vars` asks for the parameters themselves.
        if value is not None and value is not getattr(owner, attribute):
            state[prefix + attribute] = LocalShard(local_part(value), spec.like(value))


def _before_load(owner: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    # After a forward FSDP may hold gathered parameters. Asking for the state brings its shards back.
    held = owner.state_dict(keep_vars=True)
    for attribute, spec in record_of(owner).specs.items():
        if attribute in held and (key := prefix + attribute) in state:
            state[key] = to_held(state[key], spec.like(held[attribute]), key)
