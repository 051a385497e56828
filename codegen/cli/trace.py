"""`python -m codegen trace`."""

import argparse
import json
from collections import Counter

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from codegen.cli.check import printable

_PIPED_WIDTH = 160


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN", help="the plan file")
    parser.add_argument("--decode", action="store_true", help="one cached token, instead of forward and backward")
    parser.add_argument("--json", action="store_true", help="print every rank's records as a JSON list")
    parser.add_argument("--model", help="the model, as freeze takes it (default: the one that the plan records)")
    parser.add_argument("--batch", type=int, metavar="N", help="sequences (default: as in the plan's example)")
    parser.add_argument("--tokens", type=int, metavar="N", help="tokens in each (default: as in the plan's example)")


def run(args: argparse.Namespace) -> int:
    from codegen.check.trace import fold, merges, trace

    traced = trace(args.plan, args.model, decode=args.decode, batch=args.batch, tokens=args.tokens)
    if args.json:
        print("[" + ",\n ".join(json.dumps(op.as_json()) for op in traced.ops) + "]")
        return 0

    inputs = ", ".join(f"{name} {list(shape)}" for name, shape in traced.inputs.items())
    print(printable(f"{'one cached token after' if args.decode else 'forward and backward of'} {inputs}"))
    merged = merges(traced.ops)
    numbers = (Column(title, justify="right") for title in ("round", "times", "bytes"))
    more = [Column("ranks", justify="right"), Column("buffers", overflow="fold")] if merged else []
    table = Table(Column("boundary", overflow="fold"), "kind", "name", *numbers, *more, box=None, pad_edge=False)
    for row in fold(traced.ops):
        size = " to ".join(f"{count:,}" for count in dict.fromkeys(row.bytes))
        cells = [row.boundaries, row.kind, row.name, row.round, row.times, size, row.ranks, row.buffers]
        table.add_row(*(Text(printable(str(cell))) for cell in cells[: len(table.columns)]))
    Console(highlight=False, width=None if Console().is_terminal else _PIPED_WIDTH).print(table)
    for merge in merged:
        sends = f"{_counted(merge.sends, 'send')} carrying {_counted(merge.payloads, 'payload')}"
        steps = f"{sends} in {_counted(merge.rounds, 'round')}, and {_counted(merge.writes, 'write')}"
        print(printable(f"each of {merge.boundaries}, over all ranks: {steps}"))
    calls, sent = Counter[int](), Counter[int]()
    for op in traced.ops:
        if op.kind == "comm" and op.name != "receive":
            calls[op.rank] += 1
            sent[op.rank] += op.bytes
    what = "collectives and sends" if merged else "collectives"
    print(f"per rank: {max(calls.values(), default=0):,} {what} on at most {max(sent.values(), default=0):,} bytes")
    return 0


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
