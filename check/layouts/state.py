"""The bytes that follow from a rank's parameters, for each segment: what it stores, and what data parallelism moves."""

import attrs
import numpy as np

from codegen.check.layouts import host
from codegen.check.layouts.costs import Array, quantized_bytes
from codegen.check.layouts.job import OPTIMIZERS, Job, Layout
from codegen.check.layouts.steps import Step
from codegen.plan.records import ITEM_BYTES


@attrs.frozen(eq=False)
class State:
    is_layer: Array
    sharded: Array  # how many parameters FSDP2 manages,
    updates: Array  # and the host's operators to step those that are trained
    weights: Array
    gradients: Array
    optimizer: Array
    casts: Array  # the copies in the compute dtype of master weights that FSDP2 does not manage
    gathered: Array  # FSDP2's unsharded weights,
    unsharded_gradients: Array  # their gradients,
    scattered: Array  # and those in the dtype in which they are reduced
    replicated: Array  # the gradients that DDP sums
    of_experts: Array  # those that the experts sum themselves
    tied: Array  # those that two stages sum
    largest: float  # of the trained shards
    buffers: int


def state_of(step: Step, job: Job, layout: Layout) -> State:
    rows = [(place, *weight) for place, (_, at) in enumerate(step.order) for weight in step.weights[at]]
    places, elements, *flags = np.array(rows, dtype=np.int64).T
    is_trained, in_layer, is_matrix, is_expert, is_tied = (flag.astype(bool) for flag in flags)
    elements = elements * (~is_tied | (layout.pp > 1))

    def by_segment(values: Array) -> Array:
        return np.bincount(places, values, len(step.order))

    size, optimizer = ITEM_BYTES[job.dtype], OPTIMIZERS[job.optimizer]
    is_quantized, is_master = is_matrix & bool(job.bits), is_trained & (job.master_weights and size < 4)
    stored = elements * np.where(is_quantized, quantized_bytes(job), np.where(is_master, 4, size))
    is_managed = ~is_quantized & ~(is_expert & (layout.sharding.spans["dp"] > 1))
    is_sharded = is_managed & layout.fsdp
    shards = np.where(is_sharded, layout.dp, 1)
    gradients = stored * is_trained / shards
    one_state = gradients if optimizer.state_bytes is None else elements * is_trained * optimizer.state_bytes / shards
    return State(
        is_layer=by_segment(in_layer) > 0,
        sharded=by_segment(is_sharded),
        updates=by_segment(is_trained * np.where(is_sharded, host.FSDP_OPTIMIZER, host.OPTIMIZER)),
        weights=by_segment(stored / shards),
        gradients=by_segment(gradients),
        optimizer=by_segment(one_state * optimizer.states),
        casts=by_segment(elements * size * (is_master & ~is_sharded)),
        gathered=by_segment(elements * size * is_sharded),
        unsharded_gradients=by_segment(elements * size * (is_sharded & is_trained)),
        scattered=by_segment(stored * (is_sharded & is_trained)),
        replicated=by_segment(gradients * (is_managed & ~is_sharded & (layout.dp > 1))),
        of_experts=by_segment(elements * size * (is_expert & is_trained)),
        tied=by_segment(stored * (is_tied & is_trained)),
        largest=float(gradients.max()),
        buffers=step.buffers,
    )
