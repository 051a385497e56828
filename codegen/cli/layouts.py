"""`python -m codegen layouts`."""

import argparse
import contextlib
import gc
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

import codegen
from codegen.check.layouts.devices import DEVICES, GB, TERA
from codegen.check.layouts.job import CHECKPOINTING, OPTIMIZERS, SCHEDULES, Job, Layout, Wishes
from codegen.cli.terminal import progress_line
from codegen.plan import save
from codegen.plan.errors import PlanError
from codegen.plan.files import layout_digest
from codegen.plan.findings import printable
from codegen.plan.records import ITEM_BYTES, PARALLELISM, Estimated

if TYPE_CHECKING:
    from codegen.check.layouts.estimator import Estimator

# For each option, the field of a device that it replaces, its unit and its help.
_FIGURES = {
    "memory": ("memory", GB, "GB that a rank's tensors may take"),
    "memory_bandwidth": ("bandwidth", GB, "a GPU's, in GB/s"),
    "tflops": ("flops", TERA, "a GPU's peak in half precision, without sparsity"),
    "link_bandwidth": ("link", GB, "between the GPUs of a host, in GB/s each way"),
    "network_bandwidth": ("network", GB, "between hosts, in GB/s for each GPU"),
}
_TRAINING_ONLY = "optimizer lora master_weights fsdp loss_parallel checkpointing schedule stages".split()


def _count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and 1 <= int(text) <= 2**24):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {2**24}")
    return int(text)


def _figure(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 1e-6 <= number <= 1e9:
        raise argparse.ArgumentTypeError("must be a number from 1e-6 to 1e9")
    return number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    switch = argparse.BooleanOptionalAction
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face id, a folder or a factory, as freeze takes it")
    parser.add_argument("--class", dest="model_class", metavar="NAME", help="the class, such as one with a task's head")
    parser.add_argument("--ranks", type=_count, required=True, metavar="N", help="how many there are in all")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--train", action="store_true", help="a step is forward, backward and the optimizer")
    mode.add_argument("--serve", action="store_true", help="a step is one token of every sequence")
    parser.add_argument("--batch", type=_count, metavar="N", help="sequences of all ranks (default: N ranks, or 1)")
    parser.add_argument(
        "--tokens", type=_count, metavar="N", help="in each sequence (default: the example's, or up to 4096)"
    )
    parser.add_argument("--top", type=_count, default=15, metavar="N", help="rows of the table (default: 15)")
    parser.add_argument("--json", action="store_true", help="print all candidates as a JSON list, best first")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write the winner's plan")

    group = parser.add_argument_group("hardware")
    source = group.add_mutually_exclusive_group()
    source.add_argument("--hardware", type=str.lower, choices=DEVICES, help="from published figures (default: h100)")
    source.add_argument("--profile", type=Path, metavar="FILE", help="from what bench-bw measured")
    for name, (_, _, text) in _FIGURES.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=_figure, metavar="X", help=text)
    group.add_argument("--ranks-per-host", type=_count, metavar="N", help="default: 8 GPUs")

    group = parser.add_argument_group("the job")
    group.add_argument("--dtype", choices=ITEM_BYTES, help="to compute in (default: the model's, and on GPUs half)")
    group.add_argument("--master-weights", action=switch, help="train fp32 copies (default: on GPUs)")
    group.add_argument("--optimizer", choices=OPTIMIZERS, help="default: adamw")
    group.add_argument("--lora", type=_count, metavar="RANK", help="train only adapters on the layers' linear modules")
    group.add_argument("--bits", type=int, choices=(4, 8, 16), help="of the layers' weights (default: the config's)")
    group.add_argument("--compiled", action=switch, help="serve with a compiled step (default: on GPUs)")

    group = parser.add_argument_group("choices to fix, which are otherwise searched")
    for axis, what in {"dp": "data", **PARALLELISM}.items():
        group.add_argument(f"--{axis}", type=_count, metavar="N", help=f"{what}-parallel ranks")
    group.add_argument("--fsdp", action=switch, help="FSDP2 over dp, or else replicas")
    group.add_argument("--sequence-parallel", action=switch, help="as in freeze")
    group.add_argument("--loss-parallel", action=switch, help="as in freeze")
    group.add_argument("--checkpointing", choices=CHECKPOINTING, help="of each layer's activations")
    group.add_argument("--micro-batch", type=_count, metavar="N", help="sequences of one forward pass of a replica")
    group.add_argument("--schedule", choices=SCHEDULES, help="of the pipeline")
    group.add_argument("--stages", type=_count, metavar="N", help="of all pp ranks together")


