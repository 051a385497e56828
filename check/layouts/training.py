"""The peak memory and the time of a training step, put together from the segments' costs."""

import math

import numpy as np

from codegen.check.layouts.candidate import Candidate
from codegen.check.layouts.costs import Array, Costs
from codegen.check.layouts.job import OPTIMIZERS, Job, Layout
from codegen.check.layouts.machine import Machine
from codegen.check.layouts.pipeline import Stages, idle_seconds, in_flight
from codegen.check.layouts.state import State
from codegen.check.workload import Call
from codegen.plan.records import Memory

_BUCKET = 25 << 20  # DDP's
_BUCKET_PASSES = 2  # a gradient's copy into its bucket, and out of it, each with one side in the cache
_FSDP_OPERATORS = 10  # for each parameter in each pass


class Training:
    """For layouts that share a mesh and their stages."""

    def __init__(self, job: Job, machine: Machine, layout: Layout, state: State, stages: Stages) -> None:
        self._job, self._machine, self._state, self._stages = job, machine, state, stages
        sharding, stream = layout.sharding, machine.rates.streaming

        def each(collective: str, sizes: Array, ranks: int = layout.dp, stride: int = sharding.stride("dp")) -> Array:
            calls = {size: Call(collective, ranks, round(size), ranks - 1, "dp") for size in set(sizes.tolist())}
            known = {size: machine.seconds(call, stride, job.ranks) if size else 0.0 for size, call in calls.items()}
            return np.array([known[size] for size in sizes.tolist()])

        self._gathers, self._scatters = each("all_gather", state.gathered), each("reduce_scatter", state.scattered)
        # FSDP2 copies into one buffer for each collective, and out of it.
        hooks = state.parameters * _FSDP_OPERATORS * machine.rates.operator * (not machine.is_gpu)
        self._gather_copies = 2 * state.gathered * (1 + 1 / layout.dp) / stream + hooks
        self._scatter_copies = (state.unsharded_gradients + state.scattered) / stream + hooks
        buckets = np.maximum(1, state.replicated // max(_BUCKET, state.largest))
        self._sums = buckets * each("all_reduce", state.replicated / buckets)
        self._tied = each("all_reduce", state.tied, 2, job.ranks // 2).sum() if layout.pp > 1 else 0.0
        # Ranks that hold the same experts and see other tokens. Across dp alone, that is left to DDP or FSDP2.
        copies = sharding.cp * sharding.tp * (layout.dp if sharding.spans["dp"] > 1 else 1) // sharding.ep
        is_alike = sharding.cp == 1 and sharding.spans["tp"] == sharding.ep
        self._expert_sums = each("all_reduce", state.of_experts, 1 if is_alike else copies, sharding.ep)

    def estimate(self, layout: Layout, costs: Costs) -> Candidate:
        # A rank that runs all its forwards first has no gradients until it has let some activations go.
        flying = in_flight(layout)
        is_drained = flying.reshape(-1, layout.pp).mean(0) >= layout.micro_batches
        peaks = [self._memory(layout, costs, flying, True)]
        if layout.micro_batches > 1 or layout.stages > layout.pp:
            peaks.append(self._memory(layout, costs, flying - np.resize(is_drained, layout.stages), False))
        memory = max(peaks, key=lambda each: each.total)
        return Candidate(layout, memory.total <= self._machine.memory, memory, self._seconds(layout, costs))

    def _seconds(self, layout: Layout, costs: Costs) -> dict[str, float]:
        state, stages, machine, count = self._state, self._stages, self._machine, layout.micro_batches
        stream, forward, backward = machine.rates.streaming, costs.forward, costs.backward
        parts = {name: seconds + backward.parts[name] for name, seconds in forward.parts.items()}
        parts["ep"] = parts["ep"] + self._expert_sums
        # Each cast reads and writes three times its size, for the weight and for its gradient.
        summed = state.gradients + (state.scattered if layout.pp > 1 else 0)
        parts["compute"] = parts["compute"] + (6 * state.casts + 3 * summed * (count - 1) / count) / stream
        loads = stages.by_rank(sum(parts.values(), np.zeros(1)))
        sends = stages.send_seconds(costs.arriving, machine, self._job.ranks)
        sends = (sends + np.roll(sends, -1)).reshape(-1, layout.pp).sum(0)  # an activation, and a gradient
        own = stages.rank_of == (busiest := (loads + sends).argmax())
        seconds = {name: count * float(values[own].sum()) for name, values in parts.items()}
        seconds["compute"] *= 1 + machine.straggling(self._job.ranks)
        seconds["pp"] = count * float(sends[busiest]) + idle_seconds(layout, loads + sends) + float(self._tied)
        seconds["dp"] = self._data_parallel_seconds(layout, costs)
        held, optimizer = stages.by_rank(state.gradients).max(), OPTIMIZERS[self._job.optimizer]
        fused = 3 * held + 2 * stages.by_rank(state.optimizer).max()
        seconds["optimizer"] = float(fused if machine.is_gpu else optimizer.passes * held) / stream
        return seconds

    def _data_parallel_seconds(self, layout: Layout, costs: Costs) -> float:
        state, exposed = self._state, self._machine.exposed
        gathers, scatters = self._gathers + self._gather_copies, self._scatters + self._scatter_copies
        sums = self._sums + _BUCKET_PASSES * state.replicated / self._machine.rates.streaming
        if layout.pp > 1:  # once, before the schedule and after it
            return float(self._stages.by_rank(gathers + scatters + sums).max())
        layers, forward, backward = state.is_layer, costs.forward.compute, costs.backward.compute
        if not layout.fsdp:  # nothing is left to hide the sum of the gradient that comes last
            last = self._sums[np.flatnonzero(self._sums)[:1]].sum()
            return float(sums.sum() - self._sums.sum() + last + exposed(self._sums.sum() - last, backward.sum()))
        if not self._machine.is_gpu:  # where FSDP2 waits for each collective
            return layout.micro_batches * float((gathers + scatters).sum() + gathers[layers].sum())
        # A layer's collectives run beside its neighbour. Those of the first layer and of the rest of the model cannot.
        hidden = layers & (np.cumsum(layers) > 1)
        once = (gathers + scatters)[~hidden].sum() + self._gather_copies[layers].sum()
        once += (self._gather_copies + self._scatter_copies)[hidden].sum()
        once += exposed(self._gathers[hidden].sum(), forward[hidden].sum())
        once += exposed(self._gathers[layers].sum() + self._scatters[hidden].sum(), backward[layers].sum())
        return layout.micro_batches * float(once)

    def _memory(self, layout: Layout, costs: Costs, flying: Array, is_first: bool) -> Memory:
        """The fullest of four moments: a segment's forward, its backward, the end of that pass, and the update.

        Each stage holds so many micro-batches. In a step's first backward pass, the gradients are still being made.
        """
        state, stages, forward, backward = self._state, self._stages, costs.forward, costs.backward
        rank, nothing, kept = stages.rank_of, np.zeros(len(stages.of)), stages.sums(forward.change)

        def held(values: Array) -> Array:
            return stages.by_rank(values)[rank]

        # Everything after the model's last module counts as logits.
        is_head = np.arange(len(rank)) == len(rank) - 1
        is_head &= ~state.is_layer
        others = (kept * flying).reshape(-1, layout.pp).sum(0)[rank] - (kept * np.minimum(flying, 1))[stages.of]
        other_logits = (forward.change * is_head).sum() * max(flying[-1] - 1, 0) * (rank == rank[-1])
        levels = stages.before(forward.change), kept[stages.of] + stages.after(backward.change)
        is_fresh = is_first or (layout.fsdp and layout.pp == 1)
        fresh = (backward.peak_with_gradients - backward.peak) * is_fresh
        gradients = held(state.gradients)
        fixed = held(state.casts + state.replicated) + state.buffers
        recycled = state.recycled * (rank == rank[-1])
        stored = (nothing, stages.after(state.gradients)) if is_first else (gradients, gradients)
        moving: tuple[Array, Array] = nothing, nothing
        ending = nothing
        if layout.pp > 1:
            crossing = stages.crossing(costs.arriving)
            received = (crossing + np.roll(crossing, -1)).reshape(-1, layout.pp).sum(0) * layout.micro_batches
            fixed = fixed + received[rank]
            if layout.fsdp:
                unsharded = state.gradients - state.scattered / layout.dp + state.scattered
                stored = (nothing, stages.after(unsharded)) if is_first else (held(unsharded),) * 2
                moving, ending = (held(state.gathered),) * 2, held(unsharded - state.gradients + state.gathered)
        elif layout.fsdp:
            moving, ending, waiting = _fsdp_buffers(state, layout)
            if not self._machine.is_gpu:  # gloo reduces a copy
                moving = moving[0], moving[1] + state.scattered * state.is_layer
                ending = ending + state.scattered[~state.is_layer].sum()
            stored = stored[0], (stages.after(state.gradients * state.is_layer) if is_first else stored[1]) + waiting

        optimizer = OPTIMIZERS[self._job.optimizer]
        update = optimizer.temporaries * state.largest * (not self._machine.is_gpu)  # a GPU's optimizer is fused
        moving = moving[0] + recycled * ~is_head, moving[1] + recycled * ~is_head
        logits = (forward.peak * is_head, (forward.change + backward.peak) * is_head)
        moments = np.array(
            [
                [stored[0], others + levels[0] + forward.peak, other_logits + logits[0], fixed + moving[0]],
                [stored[1] + fresh, others + levels[1] + backward.peak, other_logits + logits[1], fixed + moving[1]],
                [gradients, nothing, nothing, fixed + ending + recycled],
                [gradients, nothing, nothing, fixed - held(state.casts) + update + recycled],
            ]
        )
        weights, states = held(state.weights), held(state.optimizer)
        totals = moments[:, 0] + moments[:, 1] + moments[:, 3] + weights + states
        moment, at = np.unravel_index(totals.argmax(), totals.shape)
        gradient, live, logit, buffer = moments[moment, :, at]
        logit = min(max(logit, 0), max(live, 0))
        return Memory(*map(math.ceil, (weights[at], gradient, states[at], max(0, live - logit), logit, 0, buffer)))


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
