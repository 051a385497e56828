"""A step of `codegen.pipeline`, beside one step of the full model on the whole batch."""

import contextlib
import inspect
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from codegen.harness import examples
from codegen.harness.examples import Inputs
from codegen.runtime.collectives.containers import tensors_in
from codegen.runtime.integrations.pipeline_step import Step

_MICROBATCHES, _IGNORED_LABEL = 2, -100


def with_labels(model: nn.Module, inputs: Inputs) -> Inputs:
    """A model that generates is taught its own tokens. The rows get unequal numbers of labels."""
    tokens = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    takes_labels = "labels" in inspect.signature(model.forward).parameters
    if "labels" in inputs or tokens is None or not (takes_labels and getattr(model, "can_generate", bool)()):
        return inputs
    labels = tokens.clone()
    labels[0, -1] = _IGNORED_LABEL if tokens.shape[1] > 2 else labels[0, -1]
    return inputs | {"labels": labels}


def whole_step(model: nn.Module, inputs: Inputs) -> Tensor | None:
    """The loss, after its backward pass. None if the model has none."""
    if (loss := _loss_of(examples.call(model, inputs))) is not None:
        loss.backward()
    return loss


def scheduled_step(model: nn.Module, inputs: Inputs, notes: list[str]) -> Tensor:
    """`notes` gets the reason, if the step could not split the batch."""
    with _warnings_into(notes):
        loss: Tensor = examples.call(Step(model, _MICROBATCHES, "1f1b", None, False), inputs)  # type: ignore[arg-type]
    return loss


def _loss_of(result: Any) -> Tensor | None:
    if isinstance(result, Mapping) or hasattr(result, "loss"):
        loss = result.get("loss") if isinstance(result, Mapping) else result.loss
    else:
        numbers = [tensor for _, tensor in tensors_in(result) if not tensor.dim()]
        loss = numbers[0] if len(numbers) == 1 else None
    return loss if isinstance(loss, Tensor) and not loss.dim() and loss.requires_grad else None


@contextlib.contextmanager
def _warnings_into(notes: list[str]) -> Iterator[None]:
    def keep(record: logging.LogRecord) -> bool:
        notes.extend([f"schedule: {record.getMessage()}"] * (record.levelno >= logging.WARNING))
        return record.levelno < logging.WARNING

    (logger := logging.getLogger("codegen")).addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
