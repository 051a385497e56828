"""The timed work, the same for every contestant. Each returns tensors that must equal those of one process."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor


@attrs.frozen
class Workload:
    """`passes` has the tokens of each forward pass. `inspect` replaces `run` when outputs are compared.

    `prepare` comes before each run, and is not timed.
    """

    title: str
    passes: tuple[int, ...]
    run: Callable[[Any, Tensor], dict[str, Tensor]]
    trains: bool = False
    inspect: Callable[[Any, Tensor], dict[str, Tensor]] | None = None
    prepare: Callable[[Any, Tensor], object] = lambda model, ids: None

    @property
    def length(self) -> int:
        return self.passes[0]

    def outputs(self, model: Any, ids: Tensor) -> dict[str, Tensor]:
        self.prepare(model, ids)
        return (self.inspect or self.run)(model, ids)


@torch.no_grad()
def _generate(count: int, model: Any, ids: Tensor, **options: Any) -> Any:
    mask = torch.ones_like(ids)
    return model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=count, do_sample=False, **options)


def _decode(count: int, model: Any, ids: Tensor) -> dict[str, Tensor]:
    return {"tokens": _generate(count, model, ids)}


def _forced_decode(count: int, model: Any, ids: Tensor) -> dict[str, Tensor]:
    """In half precision a near tie may fall either way, so all are made to write one text."""
    options = {"prefix_allowed_tokens_fn": lambda _, text: [len(text)], "return_dict_in_generate": True}
    logits = {"logits": torch.stack(_generate(count, model, ids, output_logits=True, **options).logits)}
    return logits | _decode(count, model, ids) if model.dtype == torch.float32 else logits


def _decoding(count: int) -> Workload:
    run, inspect = functools.partial(_decode, count), functools.partial(_forced_decode, count)
    return Workload(f"{count} tokens of `generate`", (8, *[1] * (count - 1)), run, inspect=inspect)


@torch.no_grad()
def _prefill(model: Any, ids: Tensor) -> dict[str, Tensor]:
    return {"logits": model(input_ids=ids).logits}


def _train(model: Any, ids: Tensor) -> dict[str, Tensor]:
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    # Every contestant replicates this weight, and its gradient has passed through all layers.
    return {"loss": loss.detach(), "first norm's gradient": model.model.layers[0].input_layernorm.weight.grad}


def _fresh_gradients(model: Any, ids: Tensor) -> None:
    model.zero_grad()
    _train(model, ids)


def _largest_gradient(model: Any, ids: Tensor) -> dict[str, Tensor]:
    """In fp32, torch's 2-norm of a large matrix rounds by more than the tolerance."""
    return {"largest gradient": torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, torch.inf)}


@functools.cache
def _optimizer(model: Any) -> torch.optim.Optimizer:
    # So small a rate that every round times much the same model.
    return torch.optim.AdamW(model.parameters(), lr=1e-6)


def _update(model: Any, ids: Tensor) -> dict[str, Tensor]:
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    _optimizer(model).step()
    return {"norm": norm}


WORKLOADS = {
    "decode": _decoding(16),
    "long_decode": _decoding(64),
    "prefill": Workload("prefill, 256", (256,), _prefill),
    "train": Workload("training step, 256", (256,), _train, trains=True),
    "update": Workload(
        "clipping and AdamW's step", (256,), _update, trains=True, inspect=_largest_gradient, prepare=_fresh_gradients
    ),
}
PEER_WORKLOADS = ("decode", "prefill", "train")  # the limit and the bounds say nothing about an update
WITH_LONG_DECODE = (*PEER_WORKLOADS, "long_decode")  # for those that are quick enough
