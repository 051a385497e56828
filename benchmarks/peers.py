"""Time codegen beside its peers and the no-communication limit, on 2 ranks of one thread."""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import torch
from transformers.utils.logging import disable_progress_bar

import codegen
from benchmarks import llama, rounds
from benchmarks.contestants import CONTESTANTS, Inputs
from benchmarks.llama_cpp import SERVER
from benchmarks.reporting import positive, print_table, save_json, verdict
from benchmarks.workloads import WITH_LONG_DECODE, WORKLOADS
from codegen.runtime.transport.profile.hardware import processor

# The workload, whose time is divided by whose, the bound, and whether it is a lower bound.
TARGETS = (
    ("decode", "transformers", "codegen", 2.5, True),
    ("decode", "codegen", "deepspeed", 1.0, False),
    ("decode", "deepspeed", "codegen-compiled", 1.5, True),
    ("decode", "deepspeed-compiled", "codegen-compiled", 1.5, True),
    ("decode", "llama.cpp", "codegen-compiled", 1.35, True),
    ("long_decode", "llama.cpp", "codegen-compiled", 1.35, True),
    ("decode", "transformers", "codegen-gloo", 1.4, True),
    ("prefill", "codegen", "limit", 1.15, False),
    ("prefill", "codegen", "deepspeed", 1.0, False),
    ("train", "codegen", "limit", 1.10, False),
    ("train", "codegen-loss", "limit", 1.05, False),
    ("train", "transformers", "codegen", 1.5, True),
)
_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.1}  # of the largest value


def write_inputs(inputs: Inputs, workloads: list[str]) -> rounds.Expected:
    """Fill the folder, and return what one process computes."""
    disable_progress_bar()
    model = inputs.build()
    with redirect_stdout(sys.stderr):  # keep other libraries' logs out of the table
        model.save_pretrained(inputs.folder)
    codegen.emit(codegen.freeze(model, tp=llama.RANKS), inputs.folder / "generated")
    codegen.emit(codegen.freeze(model, tp=llama.RANKS, loss_parallel=True), inputs.folder / "loss")
    return rounds.expected_of(model, workloads)


def cell(times: dict[str, list[float]], name: str) -> str:
    if name not in times:
        return "-"
    middle, own = median(times[name]), times[name]
    return f"{middle / median(times['limit']):.2f} ({middle:.0f} ms; {min(own):.0f} to {max(own):.0f})"


def verdicts(samples: rounds.Samples) -> Iterator[str]:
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
    parser.add_argument("--workloads", nargs="+", choices=WITH_LONG_DECODE, default=WITH_LONG_DECODE)
    parser.add_argument("--model", choices=("llama", "smollm2", "tiny"), default="llama", help="tiny is a smoke test")
    parser.add_argument("--dtype", choices=_TOLERANCES, default="float32")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample")
    args = parser.parse_args()
    contestants = {name: entry for name, entry in CONTESTANTS.items() if name == "limit" or name in args.only}
    deepspeed = any(name.startswith("deepspeed") for name in contestants)
    if deepspeed and not find_spec("deepspeed"):
        parser.error("DeepSpeed is missing: run `make bench`, or leave it out with --only")
    if "llama.cpp" in contestants and not (shutil.which(SERVER) and find_spec("gguf")):
        parser.error(f"llama.cpp needs {SERVER} on PATH (see docs/benchmarks.md); or leave it out with --only")

    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(Path(folder), args.model, getattr(torch, args.dtype))
        expected = write_inputs(inputs, [key for key in WORKLOADS if key in args.workloads])
        results = rounds.measure(contestants, inputs, expected, _TOLERANCES[args.dtype], args.rounds)
    samples = results.samples
    versions = [f"{name} {version(name)}" for name in ["torch", "transformers"] + ["deepspeed"] * deepspeed]
    setting = f"{args.model}, {args.dtype}, {processor()}, {', '.join(versions)}"
    print(f"Multiples of the limit (median; range) over {args.rounds} interleaved rounds; {setting}.\n")
    rows = [[entry.title, *(cell(times, name) for times in samples.values())] for name, entry in contestants.items()]
    print_table(["", *(WORKLOADS[key].title for key in samples)], rows)
    for name, seconds in results.first_calls.items():
        if name.endswith("compiled"):
            print(f"- {name}: the first calls took {seconds:.0f} s")
    for name, cause in results.failures.items():
        print(f"- {name} fails: {cause}")
    if (args.model, args.dtype) == ("llama", "float32"):
        print(*verdicts(samples), sep="\n")
    if args.json:
        about = {"model": args.model, "dtype": args.dtype, "setting": setting, "failures": results.failures}
        save_json({**about, "first_calls_seconds": results.first_calls, "milliseconds": samples}, args.json)


if __name__ == "__main__":
    main()
