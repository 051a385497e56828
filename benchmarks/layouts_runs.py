"""Runs layouts for real, as a user would from what `layouts` prints. Each function runs on every rank. Needs glibc."""

import contextlib
import ctypes
import functools
import gc
import time
import warnings
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile

import codegen
from codegen.check.layouts.checkpointing import selective_contexts
from codegen.check.layouts.job import Job, Layout
from codegen.check.layouts.stacks import units
from codegen.harness.models import build_named, without_warnings
from codegen.runtime.transport.buffers import Recycler

Step = Callable[[], object]
_SERVED_TOKENS = 8


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "arena _1 _2 _3 mapped _5 _6 in_use _8 _9".split()]


def allocated_bytes() -> int:
    """All that malloc has handed out, tensors or not."""
    gc.collect()
    info = ctypes.CDLL(None).mallinfo2
    info.restype = _MallocInfo
    found = info()
    return int(found.in_use + found.mapped)


def added_bytes(step: Step) -> int:
    """The most that a step adds. The profiler sees each allocation of tensor memory, also inside an operator."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        step()
    events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@functools.cache
def _mesh(sizes: tuple[tuple[str, int], ...]) -> DeviceMesh:
    return init_device_mesh("cpu", tuple(size for _, size in sizes), mesh_dim_names=tuple(name for name, _ in sizes))


def _installed(name: str, folder: Path, mesh: DeviceMesh) -> Any:
    torch.manual_seed(0)
    model = build_named(name).model
    codegen.install(model, folder, mesh)
    return model


def _ids(job: Job, layout: Layout, mesh: DeviceMesh) -> torch.Tensor:
    replica = mesh["dp"].get_local_rank() if layout.dp > 1 else 0
    generator = torch.Generator().manual_seed(replica)
    return torch.randint(2, 2000, (job.batch // layout.dp, job.tokens or 1), generator=generator)


def training_step(name: str, folder: Path, job: Job, layout: Layout) -> Step:
    mesh = _mesh(tuple(layout.mesh.items()))
    model, ids = _installed(name, folder, mesh).train(), _ids(job, layout, mesh)
    paths, plain = [path for path, is_layer in units(model) if is_layer], model
    options = {"use_cache": False} if hasattr(model, "config") else {}
    if job.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=job.lora, target_modules="all-linear"))
    if layout.checkpointing != "none":
        contexts = {"context_fn": selective_contexts} if layout.checkpointing == "selective" else {}
        if hasattr(plain, "gradient_checkpointing_enable"):
            plain.gradient_checkpointing_enable({"use_reentrant": False, **contexts})
        else:
            for path in paths:
                plain.set_submodule(path, checkpoint_wrapper(plain.get_submodule(path), **contexts))
    if layout.fsdp:
        for module in (*map(plain.get_submodule, paths), model):
            fully_shard(module, mesh=mesh["dp"])
    elif layout.dp > 1:
        model = DistributedDataParallel(model, process_group=mesh.get_group("dp"))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-5)
    schedule = layout.pp > 1 and codegen.pipeline(model, microbatches=layout.micro_batches, schedule=layout.schedule)

    def step() -> None:
        if schedule:
            schedule(input_ids=ids, labels=ids, **options)
        for left, rows in reversed(list(enumerate(() if schedule else ids.split(layout.micro_batch)))):
            with model.no_sync() if left and hasattr(model, "no_sync") else contextlib.nullcontext():
                model(input_ids=rows, labels=rows, **options)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


class Serving:
    """A call is one token of every sequence, after prompts of the job's length."""

    def __init__(self, name: str, folder: Path, job: Job, layout: Layout) -> None:
        mesh = _mesh(tuple(layout.mesh.items()))
        self._model, self._ids = _installed(name, folder, mesh).eval(), _ids(job, layout, mesh)

    def seconds(self) -> float:
        with torch.no_grad():
            cache = self._model(self._ids, use_cache=True, logits_to_keep=1).past_key_values
            dist.barrier()
            start = time.perf_counter()
            for _ in range(_SERVED_TOKENS):
                self._model(self._ids[:, :1], past_key_values=cache, use_cache=True)
        return (time.perf_counter() - start) / _SERVED_TOKENS

    __call__ = seconds


def _seconds(step: Step) -> float:
    if isinstance(step, Serving):
        return step.seconds()
    dist.barrier()
    start = time.perf_counter()
    step()
    dist.barrier()
    return time.perf_counter() - start


def measure(name: str, job: Job, layouts: Sequence[tuple[Layout, Path]], rounds: int) -> list[tuple[int, list[float]]]:
    """For each layout, this rank's peak and its times. The layouts take turns, so that they share the noise."""
    steps, peaks = [], []
    with without_warnings(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        build = training_step if job.trains else Serving
        # What a first use imports and caches is not the model's memory. These stay, so that nothing is freed later.
        kinds = {(layout.fsdp, layout.dp, layout.pp): (folder, job, layout) for layout, folder in layouts}
        first_uses = [build(name, *each) for each in kinds.values()]
        for step in first_uses:
            step()
        for layout, folder in layouts:
            for recycler in (each for each in gc.get_objects() if type(each) is Recycler):
                recycler._kept = None  # or this layout would use an earlier one's buffer, and not count it
            before = allocated_bytes()
            steps.append(step := build(name, folder, job, layout))
            for _ in range(1 + job.trains):  # the first makes the optimizer's state, and the second DDP's final buckets
                step()
            held = allocated_bytes() - before
            # The profiler misses what gloo's threads happen to free, which can only raise its figure.
            peaks.append(held + min(added_bytes(step) for _ in range(3 if layout.fsdp else 1)))
        times = [[_seconds(step) for step in steps] for _ in range(rounds)]
    return list(zip(peaks, map(list, zip(*times, strict=True)), strict=True))
