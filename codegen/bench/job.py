"""One `bench-bw` job: its ranks, their checks, and the order of the measurements."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch
import torch.distributed as dist

from codegen.bench import skew
from codegen.bench.compute import filled, measure_compute, streaming
from codegen.bench.links import measure_links
from codegen.bench.offload import measure_offload
from codegen.bench.passes import Passes
from codegen.bench.timing import handoff_seconds
from codegen.harness.ranks import LocalRanks, RankFailure, tell
from codegen.plan.errors import CodegenError, PlanError
from codegen.runtime.transport.process_group import all_gather_object
from codegen.runtime.transport.profile import files, hardware
from codegen.runtime.transport.profile.decisions import Decisions, decide
from codegen.runtime.transport.profile.records import FORMAT_VERSION, DType, Offload, Profile, Run
from codegen.runtime.transport.selection import connect_transport

_PATIENCE_SECONDS = 24 * 3600.0  # the flags decide how long a job takes

Progress = Callable[[str], object]


@attrs.frozen
class Settings:
    """`out` is None with --dry-run. `skews` are those of the process that starts the ranks."""

    largest: int
    reps: int
    dtype: DType
    threshold: float
    device_type: str | None = None
    out: Path | None = None
    allow_skews: bool = False
    skews: tuple[str, ...] = ()


class Measured(NamedTuple):
    """`decisions` has one entry for each run."""

    profile: Profile
    decisions: list[Decisions]
    notes: list[str]


def on_local_ranks(settings: Settings, size: int, progress: Progress) -> Measured:
    try:
        with LocalRanks(size, timeout=_PATIENCE_SECONDS, imports_main=False) as ranks:
            result: Measured | PlanError = ranks.run(_local_rank, settings, on_message=progress)[0]
    except RankFailure as failure:
        raise CodegenError(str(failure)) from None
    if isinstance(result, PlanError):
        raise result
    return result


def under_torchrun(settings: Settings, progress: Progress) -> Measured:
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"] and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo")
    try:
        return measure(settings, progress)
    finally:
        dist.destroy_process_group()


def _local_rank(settings: Settings) -> Measured | PlanError:
    try:
        return measure(settings, tell)
    except PlanError as refusal:
        return refusal


def measure(settings: Settings, progress: Progress) -> Measured:
    """Every rank of a gloo world calls this, and all get the same result or the same `PlanError`."""
    world: Any = dist.group.WORLD
    gather: Callable[[Any], list[Any]] = partial(all_gather_object, world)
    skews = tuple(sorted(set().union(*gather([*settings.skews, *skew.skews()]))))
    if not settings.allow_skews:
        skew.refuse(skews)
    if problem := gather(_unwritable(settings.out) if world.rank() == 0 else "")[0]:
        raise PlanError(problem)

    hosts, cards = gather(hardware.place("cpu").host), gather(torch.cuda.device_count())
    device, backend = placement(settings.device_type, hosts, cards, world.rank())
    if device.type == "cuda":
        torch.cuda.set_device(device)
    group = world if backend == "gloo" else dist.new_group(backend=backend)
    setup = hardware.setup_of(gather(hardware.place(device.type)), device.type, backend)
    dtype, start = getattr(torch, settings.dtype), partial(gather, None)
    tell_once = progress if world.rank() == 0 else lambda _: None

    fastest, note = connect_transport(group, device.type, None)
    builds = [fastest]
    if fastest({}).all_reduce.transport != backend:
        builds.append(connect_transport(group, device.type, False)[0])

    runs, decisions, offloads = [], [], []
    with ThreadPoolExecutor(1) as worker:
        passes, stream = Passes(world, settings.reps, worker), streaming(device, dtype, start)
        for build in builds:
            tell_once("compute alone")
            plain, compute = build({}), measure_compute(passes, stream, device, dtype)
            handoff = max(gather(handoff_seconds(worker)))
            samples = tuple(
                measure_links(passes, build, stream, settings.largest, filled((1,), dtype, device), tell_once)
            )
            runs.append(Run(setup, settings.dtype, plain.all_reduce.transport, compute, handoff, samples, skews))
            decisions.append(decide(runs[-1], plain.offers))
        if device.type == "cuda":
            tell_once("offloaded experts")
            alone, contended = measure_offload(passes, settings.largest, device, dtype, start)
            offloads += [Offload(setup, settings.dtype, alone, contended, settings.threshold)] if contended else []
    return Measured(Profile(FORMAT_VERSION, tuple(runs), tuple(offloads)), decisions, [note] * bool(note))


def placement(device_type: str | None, hosts: list[str], cards: list[int], rank: int) -> tuple[torch.device, str]:
    """This rank's device and the backend, from each rank's host and count of GPUs. NCCL needs a GPU for each rank."""
    if device_type == "cuda" and not all(cards):
        raise PlanError(f"--device cuda needs a GPU, and rank {cards.index(0)} sees none")
    if device_type == "cpu" or not all(cards):
        return torch.device("cpu"), "gloo"
    enough = all(hosts.count(host) <= count for host, count in zip(hosts, cards, strict=True))
    return torch.device("cuda", hosts[:rank].count(hosts[rank]) % cards[rank]), "nccl" if enough else "gloo"


def _unwritable(out: Path | None) -> str:
    try:
        if out is not None:
            files.check_updatable(out)
    except (PlanError, OSError) as error:
        return str(error)
    return ""
