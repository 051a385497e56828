"""An estimate of a step's time, from what one rank does and a profile's rates. docs/trace.md has the model."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from codegen.check.workload import Call, Workload
from codegen.plan.errors import PlanError
from codegen.runtime.transport.profile import files, hardware
from codegen.runtime.transport.profile.decisions import predict_seconds
from codegen.runtime.transport.profile.records import Run


@attrs.frozen
class Estimate:
    """Seconds. `dispatch` is the host's cost of starting the operators, as far as a device does not hide it.

    It is None where the profile has not measured it.
    """

    communication: float
    matmuls: float
    other_operators: float
    dispatch: float | None
    run: Run = attrs.field(repr=False)
    extrapolated_to: tuple[int, ...]

    @property
    def compute(self) -> float:
        return self.matmuls + self.other_operators + (self.dispatch or 0.0)

    @property
    def total(self) -> float:
        return self.communication + self.compute

    def as_json(self) -> dict[str, Any]:
        parts = ("total", "communication", "compute", "matmuls", "other_operators", "dispatch")
        measured = attrs.asdict(self.run.setup) | {"transport": self.run.transport, "dtype": self.run.dtype}
        seconds = {part: getattr(self, part) for part in parts}
        return {"estimated_seconds": seconds, "measured_on": measured, "extrapolated_to": list(self.extrapolated_to)}


def read_runs(path: Path, transport: str | None = None) -> list[Run]:
    """Of any machine."""
    runs = files.read(path).runs
    if not runs:
        problem = "holds no measurements" if path.exists() else "does not exist"
        raise PlanError(f"{path} {problem}; `python -m codegen bench-bw --out FILE` writes a profile")
    if transport not in (None, *(known := sorted({run.transport for run in runs}))):
        raise PlanError(f"{path} has no transport {transport!r}, only {', '.join(known)}")
    return [run for run in runs if transport in (None, run.transport)]


def closest_run(runs: Sequence[Run], dtype: str, ranks: int) -> Run:
    """A device before the CPU, then the nearest group size, then shared memory, this machine, and the last added."""
    if dtype not in (known := sorted({run.dtype for run in runs})):
        advice = f"measure it with `bench-bw --dtype {dtype}`"
        raise PlanError(f"the model is in {dtype}, and the profile has only {', '.join(known)}; {advice}")

    def distance(run: Run) -> tuple[bool, bool, float, bool, bool]:
        size, on_cpu = run.setup.group_size, run.setup.device_type == "cpu"
        foreign = not any(kind.startswith(hardware.processor()) for kind in run.setup.hardware)
        return size == 1 < ranks, on_cpu, abs(math.log(size / ranks)), run.transport != "shared_memory", foreign

    return min((run for run in reversed(runs) if run.dtype == dtype), key=distance)


def estimate(workload: Workload, run: Run) -> Estimate:
    rates, matmuls, others = run.compute, 0.0, 0.0
    for (flops, nbytes), times in workload.operators.items():
        seconds = times * max(flops / rates.flops_per_second, nbytes / rates.bytes_per_second)
        matmuls, others = (matmuls + seconds, others) if flops else (matmuls, others + seconds)
    dispatch = workload.operators.total() * rates.operator_seconds if rates.operator_seconds else None
    if dispatch and run.setup.device_type != "cpu":
        dispatch = max(0.0, dispatch - matmuls - others)
    communication = sum(times * call_seconds(run, call) for call, times in workload.calls.items())
    sizes = {call.ranks for call in workload.calls} - {1, run.setup.group_size}
    return Estimate(communication, matmuls, others, dispatch, run, tuple(sorted(sizes)))


def call_seconds(run: Run, call: Call) -> float:
    collective, ranks, measured = call.collective, call.ranks, run.setup.group_size
    if ranks == 1:
        return 0.0
    if measured == 1:
        raise PlanError("the profile is of one rank, so it says nothing about the link; measure at least 2")

    def rounds(peers: int) -> int:
        return peers.bit_length() if run.setup.backend == "nccl" or collective == "broadcast" else peers

    def spread(collective: str, travelling: float, peers: int) -> float:
        """The measured call that moves as many bytes, with the latency of the rounds that it lacks."""
        latency = predict_seconds(run, collective, 0)
        moving = predict_seconds(run, collective, round(travelling * measured / (measured - 1))) - latency
        return max(0.0, moving) + latency * rounds(max(peers, 1)) / rounds(measured - 1)

    if collective == "send_receive":
        return predict_seconds(run, collective, call.bytes) + predict_seconds(run, collective, 0) * (call.peers - 1)
    if collective == "all_to_all":
        return spread(collective, call.bytes, call.peers)
    if collective == "broadcast" or ranks == measured:
        return predict_seconds(run, collective, call.bytes) * rounds(ranks - 1) / rounds(measured - 1)
    foreign = call.bytes * (ranks - 1) / ranks
    if collective != "all_reduce":
        return spread(collective, foreign, call.peers)
    two_steps = spread("reduce_scatter", foreign, call.peers) + spread("all_gather", foreign, call.peers)
    return min(two_steps, spread("all_gather", foreign * ranks, call.peers))
