"""Runs layouts for real, as a user would from what `layouts` prints. Each function runs on every rank. Needs Linux."""

import contextlib
import ctypes
import functools
import gc
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import codegen
from benchmarks.load import reset_peak, resident
from codegen.check.layouts.checkpointing import selective_contexts
from codegen.check.layouts.job import Job, Layout
from codegen.check.layouts.stacks import units
from codegen.harness.models import build_named, without_warnings
from codegen.runtime.transport.buffers import Recycler

Step = Callable[[], object]
RETURNING_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "65536"}  # gives freed tensors back to the kernel, and is slower for it
_SERVED_TOKENS = 8
_FIRST_STEPS = 2  # the first makes the optimizer's state, and the second DDP's final buckets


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


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    with without_warnings(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        yield


def _built(name: str, job: Job, layout: Layout, folder: Path) -> Step:
    return (training_step if job.trains else Serving)(name, folder, job, layout)


def times(name: str, job: Job, layouts: Sequence[tuple[Layout, Path]], rounds: int) -> list[tuple[float, ...]]:
    """For each layout. They take turns, so that they share the noise."""
    gc.collect()
    with _quiet():
        steps = [_built(name, job, *each) for each in layouts]
        taken = [[_seconds(step) for step in steps] for _ in range(_FIRST_STEPS + rounds)]
    return list(zip(*taken[_FIRST_STEPS:], strict=True))


def peak_bytes(name: str, job: Job, layout: Layout, folder: Path) -> int:
    """The most private memory that the kernel sees in the first steps, above what the rank held without the model.

    The rank must have started with RETURNING_MALLOC.
    """
    trim = ctypes.CDLL(None).malloc_trim
    with _quiet():
        # What a first use imports and caches is not the model's memory. This stays, so that nothing is freed later.
        first_use = _built(name, job, layout, folder)
        first_use()
        for recycler in (each for each in gc.get_objects() if type(each) is Recycler):
            recycler._kept = None  # or the layout would take over that one's buffer, and not count it
        gc.collect()
        trim(0)
        before = resident("RssAnon")
        step = _built(name, job, layout, folder)
        gc.collect()
        trim(0)
        reset_peak()
        for _ in range(_FIRST_STEPS + 1):
            step()
    return resident("VmHWM") - resident("RssFile") - resident("RssShmem") - before
