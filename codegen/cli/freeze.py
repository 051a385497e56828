"""`python -m codegen freeze`."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import codegen
from codegen.plan import paths, save
from codegen.plan.contracts import resolve
from codegen.plan.files import read_json
from codegen.plan.records import PARALLELISM


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face id, a folder with a config.json, or package.module:factory")
    for axis, what in PARALLELISM.items():
        parser.add_argument(f"--{axis}", type=int, default=1, metavar="N", help=f"{what}-parallel ranks")
    parser.add_argument("--sequence-parallel", action="store_true", help="shard activations along the sequence")
    parser.add_argument("--loss-parallel", action="store_true", help="keep the logits sharded")
    parser.add_argument("--cp-attention", metavar="KIND", help="all_gather, ulysses or ring; by default freeze chooses")
    parser.add_argument("--decode-merge", metavar="KIND", help="chain, tree, two_level or all")
    parser.add_argument(
        "--override",
        type=_override,
        action="append",
        default=[],
        metavar="PATTERN=WHAT",
        help="WHAT is `replicate`, a JSON object with keys of an entry or an injection, or @FILE holding one",
    )
    parser.add_argument("-o", "--output", type=Path, default=Path("plan.json"), help="default: plan.json")


def _override(text: str) -> tuple[str, Any]:
    pattern, _, what = text.partition("=")
    try:
        if what.startswith("@"):
            return pattern, read_json(Path(what[1:]))
        return pattern, what if what == "replicate" else json.loads(what)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text[:80]!r} is not PATTERN=replicate, =JSON or =@FILE: {error}") from None


def run(args: argparse.Namespace) -> int:
    names = *PARALLELISM, "sequence_parallel", "loss_parallel", "cp_attention", "decode_merge"
    options = {name: getattr(args, name) for name in names}
    plan = codegen.freeze(args.model, **options, overrides=dict(args.override))
    save(plan, args.output)

    tied = {second for _, second in plan.tied_pairs}
    shapes = plan.source.shapes.items()
    sizes = {name: math.prod(shape) for key, shape in shapes for name in paths.expand(key) if name not in tied}
    sites = resolve(plan).values()
    sharded = sum(sizes.get(paths.join(site.path, p.name), 0) for site in sites for p in site.parameters if p.sharded)
    share = sharded / max(1, sum(sizes.values()))
    print(f"wrote {args.output}: {len(sites)} boundaries, {share:.1%} of the weights sharded")
    for pattern, reason in plan.replicated.items():
        print(f"  replicated {paths.shown(pattern)}: {reason}")
    return 0
