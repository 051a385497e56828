"""`python -m codegen freeze`."""

import argparse
import math
from pathlib import Path

import codegen
from codegen.plan import paths, save
from codegen.plan.contracts import resolve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face id, a folder with a config.json, or package.module:factory")
    for axis, what in (("tp", "tensor"), ("cp", "context"), ("ep", "expert")):
        parser.add_argument(f"--{axis}", type=int, default=1, metavar="N", help=f"{what}-parallel ranks")
    parser.add_argument("--sequence-parallel", action="store_true", help="shard activations along the sequence")
    parser.add_argument("--loss-parallel", action="store_true", help="keep the logits sharded")
    parser.add_argument("-o", "--output", type=Path, default=Path("plan.json"), help="default: plan.json")


def run(args: argparse.Namespace) -> int:
    options = {name: getattr(args, name) for name in ("tp", "cp", "ep", "sequence_parallel", "loss_parallel")}
    plan = codegen.freeze(args.model, **options)
    save(plan, args.output)

    tied = {second for _, second in plan.tied_pairs}
    shapes = plan.source.shapes.items()
    sizes = {name: math.prod(shape) for key, shape in shapes for name in paths.expand(key) if name not in tied}
    sites = resolve(plan).values()
    sharded = sum(sizes.get(paths.join(site.path, p.name), 0) for site in sites for p in site.parameters if p.sharded)
    print(
        f"wrote {args.output}: {len(sites)} boundaries, {sharded / max(1, sum(sizes.values())):.1%} of the weights sharded"
    )
    for pattern, reason in plan.replicated.items():
        print(f"  replicated {paths.shown(pattern)}: {reason}")
    return 0
