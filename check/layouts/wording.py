"""A job, a layout and the reason why it loses, in words."""

import shlex

import attrs

from codegen.check.layouts.candidate import Candidate
from codegen.check.layouts.job import Job, Layout
from codegen.check.layouts.machine import Machine

_CAUSES = {
    "compute": "compute",
    "host": "the host's work",
    "tp": "tp collectives",
    "cp": "cp collectives",
    "ep": "the experts' exchange",
    "dp": "dp collectives",
    "pp": "the pipeline's idle time and sends",
    "optimizer": "the optimizer",
}


def gigabytes(size: float) -> str:
    """Decimal, as in datasheets."""
    if size >= 0.9995e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:.3g} MB" if size >= 0.9995e6 else f"{size / 1e3:.3g} kB"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"


def job_text(job: Job) -> str:
    batch = f"{job.batch:,} sequence{'s' * (job.batch != 1)}" + (f" of {job.tokens:,} tokens" if job.tokens else "")
    details = [job.dtype + " with fp32 master weights" * job.master_weights]
    details += [job.optimizer] * job.trains
    details += [f"LoRA of rank {job.lora}"] * bool(job.lora) + [f"{job.bits}-bit layers"] * bool(job.bits)
    return f"{'training on' if job.trains else 'serving'} {batch}: {', '.join(details)}"


def options_text(layout: Layout, job: Job) -> str:
    """All but the sizes of the axes."""
    sharding = layout.sharding
    words = ["FSDP2" if layout.fsdp else "DDP"] * (job.trains and layout.dp > 1)
    words += ["sequence parallel"] * sharding.sequence_parallel + ["loss parallel"] * sharding.loss_parallel
    if layout.schedule:
        words.append(layout.schedule + f" with {layout.stages} stages" * (layout.stages > layout.pp))
    words += [] if job.trains else ["compiled" if layout.compiled else "eager"]
    words += [f"{layout.checkpointing} checkpointing"] * (layout.checkpointing != "none")
    return ", ".join(words + [f"batch {layout.micro_batches} x {layout.micro_batch}"] * job.trains)


def layout_text(layout: Layout, job: Job) -> str:
    sizes = [f"{axis} {size}" for axis, size in layout.mesh.items()]
    sizes += [f"ep {layout.sharding.ep}"] * (layout.sharding.ep > 1)
    return ", ".join(filter(None, [*sizes, options_text(layout, job)]))


def verdict(candidate: Candidate, best: Candidate, job: Job, machine: Machine) -> str:
    if not candidate.fits:
        part, size = max(attrs.asdict(candidate.memory).items(), key=lambda item: item[1])
        return f"{gigabytes(candidate.memory.total - machine.memory)} too much; {part}: {gigabytes(size)}"
    if candidate is best:
        return "the fastest that fits"
    layout, slower = candidate.layout, candidate.step_seconds / best.step_seconds - 1
    part = max(candidate.seconds, key=lambda name: candidate.seconds[name] - best.seconds[name])
    cause = _CAUSES[part]
    if part == "compute" and layout.checkpointing not in ("none", best.layout.checkpointing):
        cause = "recomputing activations"
    elif part == "compute":
        cause = "repeated work and smaller kernels" if job.trains else "reading weights and cache"
    elif part in ("tp", "cp", "ep", "dp"):
        size = layout.dp if part == "dp" else getattr(layout.sharding, part)
        cause += " between hosts" * machine.crosses_hosts(size, layout.sharding.stride(part), job.ranks)
    if slower < 1e-6:
        return "as fast, and needs no less memory"
    return f"{slower:.1%} slower; {cause}: +{duration(candidate.seconds[part] - best.seconds[part])}"


def freeze_command(layout: Layout, model: str, model_class: str | None, output: str) -> str:
    """`--ep` alone would also shard the dense layers, so tp is always given beside it."""
    words = ["--class", model_class] if model_class else []
    for name, value in layout.freeze_options.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, bool):
            words += [flag] * value
        elif (value or 1) > 1 or (name == "tp" and layout.sharding.ep > 1):
            words += [flag, str(value)]
    words += [f"--output={output}"] if output.startswith("-") else ["-o", output]
    arguments = [*words, "--", model] if model.startswith("-") else [model, *words]
    return shlex.join(["python", "-m", "codegen", "freeze", *arguments])


def mesh_code(layout: Layout, machine: Machine) -> str:
    names = repr(tuple(layout.mesh)).replace("'", '"')
    device = "cuda" if machine.is_gpu else "cpu"
    return f'init_device_mesh("{device}", {tuple(layout.mesh.values())}, mesh_dim_names={names})'
