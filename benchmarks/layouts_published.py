"""Compare the step times of `layouts` with runs on GPUs, and time its search on large models. Needs no GPU."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import attrs

from benchmarks.layouts import estimator_for
from benchmarks.layouts_cases import config_of
from benchmarks.reporting import print_table, save_json, verdict
from codegen.check.layouts.search import search

Config = dict[str, Any]
LLAMA_8B = config_of("llama", 4096, 32, 32, 8, intermediate_size=14336, vocab_size=128256)
LLAMA_70B = config_of("llama", 8192, 80, 64, 8, intermediate_size=28672, vocab_size=128256)
LLAMA_405B = config_of("llama", 16384, 126, 128, 8, intermediate_size=53248, vocab_size=128256)


@attrs.frozen
class Run:
    """`options` are those of `layouts`. `work` is what a GPU does in a step, in the unit of the source's rate."""

    source: str
    name: str
    config: Config
    options: str
    seconds: float
    work: float = 1.0
    peak_bytes: float | None = None


def _torchtitan(ranks: int, tokens_a_second: float) -> Run:
    layout = f"--train --ranks {ranks} --batch {2 * ranks} --tokens 8192 --dp {ranks} --fsdp --micro-batch 2"
    options = f"{layout} --checkpointing selective --memory 96 --memory-bandwidth 2400"
    return Run("torchtitan", f"Llama 8B, dp {ranks}", LLAMA_8B, options, 2 * 8192 / tokens_a_second)


def _llama_3(dp: int, cp: int, tokens: int, tflops: float) -> Run:
    """The report does not say how it counts. This takes 6 FLOPs for each weight of a matmul, and causal attention."""
    ranks, batch, layer = 128 * dp * cp, 2**24 // tokens, 16384 * (2 * 16384 + 2 * 1024 + 3 * 53248)
    flops = 6 * (126 * (layer + 16384 * tokens) + 16384 * 128256) * 2**24 / ranks
    layout = f"--train --ranks {ranks} --batch {batch} --tokens {tokens} --tp 8 --pp 16 --dp {dp} --cp {cp} --fsdp"
    options = f"{layout} --sequence-parallel --loss-parallel --stages 128 --micro-batch 1 --checkpointing none"
    return Run("Llama 3", f"405B, dp {dp}, cp {cp}", LLAMA_405B, options, flops / tflops / 1e12, flops)


def _megatron(name: str, sizes: tuple[int, int, int], pp: int, batch: int, rest: str, seconds: float) -> Run:
    shape = dict(zip(("n_embd", "n_layer", "n_head"), sizes, strict=True))
    config = {"model_type": "gpt2", **shape, "n_positions": 2048, "vocab_size": 51200}
    layout = f"--train --hardware a100 --ranks {8 * pp} --batch {batch} --tokens 2048 --tp 8 --pp {pp} --loss-parallel"
    return Run("Megatron-LM", name, config | {"activation_function": "gelu"}, f"{layout} {rest}", seconds, batch / pp)


def _one_card(name: str, config: Config, options: str, seconds: float, peak_bytes: float | None = None) -> Run:
    """Plain transformers models in bfloat16, timed for this project with torch 2.11. Training had no optimizer."""
    training = " --no-master-weights --optimizer sgd --checkpointing none" * ("--train" in options)
    return Run("one H200", name, config, f"--hardware h200 --ranks 1 {options}{training}", seconds, 1.0, peak_bytes)


