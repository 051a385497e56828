"""The ways to run the model on the ranks. Each `build` is called on every rank."""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM
from transformers.distributed.configuration_utils import DistributedConfig

import codegen
from benchmarks import llama


@attrs.frozen
class Inputs:
    """`folder` holds the model's checkpoint and its `generated/`."""

    folder: Path
    tiny: bool


@attrs.frozen
class Contestant:
    title: str
    build: Callable[[Inputs], Any]  # None on a rank that sits idle
    trains: bool = True
    same_model: bool = True
    own_processes: bool = False


@functools.cache
def tp_mesh() -> DeviceMesh:
    return init_device_mesh("cpu", (llama.RANKS,), mesh_dim_names=("tp",))


def _limit(inputs: Inputs) -> Any:
    return llama.build(inputs.tiny, parts=llama.RANKS)


def _single(inputs: Inputs) -> Any:
    return llama.build(inputs.tiny) if dist.get_rank() == 0 else None


def _codegen(inputs: Inputs, shared_memory: bool) -> Any:
    model = llama.build(inputs.tiny)
    report = codegen.install(model, inputs.folder / "generated", tp_mesh(), shared_memory=shared_memory)
    transports = {route.transport for boundary in report.boundaries for _, route in boundary.forward}
    if ("shared_memory" in transports) != shared_memory:
        raise RuntimeError(f"asked for shared_memory={shared_memory}, and got:\n{report}")
    return model


def _transformers(inputs: Inputs) -> Any:
    config = DistributedConfig(tp_size=llama.RANKS)
    return AutoModelForCausalLM.from_pretrained(inputs.folder, distributed_config=config)


def _dtensor(inputs: Inputs) -> Any:
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    styles: dict[str, ParallelStyle] = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        **{f"model.layers.*.{name}": ColwiseParallel() for name in columns},
        **{f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")},
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    return parallelize_module(llama.build(inputs.tiny), tp_mesh(), styles)


def _deepspeed(inputs: Inputs) -> Any:
    # It names its shared memory after MASTER_PORT, which opens no socket here, and finds ninja on PATH.
    run_name = inputs.folder.name
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=str(llama.RANKS), MASTER_PORT=run_name, PATH=path)
    with redirect_stdout(sys.stderr):
        import deepspeed

        sizes = {"tp_size": llama.RANKS}
        model = deepspeed.init_inference(llama.build(inputs.tiny), tensor_parallel=sizes, dtype=torch.float32).module
    dist.barrier()
    # All ranks have mapped the segments by now, and DeepSpeed never removes them.
    for segment in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{run_name}_{dist.get_rank()}"):
        segment.unlink()

    with torch.no_grad(), torch.profiler.profile() as profile:
        model(input_ids=llama.token_ids(model, 2))
    if not any(event.name == "deepspeed::inference_all_reduce_" for event in profile.events()):
        raise RuntimeError("DeepSpeed did not use its shared-memory op, which needs Linux, AVX2 and a C++ compiler")
    return model


CONTESTANTS = {
    "limit": Contestant("no communication (the limit)", _limit, same_model=False),
    "codegen": Contestant("codegen, shared memory", functools.partial(_codegen, shared_memory=True)),
    "codegen-gloo": Contestant("codegen, gloo", functools.partial(_codegen, shared_memory=False)),
    # Its inference engine has no backward pass, and it patches torch.distributed for the whole process.
    "deepspeed": Contestant("DeepSpeed AutoTP, shared memory", _deepspeed, trains=False, own_processes=True),
    "transformers": Contestant("transformers' TP", _transformers),
    "dtensor": Contestant("DTensor `parallelize_module`", _dtensor),
    "single": Contestant("one process, one thread", _single),
}
