"""`python -m codegen bench-bw`."""

import argparse
import json
import math
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import get_args

from codegen.bench import skew
from codegen.cli import bench_bw_report as report
from codegen.cli.terminal import progress_line
from codegen.plan.errors import PlanError
from codegen.plan.findings import printable
from codegen.runtime.transport.profile import files, hardware
from codegen.runtime.transport.profile.decisions import parse_size, size_text
from codegen.runtime.transport.profile.records import DType

_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}
_RANK_BYTES = 200 << 20  # a process that has imported torch
_BUFFERS = 4  # of the largest size on a rank, beside one for each rank's message


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--bytes", type=_size, default=16 << 20, metavar="SIZE", help="the largest message (default: 16MiB)")
    add("--reps", type=_count, default=3, metavar="N", help="passes, of which the best counts (default: 3)")
    add("--dtype", type=_dtype, choices=get_args(DType), default="float32", help="of all tensors (default: float32)")
    verdict = "on CUDA, say hybrid if the CPU streams experts more than RATIO times as fast as they are fetched"
    add("--threshold", type=_ratio, default=1.0, metavar="RATIO", help=f"{verdict} (default: 1)")
    add("-o", "--out", metavar="FILE", help=f"the profile (default: ${files.VARIABLE}, or else in the cache folder)")
    add("--dry-run", action="store_true", help="measure and print, but write nothing")
    add("--ranks", type=_count, metavar="N", help="local ranks to start, unless under torchrun (default: 2)")
    add("--device", choices=("cpu", "cuda"), help="(default: cuda where every rank sees a GPU)")
    add("--allow-debug-build", action="store_true", help="measure even under a debug build, a tracer or coverage")
    add("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    launched = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
    size = int(os.environ["WORLD_SIZE"]) if launched else args.ranks or 2
    if args.ranks not in (None, size):
        raise PlanError(f"--ranks is {args.ranks}, but torchrun started {size}")
    _check_memory(args.bytes, int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if launched else size, size)
    named = os.environ.get(files.VARIABLE) if args.out is None else args.out
    if named and os.path.basename(named) in ("", "."):  # a Path would drop this ending, and name a file
        raise PlanError(f"{named} is a folder; name a file, such as {Path(named, 'profile.json')}")
    out = files.default_path() if args.out is None else Path(os.path.expanduser(args.out))
    if not launched:  # under torchrun the ranks check together, so that none is left waiting
        if not args.allow_debug_build:
            skew.refuse(skew.skews())
        if not args.dry_run:
            files.check_updatable(out)
    prints = not launched or os.environ["RANK"] == "0"

    # It is drawn between measurements only, or it would compete with them.
    with progress_line("starting the ranks", animated=False, shown=prints) as progress:
        from codegen.bench import job as bench

        written, skews = None if args.dry_run else out, tuple(skew.skews())
        settings = bench.Settings(
            args.bytes, args.reps, args.dtype, args.threshold, args.device, written, args.allow_debug_build, skews
        )
        measured = (
            bench.under_torchrun(settings, progress) if launched else bench.on_local_ranks(settings, size, progress)
        )
    if not prints:
        return 0

    try:
        if written:
            files.update(out, measured.profile)
    finally:  # the figures are worth having even if the disk is full
        if args.json:
            print(json.dumps({"path": str(out), "dry_run": args.dry_run, **report.as_json(*measured)}, indent=2))
        else:
            report.show(*measured)
    lines = [f"wrote {out}" if written else f"dry run: nothing was written to {out}"]
    if written and out.resolve() != files.default_path().resolve():
        lines.append(f"install reads it with {files.VARIABLE}={shlex.quote(str(out.resolve()))}")
    print(*map(printable, lines), sep="\n", file=sys.stderr if args.json else sys.stdout)
    return 0


def _check_memory(largest: int, local_ranks: int, size: int) -> None:
    if local_ranks * (_RANK_BYTES + largest * (_BUFFERS + size)) > (memory := hardware.memory_bytes()):
        raise PlanError(
            f"{local_ranks} ranks with messages of {size_text(largest)} need more than this host's "
            f"{size_text(memory)} of memory; lower --bytes or --ranks"
        )


def _size(text: str) -> int:
    if (size := parse_size(text)) is None:
        raise argparse.ArgumentTypeError(f"expected a size such as 1048576 or 16MiB, not {text!r}")
    if size < 1 << 20:
        raise argparse.ArgumentTypeError(f"must be at least 1 MiB (1048576), not {text}")
    return size


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of at least 1, not {text!r}")
    return int(text)


def _ratio(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")


def _dtype(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)
