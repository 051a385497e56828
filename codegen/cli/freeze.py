"""`python -m codegen freeze`."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import codegen
from codegen.api import freeze_again
from codegen.plan import Plan, load, paths, save
from codegen.plan.contracts import resolve
from codegen.plan.errors import PlanError
from codegen.plan.experts import is_offloaded
from codegen.plan.files import decisions_digest, read_json
from codegen.plan.findings import printable
from codegen.plan.records import PARALLELISM
from codegen.plan.stages import summaries


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = "a Hugging Face id, a folder with a config.json, or package.module:factory"
    parser.add_argument("model", nargs="?", help=names)
    parser.add_argument("--update", type=Path, metavar="PLAN", help="repeat this plan's freeze, with any changes given")
    parser.add_argument("--class", dest="model_class", metavar="NAME", help="the class, such as one with a task's head")
    for axis, what in PARALLELISM.items():
        parser.add_argument(f"--{axis}", type=int, metavar="N", help=f"{what}-parallel ranks")
    parser.add_argument("--stages", type=int, metavar="N", help="a multiple of --pp, for interleaved schedules")
    parser.add_argument("--split", dest="splits", action="append", metavar="MODULE", help="a stage begins with this")
    switch = argparse.BooleanOptionalAction
    parser.add_argument("--sequence-parallel", action=switch, help="shard activations along the sequence")
    parser.add_argument("--loss-parallel", action=switch, help="keep the logits sharded")
    parser.add_argument("--offload-experts", action=switch, help="keep a mixture's experts in host memory")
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
    parser.add_argument("-o", "--output", type=Path, help="default: the plan that is updated, or else plan.json")


def _override(text: str) -> tuple[str, Any]:
    pattern, _, what = text.partition("=")
    try:
        if what.startswith("@"):
            return pattern, read_json(Path(what[1:]))
        return pattern, what if what == "replicate" else json.loads(what)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text[:80]!r} is not PATTERN=replicate, =JSON or =@FILE: {error}") from None


def run(args: argparse.Namespace) -> int:
    switches = "sequence_parallel", "loss_parallel", "offload_experts"
    names = *PARALLELISM, *switches, "stages", "splits", "model", "model_class", "cp_attention", "decode_merge"
    options = {name: value for name in names if (value := getattr(args, name)) is not None}
    output = args.output or args.update or Path("plan.json")
    if args.update:
        earlier = load(args.update)
        if output.resolve() == args.update.resolve():
            _require_unedited(earlier, output)
        plan = freeze_again(earlier, args.update, dict(args.override), options)
    elif args.model:
        plan = codegen.freeze(**options, overrides=dict(args.override))
    else:
        raise PlanError("name a model, or a plan with --update")
    save(plan, output)

    tied = {second for _, second in plan.tied_pairs}
    shapes = plan.source.shapes.items()
    sizes = {name: math.prod(shape) for key, shape in shapes for name in paths.expand(key) if name not in tied}
    sites = resolve(plan).values()
    sharded = sum(sizes.get(paths.join(site.path, p.name), 0) for site in sites for p in site.parameters if p.sharded)
    summary = f"{len(sites)} boundaries, {sharded / max(1, sum(sizes.values())):.1%} of the weights sharded"
    if plan.stages:
        summary = f"{len(plan.stages)} stages" + f", {summary}" * bool(sites)
    if offloaded := sum(is_offloaded(site.contract.injection) for site in sites):
        summary += f", the experts of {offloaded} layer{'s' * (offloaded > 1)} offloaded"
    print(printable(f"wrote {output} for {plan.source.architecture}: {summary}"))
    for line in summaries(plan):
        print(printable(f"  {line}"))
    for pattern, reason in plan.replicated.items():
        print(printable(f"  replicated {paths.shown(pattern)}: {reason}"))
    return 0


def _require_unedited(plan: Plan, path: Path) -> None:
    if decisions_digest(plan) != (plan.frozen_with.decisions_digest if plan.frozen_with else plan.source.derived):
        options = "--override or, for stages, with --split" if plan.stages else "--override"
        raise PlanError(
            f"{path} has edits or overrides that it does not record as such, and freezing again would drop them. "
            f"Write the new plan to another file with -o, and give them with {options}"
        )
