"""The steps that verify and trace run: forward and backward, and one cached token."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from codegen.harness import examples
from codegen.harness.examples import Inputs
from codegen.harness.meta import MetaRun, RealIntegers
from codegen.harness.models import Built
from codegen.plan import Plan
from codegen.plan.errors import PlanError
from codegen.runtime.collectives.containers import items_of


def example_inputs(built: Built, plan: Plan) -> Inputs:
    if (inputs := examples.for_plan(built.model, plan, built.example_inputs)) is not None:
        return inputs
    raise PlanError(f"cannot tell what a {type(built.model).__name__} takes; let a factory return example inputs too")


@contextlib.contextmanager
def without_numbers(plan: Plan, known: dict[object, Any] | None = None) -> Iterator[None]:
    """For a step of a model on the meta device, on `meta_inputs`."""
    with MetaRun(known), RealIntegers() if examples.has_layout(plan.source.inputs) else contextlib.nullcontext():
        yield


def meta_inputs(built: Built, plan: Plan) -> Inputs:
    return examples.fitted(example_inputs(built, plan), built.model, examples.has_layout(plan.source.inputs))


def training_inputs(inputs: Inputs, plan: Plan) -> Inputs:
    if plan.parallel_dims.loss_parallel and (tokens := _tokens_name(inputs)):
        return {"labels": inputs[tokens], **inputs}
    return inputs


def prefill(model: nn.Module, inputs: Inputs) -> Inputs | None:
    """Fill the model's cache, and return the inputs of the next token. None where the model keeps no cache."""
    tokens = _tokens_name(inputs)
    if tokens is None or not getattr(model, "can_generate", bool)():
        return None
    with torch.no_grad():
        result = examples.call(model, inputs | {"use_cache": True})
    # Whatever its name, a cache is a result that the forward takes back.
    arguments = inspect.signature(model.forward).parameters
    cache: dict[str, Any] = {k: v for k, v in (items_of(result) or {}).items() if k in arguments and v is not None}
    if not cache:
        return None
    stale = {"labels", "position_ids", "token_type_ids", tokens.replace("input_ids", "attention_mask")}
    kept = {name: value for name, value in inputs.items() if name not in stale}
    if tokens == "input_ids":  # an image has gone into the cache
        kept = {name: value for name, value in kept.items() if not isinstance(value, torch.Tensor)}
    return {**kept, **cache, tokens: inputs[tokens][:, :1], "use_cache": True}


def _tokens_name(inputs: Inputs) -> str | None:
    return next((name for name in ("decoder_input_ids", "input_ids") if name in inputs), None)
