"""Memory per rank: the peak of a training step, and what install releases. Needs Linux."""

import argparse
import gc
import math
import mmap
import sys
import tempfile
from itertools import accumulate
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

import codegen
from benchmarks import llama
from benchmarks.contestants import tp_mesh
from benchmarks.reporting import positive, print_table
from benchmarks.workloads import WORKLOADS
from codegen.harness.ranks import LocalRanks

LAYOUTS = {
    "tp": (False, False),
    "tp+sequence_parallel": (True, False),
    "tp+loss_parallel": (False, True),
    "tp+both": (True, True),
}


def resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def measure(generated: Path | None, length: int, tiny: bool) -> tuple[float, dict[str, int]]:
    """This rank's loss, and its figures in bytes."""
    model = llama.build(tiny).train()
    before = resident_bytes()
    if generated:
        codegen.install(model, generated, tp_mesh())
    after = resident_bytes()

    # The profiler sees each allocation and release of tensor memory, those inside an operator too.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        outputs = WORKLOADS["train"].run(model, llama.token_ids(model, length))
    events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return outputs["loss"].item(), {
        "peak above the weights": max(accumulate(event.nbytes() for event in events)),
        "weights": sum(parameter.untyped_storage().nbytes() for parameter in model.parameters()),
        "resident before install": before,
        "resident after install": after,
    }


def in_fresh_ranks(generated: Path | None, length: int, tiny: bool) -> tuple[float, dict[str, int]]:
    """The loss, and each figure of the rank where it is largest."""
    with LocalRanks(llama.RANKS if generated else 1, timeout=900) as ranks:
        losses, figures = zip(*ranks.run(measure, generated, length, tiny), strict=True)
    return losses[0], {key: max(own[key] for own in figures) for key in figures[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=positive, default=2048, help="tokens in the step")
    parser.add_argument("--only", nargs="+", choices=LAYOUTS, default=LAYOUTS, help="one process always runs")
    parser.add_argument("--tiny", action="store_true", help="a smoke test, whose figures mean nothing")
    args = parser.parse_args()

    expected, single = in_fresh_ranks(None, args.length, args.tiny)
    results = {"one process": single}
    with torch.device("meta"):
        model = llama.build(args.tiny)
    for name in args.only:
        print(f"measuring {name}", file=sys.stderr)
        sequence_parallel, loss_parallel = LAYOUTS[name]
        plan = codegen.freeze(model, tp=llama.RANKS, sequence_parallel=sequence_parallel, loss_parallel=loss_parallel)
        with tempfile.TemporaryDirectory() as folder:
            loss, results[name] = in_fresh_ranks(codegen.emit(plan, Path(folder, "generated")), args.length, args.tiny)
        if not math.isclose(loss, expected, rel_tol=1e-5):
            raise SystemExit(f"{name} gives the loss {loss}, and one process gives {expected}")

    print(
        f"Multiples of one process, per rank of {llama.RANKS}, for a step of {args.length} tokens. "
        "The peak counts live tensors, gradients included, and not the transport's fixed buffers.\n"
    )
    rows = [
        [name, *(f"{size / single[key]:.2f} ({size / 1e6:.0f} MB)" for key, size in figures.items())]
        for name, figures in results.items()
    ]
    print_table(["", *single], rows)


if __name__ == "__main__":
    main()
