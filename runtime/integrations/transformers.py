"""Methods of a transformers model that go by its parameters' shapes, and would take a shard for the whole."""

import functools
from typing import Any

import torch
from torch import nn

from codegen.plan.errors import InstallError
from codegen.runtime.sharding import parameters as shards
from codegen.runtime.sharding.installation import place_of
from codegen.runtime.sharding.modules import named_tensors, original_name
from codegen.runtime.sharding.spec import Layout, local_part


def attach(model: nn.Module) -> None:
    for name, method in (("resize_token_embeddings", _resize), ("_load_pretrained_model", _load_adapter_weights)):
        if hasattr(type(model), name):
            vars(model)[name] = functools.partial(method, model)


def _resize(
    model: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, *rest: Any, **named: Any
) -> Any:
    table = model.get_input_embeddings()
    ends = [module for end in (table, model.get_output_embeddings()) if end is not None for module in end.modules()]
    if not any((place := place_of(module)) and place.site for module in ends):
        return type(model).resize_token_embeddings(model, new_num_tokens, pad_to_multiple_of, *rest, **named)
    rows = next(module.num_embeddings for module in ends if isinstance(module, nn.Embedding))
    wanted = new_num_tokens or rows
    wanted += -wanted % (pad_to_multiple_of or 1)
    if wanted != rows:
        raise InstallError(
            f"the plan is for a vocabulary of {rows}, not {wanted}; call resize_token_embeddings before freeze and "
            f"install. The whole size is config.vocab_size, since the embedding's weight may be only this rank's rows"
        )
    return table


def _load_adapter_weights(model: Any, /, *args: Any, expected_keys: list[str], **named: Any) -> Any:
    """For `load_adapter`. transformers fills whole stand-ins, from which the parameters take their parts."""
    held = shards.held_state(model)
    places = [place for place in named_tensors(model) if place[0] in expected_keys]
    layouts = {name: Layout.of(*held[original_name(name)]) for name, *_ in places}
    for name, owner, attribute, tensor in places:
        owner._parameters[attribute] = nn.Parameter(torch.empty(layouts[name].shape, dtype=tensor.dtype, device="meta"))
    try:
        return type(model)._load_pretrained_model(*args, expected_keys=expected_keys, **named)
    finally:
        for name, owner, attribute, tensor in places:
            whole, owner._parameters[attribute] = owner._parameters[attribute], tensor  # type: ignore[assignment]
            if whole is not None and not whole.is_meta:
                local_part(tensor).copy_(layouts[name].take(whole.detach()))
