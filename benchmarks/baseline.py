"""Time this checkout against another commit in one interleaved run, on 2 ranks of one thread.

Each version has ranks of its own, and freezes, emits and installs with its own code. To see how far equal code
scatters, compare a clean checkout with HEAD.
"""

import argparse
import functools
import gc
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median, quantiles
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import llama, rounds
from benchmarks.contestants import Inputs, tp_mesh
from benchmarks.reporting import positive, print_table, save_json
from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[1]
# Python's overhead dominates the tiny model, whose runs are so short that they need more rounds.
_ROUNDS_FACTOR = {"llama": 1, "tiny": 10}


def export(commit: str, folder: Path) -> None:
    """The full tree, because `codegen/` holds symlinks to its neighbours."""
    archive = subprocess.run(["git", "archive", "--", commit], cwd=ROOT, capture_output=True, check=True).stdout
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def _codegen_modules() -> dict[str, ModuleType]:
    return {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "codegen"}


def _import_from(checkout: Path) -> Any:
    """This checkout's harness started the rank. It runs on, but imports no longer find it."""
    if "codegen.runtime" in sys.modules:
        raise RuntimeError("this checkout's runtime is loaded already, and may have patched torch")
    for name in _codegen_modules():
        del sys.modules[name]
    sys.path.insert(0, str(checkout))
    return importlib.import_module("codegen")


def _installed(name: str, checkout: Path, inputs: Inputs) -> Any:
    codegen, model, folder = _import_from(checkout), inputs.build(), inputs.folder / name
    if dist.get_rank() == 0:
        codegen.emit(codegen.freeze(model, tp=llama.RANKS), folder)
    dist.barrier()
    report = codegen.install(model, folder, tp_mesh())
    if "via shared_memory" not in str(report):
        raise RuntimeError(f"{name} does not use shared memory:\n{report}")
    for module in _codegen_modules().values():
        if not Path(module.__file__ or "").is_relative_to(checkout / "codegen"):
            raise RuntimeError(f"{name} uses {module.__file__}, which is not in {checkout}")
    gc.freeze()  # or the collection before each run would take far longer than the tiny model's work
    return model


def measure(checkouts: dict[str, Path], inputs: Inputs, count: int) -> rounds.Samples:
    contestants = {
        name: rounds.Contestant(name, functools.partial(_installed, name, checkout), tuple(WORKLOADS), processes=name)
        for name, checkout in checkouts.items()
    }
    expected = rounds.expected_of(inputs.build(), list(WORKLOADS))
    return rounds.measure(contestants, inputs, expected, 1e-4, count).samples


def cells(baseline: list[float], current: list[float]) -> list[str]:
    ratios = [ours / theirs for ours, theirs in zip(current, baseline, strict=True)]
    low, _, high = quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios * 3
    before, now = median(baseline), median(current)
    return [str(len(ratios)), f"{before:.2f}", f"{now:.2f}", f"{now / before:.3f}", f"{low:.3f} to {high:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=positive, default=21, help="the tiny model gets ten times as many")
    parser.add_argument("--models", nargs="+", choices=_ROUNDS_FACTOR, default=_ROUNDS_FACTOR)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        checkouts = {"baseline": Path(scratch, "checkout"), "current": ROOT}
        try:
            export(args.commit, checkouts["baseline"])
        except subprocess.CalledProcessError as error:
            parser.error(f"cannot export {args.commit}: {(error.stderr or b'tar failed').decode().strip()}")
        samples = {}
        for model in args.models:
            inputs = Inputs(Path(scratch, model), model, torch.float32)
            samples[model] = measure(checkouts, inputs, args.rounds * _ROUNDS_FACTOR[model])

    print(f"Median milliseconds at tp {llama.RANKS}. A ratio above 1 means that this checkout is slower.\n")
    header = ["model", "work", "rounds", args.commit, "this checkout", "ratio", "quartiles of the rounds' ratios"]
    rows = [
        [model, WORKLOADS[key].title, *cells(times["baseline"], times["current"])]
        for model, by_workload in samples.items()
        for key, times in by_workload.items()
    ]
    print_table(header, rows)
    if args.json:
        save_json({"commit": args.commit, "milliseconds": samples}, args.json)


if __name__ == "__main__":
    main()
