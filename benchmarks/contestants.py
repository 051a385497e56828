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
from transformers import AutoModelForCausalLM, CompileConfig
from transformers.distributed.configuration_utils import DistributedConfig

import codegen
from benchmarks import bounds, llama
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.rounds import Contestant
from benchmarks.workloads import WITH_LONG_DECODE


@attrs.frozen
class Inputs:
    """`folder` holds the model's checkpoint, its `generated/`, and the same with loss parallelism in `loss/`."""

    folder: Path
    model: str
    dtype: torch.dtype

    def build(self, parts: int = 1) -> Any:
        model = llama.smollm2(parts) if self.model == "smollm2" else llama.build(self.model == "tiny", parts)
        for parameter in model.parameters():  # as a loaded model, it keeps its rotary frequencies in fp32
            parameter.data = parameter.data.to(self.dtype, copy=True)
        return model


@functools.cache
def tp_mesh() -> DeviceMesh:
    return init_device_mesh("cpu", (llama.RANKS,), mesh_dim_names=("tp",))


@functools.cache
def _limit(inputs: Inputs) -> Any:
    return inputs.build(llama.RANKS)


def _single(inputs: Inputs) -> Any:
    return inputs.build() if dist.get_rank() == 0 else None


def _all_cores(inputs: Inputs) -> Any:
    torch.set_num_threads(llama.RANKS)
    return _single(inputs)


def _llama_cpp(inputs: Inputs) -> Any:
    return LlamaCpp(inputs.build(), inputs.folder / "model.gguf", llama.RANKS) if dist.get_rank() == 0 else None


def _codegen(inputs: Inputs, shared_memory: bool, folder: str = "generated") -> Any:
    model = inputs.build()
    report = codegen.install(model, inputs.folder / folder, tp_mesh(), shared_memory=shared_memory)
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
    return parallelize_module(inputs.build(), tp_mesh(), styles)


def _deepspeed(inputs: Inputs) -> Any:
    # It names its shared memory after MASTER_PORT, which opens no socket here, and finds ninja on PATH.
    run_name = inputs.folder.name
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=str(llama.RANKS), MASTER_PORT=run_name, PATH=path)
    with redirect_stdout(sys.stderr):
        import deepspeed

        sizes = {"tp_size": llama.RANKS}
        model = deepspeed.init_inference(inputs.build(), tensor_parallel=sizes, dtype=inputs.dtype).module
    dist.barrier()
    # All ranks have mapped the segments by now, and DeepSpeed never removes them.
    for segment in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{run_name}_{dist.get_rank()}"):
        segment.unlink()

    with torch.no_grad(), torch.profiler.profile() as profile:
        model(input_ids=llama.token_ids(model, 2))
    # Its op takes half precision only with AVX-512.
    used = any(event.name == "deepspeed::inference_all_reduce_" for event in profile.events())
    if inputs.dtype == torch.float32 and not used:
        raise RuntimeError("DeepSpeed did not use its shared-memory op, which needs Linux, AVX2 and a C++ compiler")
    return model


def _codegen_compiled(inputs: Inputs, shared_memory: bool = True) -> Any:
    model = _codegen(inputs, shared_memory)
    codegen.compile_decode(model)
    return model


def _compiled(build: Callable[[Inputs], Any], inputs: Inputs) -> Any:
    """The same mode as transformers offers it: a static cache, and `torch.compile` on each new token's forward."""
    model, options = build(inputs), CompileConfig(mode="default")
    options._compile_all_devices = True
    model.generation_config.update(cache_implementation="static", compile_config=options)
    return model


def _peer(title: str, build: Callable[[Inputs], Any], **options: Any) -> Contestant:
    return Contestant(title, build, may_fail=True, **options)


_DECODE, _BOTH_DECODES = ("decode",), ("decode", "long_decode")
CONTESTANTS = {
    "limit": Contestant("no communication (the limit)", _limit, WITH_LONG_DECODE, same_model=False),
    "matmuls": Contestant("its matmuls alone", _limit, same_model=False, instead=bounds.matmuls),
    "memory": Contestant("reading its weights", _limit, _BOTH_DECODES, same_model=False, instead=bounds.memory),
    "codegen": Contestant("codegen", functools.partial(_codegen, shared_memory=True)),
    "codegen-compiled": Contestant("codegen, compiled", _codegen_compiled, _BOTH_DECODES),
    "codegen-loss": Contestant(
        "codegen, loss parallel", functools.partial(_codegen, shared_memory=True, folder="loss"), ("train",)
    ),
    # It changes how gloo's threads are scheduled, which must not reach the peers.
    "codegen-gloo": Contestant("codegen, gloo", functools.partial(_codegen, shared_memory=False), processes="gloo"),
    "codegen-gloo-compiled": Contestant(
        "codegen, gloo, compiled", functools.partial(_codegen_compiled, shared_memory=False), _DECODE, processes="gloo"
    ),
    # Its inference engine has no backward pass, and it patches torch.distributed for the whole process.
    "deepspeed": _peer("DeepSpeed AutoTP", _deepspeed, workloads=("decode", "prefill"), processes="deepspeed"),
    "deepspeed-compiled": _peer(
        "DeepSpeed AutoTP, compiled", functools.partial(_compiled, _deepspeed), workloads=_DECODE, processes="deepspeed"
    ),
    "transformers": _peer("transformers' TP", _transformers),
    "transformers-compiled": _peer(
        "transformers' TP, compiled", functools.partial(_compiled, _transformers), workloads=_DECODE, processes="own"
    ),
    "dtensor": _peer("DTensor `parallelize_module`", _dtensor),
    "single": Contestant("one process, one thread", _single),
    "all-cores": Contestant("one process, all cores", _all_cores, processes="threads"),
    "llama.cpp": _peer(
        "llama.cpp, all cores", _llama_cpp, workloads=_BOTH_DECODES, tokens_only=True, processes="llama.cpp"
    ),
}
