"""How long an operator or a collective takes on some hardware: GPUs from the table, or what a profile measured."""

import functools
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from codegen.check.estimate import call_seconds, closest_run
from codegen.check.layouts import devices
from codegen.check.layouts.devices import DEVICES, Device
from codegen.check.workload import Call
from codegen.plan.errors import PlanError
from codegen.plan.records import ITEM_BYTES
from codegen.runtime.transport.profile.decisions import overlap_gain
from codegen.runtime.transport.profile.records import Run

# Seconds: the variance of CPU ranks' times for each second of compute. From the tuning cases of benchmarks/layouts.py.
_CPU_DRIFT = 5e-5


@attrs.frozen
class Rates:
    """What one rank sustains, in FLOP/s and bytes a second. `kernel` and `operator` are seconds, as in `devices`.

    On CPUs, `few_tokens` has for each size of matrix pairs of a matmul's FLOPs and seconds, both for one byte.
    """

    matmuls: float
    fp32_matmuls: float
    attention: float
    streaming: float
    elementwise: float
    kernel: float
    operator: float
    few_tokens: Mapping[int, Sequence[tuple[float, float]]] = attrs.field(factory=dict)

    @classmethod
    def published(cls, device: Device) -> "Rates":
        shares = device.flops * device.matmuls, device.fp32_flops * device.matmuls, device.flops * device.attention
        streams = device.bandwidth * devices.STREAMING, device.bandwidth * devices.ELEMENTWISE
        return cls(*shares, *streams, devices.KERNEL, devices.OPERATOR)

    @classmethod
    def measured(cls, run: Run) -> "Rates":
        """A profile has timed matmuls only. The other kernels keep the table's proportion to them."""
        flops, stream, like = run.compute.flops_per_second, run.compute.bytes_per_second, DEVICES["h100"]
        attention, operator = flops * like.attention / like.matmuls, run.compute.operator_seconds or devices.OPERATOR
        if run.setup.device_type == "cpu":
            few = defaultdict[int, list[tuple[float, float]]](list)
            for size, tokens, rate in sorted(map(attrs.astuple, run.compute.few_tokens)) or [(1, 1, stream)]:
                few[size].append((2 * tokens / ITEM_BYTES[run.dtype], 1 / rate))
            return cls(flops, flops, attention, stream, stream, 0.0, operator, few)
        elementwise = stream * devices.ELEMENTWISE / devices.STREAMING
        return cls(flops, flops, attention, stream, elementwise, devices.KERNEL, operator)

    def on_a_core(self, flops: float, nbytes: float, rate: float) -> float:
        """A matmul's seconds. A core waits for its loads, so FLOPs beyond those that were measured add their time."""
        times = []
        for measured in self.few_tokens.values():
            intensities, seconds = zip(*measured, strict=True)
            beyond = max(0.0, flops - intensities[-1] * nbytes) / rate
            times.append(nbytes * np.interp(flops / nbytes, intensities, seconds) + beyond)
        return float(np.interp(math.log(nbytes), np.log([*self.few_tokens]), times))


