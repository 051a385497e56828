"""`python -m codegen verify`."""

import argparse
import json
import math

import attrs

from codegen.cli.terminal import progress_line
from codegen.plan.errors import PlanError
from codegen.plan.findings import printable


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
    with progress_line("loading torch") as progress:
        from codegen.check.verify import verify

        memory = math.inf if args.full_size else args.memory
        report = verify(args.plan, args.model, memory_gib=memory, device=args.device, progress=progress)
    if args.json:
        print(json.dumps({"ok": report.ok, **attrs.asdict(report)}, indent=2))
    else:
        print(*map(printable, report.lines()), sep="\n")
    return 0 if report.ok else 1
