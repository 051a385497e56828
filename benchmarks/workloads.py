"""The timed work, the same for every contestant. Each returns tensors that must equal those of one process."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor

NEW_TOKENS = 16


@attrs.frozen
class Workload:
    title: str
    length: int
    run: Callable[[Any, Tensor], dict[str, Tensor]]
    trains: bool = False


@torch.no_grad()
def _decode(model: Any, ids: Tensor) -> dict[str, Tensor]:
    mask = torch.ones_like(ids)
    return {"tokens": model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False)}


@torch.no_grad()
def _prefill(model: Any, ids: Tensor) -> dict[str, Tensor]:
    return {"logits": model(input_ids=ids).logits}


def _train(model: Any, ids: Tensor) -> dict[str, Tensor]:
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    # Every contestant keeps this weight whole, and its gradient has passed through all layers.
    return {"loss": loss.detach(), "first norm's gradient": model.model.layers[0].input_layernorm.weight.grad}


WORKLOADS = {
    "decode": Workload(f"{NEW_TOKENS} tokens of `generate`", 8, _decode),
    "prefill": Workload("prefill, 256", 256, _prefill),
    "train": Workload("training step, 256", 256, _train, trains=True),
}
