"""One rank of `python -m codegen serve`: it joins the job, and loads its shards."""

import os
import sys
from pathlib import Path
from typing import Any

import attrs

from codegen import api
from codegen.plan import paths
from codegen.plan.errors import CheckpointError, InstallError, PlanError
from codegen.plan.findings import printable
from codegen.runtime.serving.server.settings import Settings


@attrs.frozen
class Job:
    model: str
    tp: int
    ep: int
    offload_experts: bool
    dtype: str
    device: str | None
    settings: Settings


def run_rank(job: Job, init_method: str) -> int:
    """Returns the signal that ended the server, if this rank got one."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    bound = job.settings.address.bind() if rank == 0 else None

    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    from codegen.runtime.serving.server.run import serve
    from codegen.runtime.sharding.installation import require_installation
    from codegen.runtime.sharding.mesh_group import MeshGroup

    device = _take_device(job.device)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", init_method, rank=rank, world_size=size)
    tokenizer = MeshGroup.of_job(device).attempt(f"serve {job.model}", lambda: _tokenizer(job.model), PlanError)
    sizes = {axis: count for axis, count in (("ep", job.ep), ("tp", job.tp)) if count > 1} or {"tp": 1}
    mesh = init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    options: dict[str, Any] = {"offload_experts": True} if job.offload_experts else {}
    try:
        model = api.from_pretrained(job.model, mesh=mesh, dtype=job.dtype, **options)
    except (CheckpointError, InstallError) as error:  # the input is unreadable, or does not fit the options
        raise PlanError(str(error)) from error
    if not (hasattr(model, "generate") and model.can_generate()):
        raise PlanError(f"cannot serve {job.model}: a {type(model).__name__} generates no text")
    for pattern, reason in require_installation(model).plan.replicated.items() if rank == 0 and size > 1 else ():
        print(printable(f"codegen: replicated {paths.shown(pattern)}: {reason}"), file=sys.stderr)
    ended_by = serve(model, tokenizer, job.settings, bound)
    dist.destroy_process_group()
    return ended_by


def _take_device(chosen: str | None) -> str:
    import torch

    device = chosen or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda":
        needed, found = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
        if found < needed:
            raise PlanError(f"{needed} ranks on this host need a GPU each, and it has {found}; or pass --device cpu")
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return device


def _tokenizer(name: str) -> Any:
    """It also refuses what is no decoder, before any weight is read."""
    from transformers import AutoConfig, AutoTokenizer

    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise PlanError("there is no such folder")
    if AutoConfig.from_pretrained(name, trust_remote_code=False).is_encoder_decoder:
        raise PlanError("it is an encoder-decoder, and the server continues texts")
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one where it finds no files
        raise PlanError("it has no tokenizer")
    tokenizer.encode("")  # the first use changes its settings, which several threads must not do at once
    return tokenizer
