"""Estimates, not measurements: a model shaped like Llama 405B on 8 to 512 ranks, from `trace` and a profile.

Models of 1 and 2 layers are traced. All layers are equal, so their difference gives the time at full depth.
"""

import argparse
import functools
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

import codegen
from benchmarks import scale
from benchmarks.reporting import positive, print_table, save_json
from codegen.check.estimate import closest_run, read_runs
from codegen.check.trace import trace
from codegen.plan import Plan
from codegen.plan.errors import CodegenError
from codegen.runtime.transport.profile import files
from codegen.runtime.transport.profile.records import Run

RANKS = (8, 16, 32, 64, 128, 256, 512)
STEPS = {"train": "training step", "decode": "cached token"}


@functools.cache
def frozen(config: str, layers: int, tp: int, cp: int) -> Plan:
    """Freezing takes about a second for each tp rank, and plans for a larger cp differ only in that number."""
    if cp > 2:
        plan = frozen(config, layers, tp, 2)
        return attrs.evolve(plan, parallel_dims=attrs.evolve(plan.parallel_dims, cp_size=cp))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(json.loads(config) | {"num_hidden_layers": layers}))
        return codegen.freeze(folder, tp=tp, cp=cp)


def estimates(config: dict[str, Any], ranks: int, tp: int, tokens: int, runs: Sequence[Run]) -> dict[str, Any]:
    shallow: dict[str, list[dict[str, float]]] = {step: [] for step in STEPS}
    for layers in (1, 2):
        plan = frozen(json.dumps(config), layers, tp, ranks // tp)
        for step, found in shallow.items():
            estimate = trace(plan, decode=step == "decode", batch=1, tokens=tokens, runs=runs).estimate
            assert estimate is not None
            found.append(estimate.as_json()["estimated_seconds"])
    deep = {
        step: {part: one[part] + (scale.LAYERS - 1) * (two[part] - one[part]) for part in one if one[part] is not None}
        for step, (one, two) in shallow.items()
    }
    return {"ranks": ranks, "tp": tp, "cp": ranks // tp, **deep}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", nargs="?", type=Path, default=files.default_path(), help="bench-bw's file")
    parser.add_argument("--transport", help="which of the profile's (default: shared memory, if there)")
    parser.add_argument("--dtype", default="float32", help="the model's, which the profile must have")
    parser.add_argument("--ranks", type=int, nargs="+", choices=RANKS, default=RANKS)
    parser.add_argument("--tp", type=int, choices=RANKS[:5], default=8, help="the largest; cp takes the other ranks")
    parser.add_argument("--tokens", type=positive, default=4096, help="of the training step, and in the cache")
    parser.add_argument("--tiny", action="store_true", help="a smoke test, whose figures mean nothing")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the estimates")
    args = parser.parse_args()
    config = scale.CONFIG | (scale.TINY if args.tiny else {}) | {"dtype": args.dtype}

    rows = []
    try:
        run = closest_run(read_runs(args.profile, args.transport), args.dtype, max(args.ranks))
        for ranks in args.ranks:
            print(f"tracing {ranks} ranks", file=sys.stderr)
            rows.append(estimates(config, ranks, min(ranks, args.tp), args.tokens, [run]))
    except CodegenError as error:
        parser.error(str(error))

    model = (
        f"{'a tiny model' if args.tiny else 'Llama 405B'} in {args.dtype}, {scale.LAYERS} layers scaled up from 1 and 2"
    )
    setting = f"{model}, {args.tokens} tokens; extrapolated from {run.transport} with {run.setup}"
    print(f"Estimated seconds, not measured: {setting}.\n")
    parts = ("total", "compute", "communication")
    header = ["ranks", "tp x cp", *(name for title in STEPS.values() for name in (title, *parts[1:]))]
    cells = [[f"{row[step][part]:.4g}" for step in STEPS for part in parts] for row in rows]
    names = [[str(row["ranks"]), f"{row['tp']} x {row['cp']}"] for row in rows]
    print_table(header, [[*name, *figures] for name, figures in zip(names, cells, strict=True)])
    if args.json:
        save_json({"setting": setting, "estimated_seconds": rows}, args.json)


if __name__ == "__main__":
    main()
