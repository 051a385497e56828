"""Time codegen beside its peers and the no-communication limit, on 2 ranks of one thread."""

import argparse
import gc
import json
import os
import platform
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stdout
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers.utils.logging import disable_progress_bar

import codegen
from benchmarks import llama
from benchmarks.contestants import CONTESTANTS, Inputs
from benchmarks.reporting import positive, print_table, verdict
from benchmarks.workloads import WORKLOADS
from codegen.runtime.launch import LocalRanks

Samples = dict[str, dict[str, list[float]]]  # workload -> contestant -> milliseconds of each round

# The workload, whose time is divided by whose, the bound, and whether it is a lower bound.
TARGETS = (
    ("decode", "transformers", "codegen", 2.5, True),
    ("decode", "codegen", "deepspeed", 1.0, False),
    ("prefill", "codegen", "limit", 1.15, False),
    ("train", "codegen", "limit", 1.10, False),
)
_TOLERANCE = 1e-4  # of the largest value

_models: dict[str, Any] = {}  # filled on the ranks


def enter(name: str, inputs: Inputs) -> None:
    torch.set_num_threads(1)
    disable_progress_bar()
    _models[name] = CONTESTANTS[name].build(inputs)


def run_once(name: str, workload: str, expected: dict[str, torch.Tensor] | None = None) -> float:
    """This rank's milliseconds."""
    model, work = _models[name], WORKLOADS[workload]
    if model is None:
        dist.barrier()
        return 0.0
    ids = llama.token_ids(model.train(work.trains), work.length)
    gc.collect()
    dist.barrier()
    start = time.perf_counter()
    outputs = work.run(model, ids)
    elapsed = time.perf_counter() - start
    model.zero_grad()
    for key, want in (expected or {}).items():
        got = outputs[key]
        got = got.full_tensor() if isinstance(got, DTensor) else got
        slack = _TOLERANCE * want.abs().max().item() if want.is_floating_point() else 0
        torch.testing.assert_close(got, want, rtol=0, atol=slack, msg=f"{name} disagrees with one process on {key}")
    return 1000 * elapsed


def write_inputs(inputs: Inputs, workloads: list[str]) -> dict[str, dict[str, torch.Tensor]]:
    """Fill the folder, and return what one process computes."""
    disable_progress_bar()
    model = llama.build(inputs.tiny)
    with redirect_stdout(sys.stderr):  # keep other libraries' logs out of the table
        model.save_pretrained(inputs.folder)
    codegen.emit(codegen.freeze(model, tp=llama.RANKS), inputs.folder / "generated")
    return {key: WORKLOADS[key].run(model, llama.token_ids(model, WORKLOADS[key].length)) for key in workloads}


def measure(names: list[str], workloads: list[str], rounds: int, tiny: bool) -> Samples:
    samples: Samples = {
        key: {name: [] for name in names if CONTESTANTS[name].trains or not WORKLOADS[key].trains} for key in workloads
    }
    with ExitStack() as stack:
        inputs = Inputs(Path(stack.enter_context(tempfile.TemporaryDirectory())), tiny)
        expected = write_inputs(inputs, workloads)
        # An idle pool sleeps on a pipe, and takes no time from the other.
        pools = {own: stack.enter_context(LocalRanks(llama.RANKS, timeout=900)) for own in (False, True)}
        ranks = {name: pools[CONTESTANTS[name].own_processes] for name in names}
        for name in names:
            print(f"building and checking {name}", file=sys.stderr)
            ranks[name].run(enter, name, inputs)
            for key in workloads:
                if name in samples[key]:
                    ranks[name].run(run_once, name, key, expected[key] if CONTESTANTS[name].same_model else None)
        for turn in range(rounds + 1):
            print(f"round {turn} of {rounds}" if turn else "warming up", file=sys.stderr)
            for key, times in samples.items():
                order, first = list(times), turn % len(times)
                for name in order[first:] + order[:first]:
                    slowest = max(ranks[name].run(run_once, name, key))
                    if turn:
                        times[name].append(slowest)
    return samples


def cell(times: dict[str, list[float]], name: str) -> str:
    if name not in times:
        return "not run"
    middle, own = median(times[name]), times[name]
    return f"{middle / median(times['limit']):.2f} ({middle:.0f} ms; {min(own):.0f} to {max(own):.0f})"


def verdicts(samples: Samples) -> Iterator[str]:
    for workload, above, below, bound, at_least in TARGETS:
        times, what = samples.get(workload, {}), f"{workload} time, {above} / {below}"
        if above in times and below in times:
            yield verdict(what, median(times[above]) / median(times[below]), bound, at_least=at_least)
        else:
            yield f"- not run: {what}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=CONTESTANTS, help="the limit always runs")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--tiny", action="store_true", help="a smoke test, whose figures mean nothing")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample")
    args = parser.parse_args()
    names = [name for name in CONTESTANTS if name == "limit" or name in args.only]
    if "deepspeed" in names and not find_spec("deepspeed"):
        parser.error("DeepSpeed is missing: run `make bench`, or leave it out with --only")

    samples = measure(names, [key for key in WORKLOADS if key in args.workloads], args.rounds, args.tiny)
    versions = [f"{name} {version(name)}" for name in ("torch", "transformers", *{"deepspeed"} & set(names))]
    setting = f"{'tiny model, ' * args.tiny}{os.cpu_count()} {platform.machine()} cores, {', '.join(versions)}"
    print(f"Multiples of the limit (median; range) over {args.rounds} interleaved rounds; {setting}.\n")
    rows = [[CONTESTANTS[name].title, *(cell(times, name) for times in samples.values())] for name in names]
    print_table(["", *(WORKLOADS[key].title for key in samples)], rows)
    print(*verdicts(samples), sep="\n")
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps({"setting": setting, "milliseconds": samples}, indent=2) + "\n")


if __name__ == "__main__":
    main()
