"""A traced step in seconds and bytes, as arrays with one number for each segment of the full model."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from codegen.check.layouts import host
from codegen.check.layouts.devices import FUSED_OVERLAP
from codegen.check.layouts.job import Job, Sharding
from codegen.check.layouts.machine import Machine
from codegen.check.layouts.steps import Step
from codegen.check.layouts.tape import Operator, Pass
from codegen.plan.records import ITEM_BYTES

Array = NDArray[Any]
_FUSED = 4  # elementwise operators to one compiled kernel
_FUSED_ROWS = 512
_GROUP = 128  # quantized weights to one scale
_FEW_SEQUENCES = 4  # up to which a compiled step reads quantized weights as they are


class PassCosts(NamedTuple):
    """Seconds of the kernels, of the host's work and of each axis's collectives; then the bytes of a `Pass`."""

    compute: Array
    host: Array
    tp: Array
    cp: Array
    ep: Array
    change: Array
    peak: Array
    peak_with_gradients: Array
    recycled: Array

    def parts(self, is_gpu: bool) -> dict[str, Array]:
        """They add up, since of the host's work only what a device waits for is left."""
        waiting = np.maximum(0, self.host - is_gpu * (self.compute + self.tp + self.cp + self.ep))
        return {"compute": self.compute, "host": waiting, "tp": self.tp, "cp": self.cp, "ep": self.ep}


class Costs:
    """`table` has the rows of three passes, and two more."""

    def __init__(self, table: Array) -> None:
        self.table, width = table, len(PassCosts._fields)
        self.forward, self.backward, self.prompt = (PassCosts(*table[at * width :][:width]) for at in range(3))
        self.arriving, self.cache = table[-2:]

    def towards(self, other: "Costs", share: float) -> "Costs":
        """Times and peaks are convex in the batch size, so a size in between errs on the safe side."""
        return Costs(self.table + share * (other.table - self.table))


def quantized_bytes(job: Job) -> float:
    """Of one element, with its share of a scale."""
    return job.bits / 8 + ITEM_BYTES[job.dtype] / _GROUP if job.bits else ITEM_BYTES[job.dtype]


def costs_of(step: Step, job: Job, machine: Machine, sharding: Sharding, saving: str, batch: int) -> Costs:
    # As in runtime/parallel/sequence/fused.py, which needs symmetric memory.
    fuses = sharding.sequence_parallel and job.trains and not job.lora and saving != "selective" and machine.is_gpu
    fuses &= batch * (job.tokens or 1) >= _FUSED_ROWS * sharding.tp * sharding.cp
    fuses &= not machine.crosses_hosts(sharding.tp, 1, job.ranks)

    def operator_seconds(operator: Operator, compiled: bool) -> float:
        rates = machine.rates
        if not operator.bytes or (compiled and operator.appends):  # a compiled step has a fixed cache
            return 0.0
        if not operator.flops:
            return (rates.kernel + operator.bytes / rates.elementwise) / (_FUSED if compiled else 1)
        rate = rates.fp32_matmuls if operator.is_fp32 else rates.matmuls
        rate *= rates.attention / rates.matmuls if operator.is_attention else 1
        read, widening = float(operator.bytes), 0.0
        if job.bits:
            codes = operator.matrix_bytes * quantized_bytes(job) / ITEM_BYTES[job.dtype]
            if not job.trains and batch <= _FEW_SEQUENCES and (compiled or not machine.is_gpu):
                read += codes - operator.matrix_bytes
            else:
                widening = (codes + operator.matrix_bytes) / rates.elementwise
        if not machine.is_gpu:
            return widening + rates.on_a_core(operator.flops, read, rate)
        return rates.kernel + widening + max(operator.flops / rate, read / rates.streaming)

    def priced(work: Pass, hooks: int = 0, compiled: bool = False) -> Sequence[float]:
        times = {operator: count * operator_seconds(operator, compiled) for operator, count in work.operators.items()}
        links, beside_attention = dict.fromkeys(("tp", "cp", "ep"), 0.0), 0.0
        for call, count in work.calls.items():
            seconds = count * machine.seconds(call, sharding.stride(call.axis), job.ranks)
            if call.axis == "cp" and step.overlaps_cp and call.collective in ("all_gather", "all_to_all"):
                beside_attention += seconds
            elif call.axis == "tp" and fuses and call.collective in ("all_gather", "reduce_scatter"):
                links["tp"] += seconds * (1 - FUSED_OVERLAP)
            else:
                links[call.axis] += seconds
        attention = sum(seconds for each, seconds in times.items() if each.is_attention)
        links["cp"] += machine.exposed(beside_attention, attention * machine.is_gpu)
        compute = sum(times.values())
        for call, count in work.calls.items():
            links[call.axis] += machine.waiting(compute, work.calls.total()) * count / work.calls.total()
        launches = work.operators.total() + hooks + host.COLLECTIVE * work.calls.total()
        launching = 0.0 if compiled else launches * machine.rates.operator
        return compute, launching, *links.values(), work.change, work.peak, work.peak_with_gradients, work.recycled

    columns = []
    for each, weights, prompt in zip(step.segments, step.weights, step.prompt, strict=True):
        hooks = host.CHECKPOINTING[saving] * each.forward.operators.total() * any(it.in_layer for it in weights)
        passes = priced(each.forward, hooks, job.compiled), priced(each.backward, hooks), priced(prompt)
        columns.append([*itertools.chain(*passes), each.arriving, each.alive])
    return Costs(np.array(columns, dtype=float)[[at for _, at in step.order]].T.copy())
