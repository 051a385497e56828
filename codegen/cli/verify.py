"""`python -m codegen verify`."""

import argparse
import json
import math

import attrs
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from codegen.cli.check import printable
from codegen.plan.errors import PlanError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN", help="the plan file")
    parser.add_argument("--model", help="the model, as freeze takes it (default: the one that the plan records)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--memory", type=float, default=4.0, metavar="GIB", help="shrink above this need (default: 4)")
    size.add_argument("--full-size", action="store_true", help="never shrink the model")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="cuda needs a GPU for each rank")


def run(args: argparse.Namespace) -> int:
    if not args.memory > 0:
        raise PlanError(f"--memory must be above 0, not {args.memory:g}")
    console = Console(stderr=True)
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as display:
        task = display.add_task("loading torch", total=None)
        from codegen.check.verify import verify

        report = verify(
            args.plan,
            args.model,
            memory_gib=math.inf if args.full_size else args.memory,
            device=args.device,
            progress=lambda doing: display.update(task, description=printable(doing)),
        )
    if args.json:
        print(json.dumps({"ok": report.ok, **attrs.asdict(report)}, indent=2))
    else:
        print(*map(printable, report.lines()), sep="\n")
    return 0 if report.ok else 1