def _share(ranks: int) -> Config:
    widths = "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size"
    return LLAMA_8B | {name: LLAMA_8B[name] // ranks for name in widths}


_FULL, _SHARDED = "--no-sequence-parallel --checkpointing full", "--sequence-parallel --checkpointing none"
_EXPERTS = {"head_dim": 128, "moe_intermediate_size": 768, "num_experts": 32, "num_experts_per_tok": 2}
_MIXTURE = config_of("qwen3_moe", 2048, 4, 32, 4, **_EXPERTS, vocab_size=1024)
_SHALLOW = LLAMA_8B | {"num_hidden_layers": 2, "vocab_size": 1024}
# The first three rows are the targets. The other published rows were recalled, and not checked against their papers.
RUNS = (
    _torchtitan(8, 5762),
    _torchtitan(128, 5605),
    _llama_3(64, 1, 8192, 430),
    _llama_3(128, 1, 8192, 400),
    _llama_3(8, 16, 131072, 380),
    _megatron("22B, full checkpointing", (6144, 48, 64), 1, 4, f"--micro-batch 4 {_FULL}", 1.42),
    _megatron("22B, sequence parallel", (6144, 48, 64), 1, 4, f"--micro-batch 4 {_SHARDED}", 1.10),
    _megatron("175B, full checkpointing", (12288, 96, 96), 8, 64, f"--micro-batch 1 --stages 24 {_FULL}", 18.13),
    _megatron("175B, sequence parallel", (12288, 96, 96), 8, 64, f"--micro-batch 1 --stages 24 {_SHARDED}", 13.75),
    _one_card("half of 8B, 8 layers", _share(2) | {"num_hidden_layers": 8}, "--train --tokens 4096", 0.0658, 10.5e9),
    _one_card("8B, 2 layers, 32,768 tokens", _SHALLOW, "--train --tokens 32768", 0.280, 17.6e9),
    _one_card("a mixture, 4 layers", _MIXTURE, "--train --tokens 4096", 0.0262),
    _one_card("half of 8B, an eager token", _share(2), "--serve --tokens 116 --no-compiled", 0.0282),
    _one_card("half of 8B, a compiled token", _share(2), "--serve --tokens 116", 0.0056),
    _one_card("an eighth of 8B, a compiled token", _share(8), "--serve --tokens 116", 0.0038),
)
# A name, a model, its ranks, and the seconds that an answer may take.
SEARCHES = (("70B on 16", LLAMA_70B, 16, 60), ("405B on 1,024", LLAMA_405B, 1024, 180))


def _saved(config: Config, parent: str) -> str:
    folder = tempfile.mkdtemp(dir=parent)
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def compared(run: Run, parent: str) -> dict[str, Any]:
    best = search(estimator_for([_saved(run.config, parent), *run.options.split()])).candidates[0]
    seconds = best.step_seconds - best.seconds.get("optimizer", 0.0) * (run.source == "one H200")
    figures = {"predicted": seconds, "error": seconds / run.seconds - 1, "predicted_bytes": best.memory.total}
    return attrs.asdict(run, filter=attrs.filters.exclude("config")) | figures


def swapped(rows: list[dict[str, Any]]) -> list[str]:
    """The pairs of one source whose rates for each GPU are predicted in the wrong order."""

    def leads(first: dict[str, Any], second: dict[str, Any], key: str) -> bool:
        return bool(first["work"] / first[key] > second["work"] / second[key])

    pairs = ((a, b) for a, b in itertools.combinations(rows, 2) if a["source"] == b["source"])
    return [f"{a['name']} and {b['name']}" for a, b in pairs if leads(a, b, "seconds") != leads(a, b, "predicted")]


def timed_search(config: Config, ranks: int, parent: str) -> dict[str, float]:
    """Of the whole command, with its imports."""
    command = [sys.executable, "-m", "codegen", "layouts", _saved(config, parent), "--ranks", str(ranks), "--train"]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    seconds = {"seconds": time.perf_counter() - start, "cpu_seconds": usage.ru_utime + usage.ru_stime}
    return seconds | {"bytes": usage.ru_maxrss * 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", action="store_true", help="time the two searches instead")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results")
    args = parser.parse_args()
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as parent:
        if args.searches:
            for name, config, ranks, limit in SEARCHES:
                results[name] = found = timed_search(config, ranks, parent)
                print(
                    verdict(
                        f"for {name}, with {found['cpu_seconds']:.0f} s of a core, the time", found["seconds"], limit
                    )
                )
                print(verdict(f"for {name}, the peak in GB", found["bytes"] / 1e9, 4))
        else:
            rows = results["runs"] = [compared(run, parent) for run in RUNS]
            _print_runs(rows)
    if args.json:
        save_json(results, args.json)


def _print_runs(rows: list[dict[str, Any]]) -> None:
    def cells(row: dict[str, Any]) -> list[str]:
        memory = f"{row['predicted_bytes'] / row['peak_bytes'] - 1:+.0%}" if row["peak_bytes"] else ""
        times = f"{row['seconds']:.3g}", f"{row['predicted']:.3g}", f"{row['error']:+.0%}"
        return [row["source"], row["name"], *times, memory]

    print_table(["Source", "Run", "Seconds", "Predicted", "Error", "Error of memory"], map(cells, rows))
    for row in (row for row in rows if row["source"] != "one H200"):
        print(verdict(f"the error for {row['source']}'s {row['name']}", abs(row["error"]), 0.25))
    print(f"- in the wrong order: {'; '.join(swapped(rows)) or 'none'}")


if __name__ == "__main__":
    main()