def run(args: argparse.Namespace) -> int:
    _check(args)
    from codegen.check.layouts import wording
    from codegen.check.layouts.advice import remedies
    from codegen.check.layouts.search import search
    from codegen.cli.layouts_report import print_json, print_ranking, remedy_lines
    from codegen.frontend.reuse import reusing

    with progress_line("building the model") as say, reusing(), contextlib.ExitStack() as stack:
        estimator = estimator_for(args)
        gc.freeze()  # or each of freeze's collections would walk all of torch and transformers
        stack.callback(gc.unfreeze)
        job, machine, ranking = estimator.job, estimator.machine, search(estimator, say=say)
        if not ranking.candidates:
            causes = [f"\n  {'; '.join(names)}: {reason}" for reason, names in ranking.left_out.items()]
            hint = "".join(causes) or "; try a larger --batch, other --ranks, or fewer options that fix the layout"
            raise PlanError(f"--ranks {job.ranks} has no layout for {wording.job_text(job)}{hint}")
        best = ranking.candidates[0]
        say("looking for what would fit")
        advice = [] if best.fits else remedy_lines(list(remedies(estimator, ranking)), job)

    def command(layout: Layout) -> str:
        return wording.freeze_command(layout, args.model, args.model_class, str(args.output or "plan.json"))

    if args.json:
        print_json(estimator, ranking, command)
    else:
        print_ranking(estimator, ranking, args.top, command(best.layout))
    notes = sys.stderr if args.json else sys.stdout
    if (job.tokens or 0) > (positions := estimator.subject.positions or math.inf):
        print(f"The model's config has only {positions:,} positions, so it may not take these --tokens.", file=notes)
    for line in advice:
        print(line, file=notes)
    if best.fits and args.output:
        with progress_line("freezing the winner"):
            plan = codegen.freeze(args.model, model_class=args.model_class, **best.layout.freeze_options)
        text = f"{wording.job_text(job)}; {wording.layout_text(best.layout, job)}; {machine.title}"
        save(attrs.evolve(plan, estimated=Estimated(text, best.memory, layout_digest(plan))), args.output)
        print(printable(f"wrote {args.output}"), file=notes)
    return 0 if best.fits else 1


def _wishes(args: argparse.Namespace) -> Wishes:
    return Wishes(**{name: getattr(args, name) for name in attrs.fields_dict(Wishes)})


def _batch(args: argparse.Namespace) -> int:
    batch: int = args.batch or (args.ranks * (args.micro_batch or 1) if args.train else 1)
    return batch


def _check(args: argparse.Namespace) -> None:
    """What needs no model."""
    for name in ("compiled",) if args.train else _TRAINING_ONLY:
        if getattr(args, name) is not None:
            raise PlanError(f"--{name.replace('_', '-')} is an option of --{'serve' if args.train else 'train'}")
    for name in ("memory_bandwidth", "tflops", "link_bandwidth") if args.profile else ():
        if getattr(args, name) is not None:
            raise PlanError(f"--{name.replace('_', '-')} changes a --hardware, and a profile has measured its own")
    if args.output and (args.output.is_dir() or any(parent.is_file() for parent in args.output.parents)):
        raise PlanError(f"cannot write the plan to {args.output}: name a file in a folder")
    _wishes(args).check(args.ranks, _batch(args), args.train)


def estimator_for(args: argparse.Namespace) -> "Estimator":
    import torch

    from codegen.check.estimate import read_runs
    from codegen.check.layouts.estimator import Estimator
    from codegen.check.layouts.machine import profiled, published
    from codegen.check.layouts.subject import Subject
    from codegen.harness.models import build_named, without_warnings

    runs = read_runs(args.profile.expanduser()) if args.profile else []
    with torch.device("meta"), without_warnings():
        subject = Subject(build_named(args.model, args.model_class), codegen.freeze)
    if args.tokens and not subject.tokens:
        raise PlanError(f"the inputs of a {type(subject.model).__name__} have no tokens for --tokens to set")
    bits = subject.bits if args.bits is None else args.bits if args.bits < 16 else None
    if bits and args.train and not args.lora:
        raise PlanError(f"{bits}-bit weights cannot be trained; give --lora RANK, or --bits 16 to dequantize them")

    is_gpu = not runs or any(run.setup.device_type != "cpu" for run in runs)
    is_half = is_gpu and (not runs or any(run.dtype == "bfloat16" for run in runs))
    dtype = args.dtype or ("bfloat16" if is_half and ITEM_BYTES[subject.dtype] > 2 else subject.dtype)
    changes = {field: given * unit for name, (field, unit, _) in _FIGURES.items() if (given := getattr(args, name))}
    changes |= {"ranks_per_host": args.ranks_per_host} if args.ranks_per_host else {}
    machine = profiled(runs, dtype, args.ranks, changes) if runs else published(args.hardware or "h100", changes)
    master, compiled = (machine.is_gpu if wish is None else wish for wish in (args.master_weights, args.compiled))
    job = Job(
        args.ranks,
        args.train,
        _batch(args),
        args.tokens or subject.tokens,
        dtype,
        master_weights=args.train and master and ITEM_BYTES[dtype] < 4,
        optimizer=args.optimizer or "adamw",
        lora=args.lora,
        bits=bits,
        compiled=args.serve and compiled,
        wishes=_wishes(args),
    )
    return Estimator(subject, job, machine)