@attrs.frozen
class Machine:
    """`memory` is what one rank's tensors may take. Links that no run has measured are those of `device`."""

    title: str
    device_type: str
    memory: int
    ranks_per_host: int | None  # None: all ranks are on the one host that was measured
    rates: Rates
    device: Device | None = None
    runs: tuple[Run, ...] = ()

    @property
    def is_gpu(self) -> bool:
        """Then the host runs ahead of the device, and collectives can run beside kernels."""
        return self.device_type != "cpu"

    def exposed(self, communication: float, compute: float) -> float:
        """What a collective adds that may run beside this much compute."""
        return communication - self._hidden * min(communication, compute)

    @functools.cached_property
    def _hidden(self) -> float:
        """On CPUs, the least that a run's largest sum has gained. Ranks that occupy all cores hide nothing."""
        if self.is_gpu:
            return 1 - devices.CONTENTION
        sums = {run: [each for each in run.samples if each.collective == "all_reduce"] for run in self._of_torch}
        gains = (overlap_gain(run, max(own, key=lambda each: each.bytes)) or 1 for run, own in sums.items() if own)
        return min(max(min(gains, default=1) - 1, 0), 1)

    @functools.cached_property
    def _of_torch(self) -> list[Run]:
        """As DDP, FSDP2 and the schedules communicate: through the process group, by the backend's own algorithms."""
        return [_with_own_algorithms(run) for run in self.runs if run.transport != "shared_memory"] or [*self.runs]

    def waiting(self, compute: float, calls: int) -> float:
        """At so many blocking collectives. Between two, the ranks drift apart as in a random walk."""
        return 0.0 if self.is_gpu else math.sqrt(_CPU_DRIFT * compute * calls)

    def straggling(self, ranks: int) -> float:
        """The share by which the slowest of so many is slower than the average."""
        return devices.SPREAD * math.sqrt(2 * math.log(ranks)) * self.is_gpu

    def crosses_hosts(self, size: int, stride: int, ranks: int) -> bool:
        per_host = self.ranks_per_host or ranks
        return size > 1 and ranks > per_host and per_host % (size * stride) != 0

    def seconds(self, call: Call, stride: int, ranks: int) -> float:
        """For a group whose members are `stride` apart, in a job of so many `ranks`."""
        if call.ranks == 1:
            return 0.0
        crosses = self.crosses_hosts(call.ranks, stride, ranks)
        known = self._of_torch if call.axis in ("dp", "pp") else self.runs
        runs = [run for run in known if run.setup.group_size > 1 and (run.setup.hosts > 1) == crosses]
        if not runs and self.device:
            together = min(call.ranks - 1, max(1, (self.ranks_per_host or 1) // stride)) if crosses else call.ranks
            return _over_nccl(self.device, call, together)
        runs = runs or [run for run in known if run.transport != "shared_memory"] or [*known]
        run = closest_run(runs, runs[0].dtype, call.ranks)
        if (call.axis, call.collective, run.setup.backend) == ("dp", "reduce_scatter", "gloo"):
            summed = call_seconds(run, attrs.evolve(call, collective="all_reduce"))
            return summed + 3 * call.bytes / self.rates.streaming  # gloo sums a copy in full, and copies a shard out
        return call_seconds(run, call)


def _with_own_algorithms(run: Run) -> Run:
    """A collective that the backend's own algorithm was not measured for keeps ours."""
    own = [it for it in run.samples if re.fullmatch(rf"(padded_)?{re.escape(it.collective)}\w*", it.algorithm)]
    others = (each for each in run.samples if all(each.collective != it.collective for it in own))
    return attrs.evolve(run, samples=(*own, *others))


def _over_nccl(device: Device, call: Call, together: int) -> float:
    """`together` members of the group share a host, and so their network cards."""
    ranks, hosts = call.ranks, math.ceil(call.ranks / together)
    link, network = device.link * devices.LINK, device.network * devices.NETWORK
    if call.collective in ("all_to_all", "send_receive"):
        far = (ranks - together) / (ranks - 1) if call.peers > 1 else float(hosts > 1)
        latency = devices.COLLECTIVE + call.peers * devices.LINK_HOP + (hosts > 1) * devices.NETWORK_HOP
        return latency + call.bytes * max(far / network, (1 - far) / link)
    moving = call.bytes * (ranks - 1) / ranks / (min(link, together * network) if hosts > 1 else link)
    if call.collective in ("all_gather", "reduce_scatter"):  # a ring
        return devices.COLLECTIVE + (ranks - hosts) * devices.LINK_HOP + (hosts - 1) * devices.NETWORK_HOP + moving
    tree = (together - 1) * devices.LINK_HOP + math.log2(hosts) * devices.NETWORK_HOP
    return devices.COLLECTIVE + (1 + (call.collective == "all_reduce")) * (tree + moving)


def published(name: str, changes: Mapping[str, float]) -> Machine:
    """`changes` replace fields of the table's device."""
    device = attrs.evolve(DEVICES[name], **changes)  # type: ignore[arg-type]
    title = device.title + " with your figures" * bool(changes)
    return Machine(title, "cuda", int(device.memory), device.ranks_per_host, Rates.published(device), device)


def profiled(runs: Sequence[Run], dtype: str, ranks: int, changes: Mapping[str, float]) -> Machine:
    """A profile holds no size of memory. A GPU has the table's or a smaller one that its name gives."""
    run = closest_run(runs, dtype, ranks)
    setup, is_gpu = run.setup, run.setup.device_type != "cpu"
    alike = tuple(each for each in runs if (each.dtype, each.setup.device_type) == (dtype, setup.device_type))
    words = re.findall(r"\w+", " ".join(setup.hardware).lower()) if is_gpu else []
    name = next((name for name in DEVICES if name in words), None)
    sizes = [int(found[1]) * devices.GB for word in words if (found := re.fullmatch(r"(\d+)gb", word))]
    changes = {"memory": min([DEVICES[name].memory, *sizes]), **changes} if name else changes
    device = attrs.evolve(DEVICES[name], **changes) if name else None  # type: ignore[arg-type]
    spread = [each.setup.group_size // each.setup.hosts for each in alike if each.setup.hosts > 1]
    per_host = int(changes.get("ranks_per_host", max(spread, default=device.ranks_per_host if device else 0))) or None
    if is_gpu and not device and "memory" not in changes:
        raise PlanError("the profile does not say how much memory its GPU has; give --memory GB")
    if not device and "network" in changes:
        raise PlanError("--network-bandwidth needs a GPU of the table; measure yours with bench-bw on several hosts")
    if not device and not spread and ranks > (per_host or ranks):
        raise PlanError("the profile is of one host; measure the network by running bench-bw on several")
    # A CPU rank has a share of this machine's.
    own = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // min(ranks, per_host or ranks)
    memory = int(changes.get("memory", device.memory if device else own))
    return Machine("; ".join(setup.hardware), setup.device_type, memory, per_host, Rates.measured(run), device, alike)
