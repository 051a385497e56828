"""Run every architecture in tests/data/configs on real ranks, and write the table of docs/models.md."""

import argparse
import sys
import tempfile
from pathlib import Path

from equality import check_architecture
from folders import CONFIGS

from codegen.frontend.tensor.blocks import GATHERED
from codegen.harness.ranks import LocalRanks, RankFailure

_HEADER = """\
# Supported models

Freeze derives a plan from what a model computes, not from a list of known classes. This page lists the transformers
architectures that have been tested, and others may work too. To test your own, run [`verify`](verify.md) on its plan.

`make models` writes this page. It builds each architecture at a tiny size with perturbed weights, runs it on {size}
tensor-parallel ranks, and compares it with one process. The comparison covers the outputs, every gradient,
`generate()`, attention weights, hidden states and router logits.

{right} of {total} architectures match one process. In {sharded} of those, no rank holds more than 70% of the
parameters.

In the table, the share is the largest fraction of the parameters that one rank holds. A dash under `generate` means
that the tiny model cannot generate in one process either.

| Architecture | Matches | Share | `generate` | Why some blocks are replicated |
|---|---|---|---|---|
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(folder.name for folder in CONFIGS.iterdir()))
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--sequence-parallel", action="store_true")
    parser.add_argument("--write", type=Path, help="the page to write")
    args = parser.parse_args()
    options = {"sequence_parallel": True, "lengths": (1, 3)} if args.sequence_parallel else {}

    rows, shares = [], []
    with LocalRanks(args.tp, timeout=300) as ranks, tempfile.TemporaryDirectory() as folder:
        for name in args.names:
            try:
                results = ranks.run(check_architecture, name, Path(folder, name), **options)
            except RankFailure as failure:
                rows.append(f"| {name} | no | | | {failure.cause[:200]} |")
            else:
                shares.append(max(result["share"] for result in results))
                reasons = results[0]["plan"].replicated.values()
                told = {why.removeprefix(GATHERED) for why in reasons if why.startswith((GATHERED, "it keeps"))}
                generates = "yes" if results[0]["generates"] else "-"
                rows.append(f"| {name} | yes | {shares[-1]:.2f} | {generates} | {'; '.join(sorted(told))} |")
            print(rows[-1], flush=True)
    counts = {"right": len(shares), "total": len(rows), "sharded": sum(share <= 0.7 for share in shares)}
    print(counts)
    if args.write:
        args.write.write_text(_HEADER.format(size=args.tp, **counts) + "\n".join(rows) + "\n")
    return len(shares) < len(rows)


if __name__ == "__main__":
    sys.exit(main())
