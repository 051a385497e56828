"""Traces a training step or a served token, as the first rank of a sharding runs it on the shallow copy."""

import contextlib
import functools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import _pop_mode_temporarily

from codegen.check.layouts.checkpointing import checkpointed
from codegen.check.layouts.job import Job, Sharding
from codegen.check.layouts.stacks import at_full_depth, units
from codegen.check.layouts.subject import Subject
from codegen.check.layouts.tape import Pass, Segment, Tape
from codegen.check.layouts.weights import Weight, add_adapters, matrices_of, weights_of
from codegen.check.workload import FusedAttention
from codegen.harness import examples
from codegen.harness.examples import Inputs
from codegen.harness.models import without_warnings
from codegen.harness.simulation import twin
from codegen.harness.steps import prefill
from codegen.parallelize import parallelize
from codegen.plan.context import kind_of
from codegen.plan.errors import PlanError, first_line
from codegen.runtime.collectives.containers import items_of, tensors_in
from codegen.runtime.kernels.devices import meta_acting_as
from codegen.runtime.parallel.context.decode.arenas import Arenas
from codegen.runtime.parallel.experts.folding import Fold
from codegen.runtime.sharding.modules import is_transformer
from codegen.runtime.transport.buffers import Recycler


@attrs.frozen
class Step:
    """`order` has the modules of the full model, each with the position of the segment that stands for it.

    For a served token, `prompt` has each segment's pass before it, and each segment's `alive` bytes are its cache.
    """

    segments: list[Segment]
    weights: list[list[Weight]]
    order: list[tuple[str, int]]
    buffers: int
    overlaps_cp: bool
    prompt: list[Pass]


def trace_step(subject: Subject, job: Job, device_type: str, sharding: Sharding, saving: str, batch: int) -> Step:
    """`saving` is the kind of activation checkpointing."""
    prepared, tape = subject.prepared(sharding), Tape(subject.known)
    plan, model = prepared.generated.plan, twin(subject.shallow).to(getattr(torch, job.dtype)).train(job.trains)
    axes = {name: tape.workload.axis(name, size) for name, size in plan.axis_sizes.items()}
    if sharding.ep > 1:
        sizes = {"dp": sharding.spans["dp"], **{name: axis.size for name, axis in axes.items() if name != "ep"}}
        fold = Fold(sizes, {name: sharding.spans[name] for name in sizes}, tuple(range(sharding.ep)), (0,))
        axes["ep"] = attrs.evolve(axes["ep"], folded=True, fold=fold)
    found, prompt = dict(units(model)), list[Segment]()
    layers = [model.get_submodule(path) for path, is_layer in found.items() if is_layer]
    with _explained(), without_warnings(), warnings.catch_warnings(action="ignore"), meta_acting_as(device_type):
        parallelize(model, prepared, axes)
        model.register_forward_pre_hook(tape.workload.model_input, with_kwargs=True)
        matrices = matrices_of(layers or [model])
        if job.lora:
            add_adapters(model, layers or [model], job.lora)
        for layer in layers if saving != "none" else ():
            layer.forward = functools.partial(checkpointed, layer.forward, saving)
        tape.watch(model, found, matrices)
        is_decoded = not job.trains and subject.generates  # the last of a sequence's tokens
        inputs = subject.inputs(model, batch, job.tokens and max(1, job.tokens - is_decoded))
        if job.trains:
            with _recycling_logits(tape, device_type):
                segments = _train(subject, model, inputs, tape)
        else:
            with _recycling_arenas(tape):
                prompt, segments = _serve(subject, model, inputs, tape)
    unused = [Segment(path) for path in found if all(path != segment.path for segment in segments)]
    segments[1:1] = unused
    names, earlier = [segment.path for segment in segments], {segment.path: segment.forward for segment in prompt}
    return Step(
        segments,
        weights_of(model, names, found, matrices, tape.trained),
        at_full_depth(names, subject.stacks),
        sum(buffer.nbytes for buffer in subject.model.buffers()),
        any(kind_of(rule) in ("ring", "all_gather") for rule in plan.injections),
        [earlier.get(name, Pass()) for name in names],
    )


def _recycling_logits(tape: Tape, device_type: str) -> contextlib.AbstractContextManager[object]:
    used = set[Recycler]()

    def empty(recycler: Recycler, like: Tensor, shape: Sequence[int]) -> Tensor:
        if device_type != "cpu" or recycler in used or math.prod(shape) * like.itemsize not in Recycler.SIZES:
            return like.new_empty(shape)
        used.add(recycler)
        return tape.recycle(torch.empty(shape, dtype=like.dtype, device=like.device))

    return mock.patch.object(Recycler, "empty", empty)


def _recycling_arenas(tape: Tape) -> contextlib.AbstractContextManager[object]:
    """Their size hardly grows with the batch, so they must not pass for a part of the cache."""
    original = Arenas.carve

    def carve(arenas: Arenas, *args: Any) -> dict[str, Tensor]:
        carved = original(arenas, *args)
        for memory in arenas.memory.values():
            tape.recycle(memory)
        return carved

    return mock.patch.object(Arenas, "carve", carve)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except PlanError:
        raise
    except Exception as error:  # a model may fail in any way
        raise PlanError(f"the step does not run on meta tensors: {first_line(error)}") from error


def _train(subject: Subject, model: Any, inputs: Inputs, tape: Tape) -> list[Segment]:
    ids = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    if subject.takes("labels") and ids is not None and getattr(model, "get_output_embeddings", lambda: model)():
        inputs = {"labels": ids} | inputs
    inputs = inputs | subject.without_cache
    if is_transformer(model):  # install recognises the loss by its caller, which a mode would stand in front of
        model.loss_function = _pop_mode_temporarily()(model.loss_function)
    with tape.step() as segments, torch.enable_grad():
        with FusedAttention():
            loss = _loss(examples.call(model, inputs), inputs)
        tape.backward(loss)
    return segments


def _loss(result: Any, inputs: Inputs) -> Tensor:
    """The model's own, or else a cross entropy if it maps tokens to scores, or else a mean of squares."""
    if isinstance(own := (items_of(result) or {}).get("loss"), Tensor):
        return own.mean()
    output = next((tensor for _, tensor in tensors_in(result) if tensor.requires_grad), None)
    if output is None:
        raise PlanError("none of the model's results has a gradient, so there is nothing to train")
    ids = next((tensor for _, tensor in tensors_in(inputs) if tensor.dtype == torch.int64), None)
    if ids is not None and ids.dim() == 2 and ids.shape == output.shape[:-1]:
        return functional.cross_entropy(output.flatten(0, 1), ids.flatten())
    return output.square().mean()


def _serve(subject: Subject, model: nn.Module, inputs: Inputs, tape: Tape) -> tuple[list[Segment], list[Segment]]:
    """A model without a cache is served by whole forward passes."""
    if subject.takes("logits_to_keep"):
        inputs = inputs | {"logits_to_keep": 1}
    with torch.no_grad(), FusedAttention():
        with tape.step() as prompt:
            following = prefill(model, inputs)
        with tape.step() as segments:
            examples.call(model, following or inputs)
    # What a token leaves in place, such as a convolution's state, is still the prompt's.
    for earlier in prompt:
        next((each for each in segments if each.path == earlier.path), segments[0]).alive += earlier.alive
    segments = [attrs.evolve(segment) for segment in segments]  # before the cache goes
    return prompt if following else segments, segments
