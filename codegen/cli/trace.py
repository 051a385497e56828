"""`python -m codegen trace`."""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from rich.table import Column, Table

from codegen.cli.terminal import console
from codegen.plan.errors import PlanError
from codegen.plan.findings import printable

if TYPE_CHECKING:
    from codegen.check.estimate import Estimate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN", help="the plan file")
    parser.add_argument("--decode", action="store_true", help="one cached token, instead of forward and backward")
    parser.add_argument("--json", action="store_true", help="print every rank's records as a JSON list")
    parser.add_argument("--model", help="the model, as freeze takes it (default: the one that the plan records)")
    parser.add_argument("--batch", type=int, metavar="N", help="sequences (default: as in the plan's example)")
    parser.add_argument("--tokens", type=int, metavar="N", help="tokens in each (default: as in the plan's example)")
    parser.add_argument("--profile", type=Path, metavar="FILE", help="estimate the step's time from bench-bw's profile")
    parser.add_argument("--transport", metavar="NAME", help="which of the profile's (default: shared memory, if there)")


def run(args: argparse.Namespace) -> int:
    from codegen.check.estimate import read_runs
    from codegen.check.trace import fold, merges, trace

    if args.transport and not args.profile:
        raise PlanError("--transport chooses among a profile's measurements, so it needs --profile")
    runs = read_runs(args.profile.expanduser(), args.transport) if args.profile else ()
    traced = trace(args.plan, args.model, decode=args.decode, batch=args.batch, tokens=args.tokens, runs=runs)
    if args.json:
        ops = "[" + ",\n ".join(json.dumps(op.as_json()) for op in traced.ops) + "]"
        print(f'{{"estimate": {json.dumps(traced.estimate.as_json())},\n "ops": {ops}}}' if traced.estimate else ops)
        return 0

    inputs = ", ".join(f"{name} {list(shape)}" for name, shape in traced.inputs.items())
    print(printable(f"{'one cached token after' if args.decode else 'forward and backward of'} {inputs}"))
    if traced.alone:
        print("only the first rank is traced")
    merged = merges(traced.ops)
    numbers = (Column(title, justify="right") for title in ("round", "times", "bytes"))
    has_sends = any(op.name == "send" for op in traced.ops)
    more = [Column("ranks", justify="right")] * bool(has_sends or merged) + [Column("buffers", overflow="fold")] * bool(
        merged
    )
    table = Table(Column("boundary", overflow="fold"), "kind", "name", *numbers, *more, box=None, pad_edge=False)
    for row in fold(traced.ops):
        size = " to ".join(f"{count:,}" for count in dict.fromkeys(row.bytes))
        cells = [row.boundaries, row.kind, row.name, row.round, row.times, size, row.ranks, row.buffers]
        table.add_row(*(printable(str(cell)) for cell in cells[: len(table.columns)]))
    console().print(table)
    for merge in () if traced.alone else merged:
        sends = f"{_counted(merge.sends, 'send')} carrying {_counted(merge.payloads, 'payload')}"
        steps = f"{sends} in {_counted(merge.rounds, 'round')}, and {_counted(merge.writes, 'write')}"
        print(printable(f"each of {merge.boundaries}, over all ranks: {steps}"))
    calls, sent = Counter[int](), Counter[int]()
    for op in traced.ops:
        if op.kind == "comm" and op.name != "receive":
            calls[op.rank] += 1
            sent[op.rank] += op.bytes
    what = "collectives and sends" if has_sends else "collectives"
    print(f"per rank: {max(calls.values(), default=0):,} {what} on at most {max(sent.values(), default=0):,} bytes")
    fetched = Counter[int]()
    for op in (op for op in traced.ops if op.name == "fetch"):
        fetched[op.rank] += op.bytes
    if fetched:
        print(f"per rank: at most {max(fetched.values()):,} bytes of experts are fetched, with no profile and no cache")
    if traced.estimate:
        _print_estimate(traced.estimate)
    return 0


def _print_estimate(estimate: "Estimate") -> None:
    def shown(seconds: float | None) -> str:
        if seconds is None:
            return "-"
        return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"

    run = estimate.run
    parts = {"matmuls": estimate.matmuls, "other operators": estimate.other_operators, "dispatch": estimate.dispatch}
    print(f"\nestimated time, not measured: {shown(estimate.total)}")
    print(f"  communication {shown(estimate.communication)}")
    print(f"  compute {shown(estimate.compute)} ({', '.join(f'{name} {shown(it)}' for name, it in parts.items())})")
    print(printable(f"  from {run.dtype} via {run.transport}, measured with {run.setup}"))
    if sizes := " and ".join(map(str, estimate.extrapolated_to)):
        print(f"  extrapolated to groups of {sizes}, as if every rank kept the measured link and compute to itself")
    if run.skewed_by:
        print(printable(f"  the profile is skewed by {', '.join(run.skewed_by)}"))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
