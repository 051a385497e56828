"""The time of a training step, put together from the segments' costs."""

import numpy as np

from codegen.check.layouts import host
from codegen.check.layouts.candidate import Candidate
from codegen.check.layouts.costs import Array, Costs
from codegen.check.layouts.job import OPTIMIZERS, Job, Layout
from codegen.check.layouts.machine import Machine
from codegen.check.layouts.pipeline import Stages, idle_seconds
from codegen.check.layouts.state import State
from codegen.check.layouts.training_memory import peak_memory
from codegen.check.workload import Call

_BUCKET = 25 << 20  # DDP's
_BUCKET_PASSES = 2  # a gradient's copy into its bucket, and out of it, each with one side in the cache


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
        self._gather_copies = 2 * state.gathered * (1 + 1 / layout.dp) / stream
        self._scatter_copies = (state.unsharded_gradients + state.scattered) / stream
        buckets = np.maximum(1, state.replicated // max(_BUCKET, state.largest))
        self._sums = buckets * each("all_reduce", state.replicated / buckets)
        self._tied = each("all_reduce", state.tied, 2, job.ranks // 2).sum() if layout.pp > 1 else 0.0
        # Ranks that hold the same experts and see other tokens. Across dp alone, that is left to DDP or FSDP2.
        copies = sharding.cp * sharding.tp * (layout.dp if sharding.spans["dp"] > 1 else 1) // sharding.ep
        is_alike = sharding.cp == 1 and sharding.spans["tp"] == sharding.ep
        self._expert_sums = each("all_reduce", state.of_experts, 1 if is_alike else copies, sharding.ep)

    def estimate(self, layout: Layout, costs: Costs) -> Candidate:
        memory = peak_memory(self._job, self._machine.is_gpu, layout, self._state, self._stages, costs)
        return Candidate(layout, memory.total <= self._machine.memory, memory, self._seconds(layout, costs))

    def _seconds(self, layout: Layout, costs: Costs) -> dict[str, float]:
        state, stages, machine, count = self._state, self._stages, self._machine, layout.micro_batches
        stream, operator = machine.rates.streaming, machine.rates.operator
        forward, backward = costs.forward.parts(machine.is_gpu), costs.backward.parts(machine.is_gpu)
        parts = {name: seconds + backward[name] for name, seconds in forward.items()}
        parts["ep"] = parts["ep"] + self._expert_sums
        # Each cast reads and writes three times its size, for the weight and for its gradient.
        summed = state.gradients + (state.scattered if layout.pp > 1 else 0)
        parts["compute"] = parts["compute"] + (6 * state.casts + 3 * summed * (count - 1) / count) / stream
        loads = stages.by_rank(sum(parts.values(), np.zeros(1)))
        # Each stage runs the code between all layers for each micro-batch, and so does the plan of a step.
        replay = host.replay(len(stages.of)) * operator * (layout.pp > 1)
        ahead = loads - stages.by_rank(costs.forward.host + costs.backward.host) if machine.is_gpu else 0 * loads
        hooks = state.sharded.sum() * host.FSDP_HOOKS * operator * (layout.pp == 1)
        behind = np.maximum(0, replay * layout.stages / layout.pp + hooks - ahead)
        loads = loads + behind
        sends = stages.both_ways(stages.send_seconds(costs.arriving, machine, self._job.ranks))
        own = stages.rank_of == (busiest := (loads + sends).argmax())
        seconds = {name: count * float(values[own].sum()) for name, values in parts.items()}
        seconds["compute"] *= 1 + machine.straggling(self._job.ranks)
        seconds["host"] += count * (float(behind[busiest]) + replay)
        seconds["pp"] = count * float(sends[busiest]) + idle_seconds(layout, loads + sends) + float(self._tied)
        seconds["dp"] = self._data_parallel_seconds(layout, costs)
        held, optimizer = stages.by_rank(state.gradients).max(), OPTIMIZERS[self._job.optimizer]
        fused = 3 * held + 2 * stages.by_rank(state.optimizer).max()
        looped = optimizer.passes * held / stream + stages.by_rank(state.updates).max() * operator
        seconds["optimizer"] = float(fused / stream if machine.is_gpu else looped)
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
