"""The time of `from_pretrained` in a new process: with a generated folder, and without one at first and again."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import codegen
from benchmarks import llama
from benchmarks.reporting import print_table
from codegen.harness.ranks import LocalRanks


def measure(name: str, folder: Path | None, cache: Path) -> float:
    os.environ["XDG_CACHE_HOME"] = str(cache)
    mesh = init_device_mesh("cpu", (llama.RANKS,), mesh_dim_names=("tp",))
    dist.barrier()
    start = time.perf_counter()
    codegen.from_pretrained(name, folder, mesh)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tiny", action="store_true", help="a smoke test, whose figures mean nothing")
    args = parser.parse_args()

    seconds: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        llama.build(args.tiny).save_pretrained(name := f"{scratch}/model")
        generated = codegen.emit(codegen.freeze(name, tp=llama.RANKS), f"{scratch}/generated")
        for turn in range(args.rounds):
            for way, folder in {"with a folder": generated, "first start": None, "second start": None}.items():
                with LocalRanks(llama.RANKS, timeout=900) as ranks:
                    seconds.setdefault(way, []).append(max(ranks.run(measure, name, folder, Path(scratch, str(turn)))))
    print_table(["", "median seconds"], [[way, f"{statistics.median(each):.2f}"] for way, each in seconds.items()])


if __name__ == "__main__":
    main()
