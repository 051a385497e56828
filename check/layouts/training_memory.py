"""The peak memory of a training step, put together from the segments' costs."""

import math

import numpy as np

from codegen.check.layouts.costs import Array, Costs
from codegen.check.layouts.job import OPTIMIZERS, Job, Layout
from codegen.check.layouts.pipeline import Stages, fullest_passes
from codegen.check.layouts.state import State
from codegen.plan.records import Memory


def peak_memory(job: Job, is_gpu: bool, layout: Layout, state: State, stages: Stages, costs: Costs) -> Memory:
    """The fullest moment: in a segment's forward or backward, at the end of the last backward pass, or in the update.

    Arrays of passes are indexed by whether the stage has gradients yet, then by direction, and then by segment.
    """
    forward, backward, rank = costs.forward, costs.backward, stages.rank_of
    nothing, is_wrapped = np.zeros(len(rank)), layout.fsdp and layout.pp == 1

    def held(values: Array) -> Array:
        return stages.by_rank(values)[rank]

    # Under pp, FSDP2 keeps the weights gathered, and reduces their gradients after the schedule.
    summed = state.gradients + (state.scattered * (1 - 1 / layout.dp) if layout.pp > 1 else 0)
    # Everything after the model's last module counts as logits.
    is_head = (np.arange(len(rank)) == len(rank) - 1) & ~state.is_layer
    kept = forward.change + forward.recycled  # only one micro-batch can have a recycled buffer
    others, other_gradients, other_heads = _beside(layout, stages.sums(kept), stages.sums(summed))[..., stages.of]
    before = stages.before(forward.change)
    after = stages.sums(forward.change)[stages.of] + stages.after(backward.change)
    live = others + np.array([before + forward.peak, after + backward.peak])
    logits = other_heads * (kept * is_head).sum() + np.array([forward.peak, forward.change + backward.peak]) * is_head

    fresh, own = backward.peak_with_gradients - backward.peak, stages.sums(summed)[stages.of]
    made = stages.after(summed * state.is_layer if is_wrapped else summed)
    gradients = other_gradients + np.array([[nothing, made + fresh], [own, own + fresh * is_wrapped]])

    fixed, moving, ending = held(state.casts + state.replicated) + state.buffers, (nothing, nothing), nothing
    if layout.pp > 1:
        received = stages.both_ways(stages.crossing(costs.arriving)) * layout.micro_batches
        fixed = fixed + received[rank]
        moving, ending = (held(state.gathered),) * 2, held(summed - state.gradients + state.gathered)
    elif layout.fsdp:
        moving, ending, waiting = _fsdp_buffers(state, layout)
        if not is_gpu:  # gloo reduces a copy
            moving = moving[0], moving[1] + state.scattered * state.is_layer
            ending = ending + state.scattered[~state.is_layer].sum()
        gradients[:, 1] += waiting

    update = OPTIMIZERS[job.optimizer].temporaries * state.largest * (not is_gpu)  # a GPU's optimizer is fused
    passes = np.stack(np.broadcast_arrays(gradients, live, logits, fixed + np.array(moving)), 2)
    ends = [[held(state.gradients), nothing, nothing, fixed + it] for it in (ending, update - held(state.casts))]
    moments = np.concatenate([passes.reshape(-1, 4, len(rank)), ends])
    weights, states, recycled = map(held, (state.weights, state.optimizer, forward.recycled + backward.recycled))
    totals = moments[:, 0] + moments[:, 1] + moments[:, 3] + weights + states + recycled
    moment, at = np.unravel_index(np.nanargmax(totals), totals.shape)
    gradient, active, logit, buffer = moments[moment, :, at]
    logit = min(max(logit, 0), max(active, 0))
    parts = weights[at], gradient, states[at], max(0, active - logit), logit + recycled[at], 0, buffer
    return Memory(*map(math.ceil, parts))


def _beside(layout: Layout, activations: Array, gradients: Array) -> Array:
    """The most that a stage's rank holds beside a pass, from each stage's bytes. It is NaN for a pass that never runs.

    The three parts are other micro-batches' activations, other stages' gradients, and the micro-batches at the head.
    """
    passes = fullest_passes(layout)
    chunk, rank = np.divmod(passes.stage, layout.pp)
    has_own = passes.has_gradients[np.arange(len(rank)), chunk]
    others, all_gradients = (
        (counts * sizes.reshape(-1, layout.pp).T[rank]).sum(1)
        for counts, sizes in ((passes.in_flight, activations), (passes.has_gradients, gradients))
    )
    heads = passes.in_flight[:, -1] * (rank == layout.pp - 1)
    parts = np.array([others, all_gradients - has_own * gradients[passes.stage], heads])
    found, order = np.full((3, 2, 2, layout.stages), np.nan), (others + all_gradients).argsort()
    places = (each[order].astype(int) for each in (has_own, passes.is_backward, passes.stage))
    found[:, *places] = parts[:, order]  # of those with one place, the last stays
    return found


def _fsdp_buffers(state: State, layout: Layout) -> tuple[tuple[Array, Array], Array, Array]:
    """What FSDP2 holds in each segment's forward and backward and at the end, and the root's gradients that wait.

    Each layer is a unit, and the rest of the model is the root, which stays gathered for the whole step.
    """
    layers = state.is_layer
    root, own = state.gathered[~layers].sum(), state.gathered * layers
    # A gather's result is copied out into the weights, and is freed only after the next gather.
    previous = np.where(layers & (np.cumsum(layers) == 1), root, np.roll(own, 1))
    forward = root + np.where(layers, own + np.maximum(own, previous), np.where(np.cumsum(layers), previous, root))
    # The next layer is prefetched, and the last one's reduce-scatter keeps its input.
    earlier = np.maximum.accumulate(own) - own * (np.cumsum(layers) == 1)
    scattering = np.maximum.accumulate((state.scattered * layers)[::-1])[::-1]
    scattering -= state.scattered * layers * (np.cumsum(layers[::-1]) == 1)[::-1]
    backward = root + own + earlier + scattering
    waiting = state.unsharded_gradients * ~layers
    ending = np.full(len(layers), waiting.sum() + state.scattered[~layers].sum())
    return (forward, backward), ending, np.cumsum(waiting[::-1])[::-1] - waiting
