"""Time expert parallelism beside transformers' on a Qwen3-MoE of 193M parameters, on 2 ranks of one thread."""

import argparse
import gc
import json
import sys
import tempfile
import time
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.distributed.configuration_utils import DistributedConfig
from transformers.utils.logging import disable_progress_bar

import codegen
from benchmarks.llama import token_ids
from benchmarks.reporting import positive, print_table, verdict
from benchmarks.workloads import WORKLOADS
from codegen.runtime.launch import LocalRanks

Samples = dict[str, dict[str, list[float]]]  # workload -> contestant -> milliseconds of each round

RANKS = 2
TITLES = {
    "ep": "codegen, ep=2",
    "tp": "codegen, tp=2 and ep=2 folded over it",
    "transformers": "transformers, tp_size=2 and ep_size=2",
    "single": "one process, one thread",
}
LAYOUTS = {"ep": {"ep": RANKS}, "tp": {"tp": RANKS, "ep": RANKS}}  # by the name of the mesh's one axis
TARGETS = {"decode": 2.0, "train": 1.2}
_TOLERANCE = 1e-3  # of the largest value

_models: dict[str, Any] = {}  # filled on the ranks


def build(tiny: bool) -> Any:
    width, layers, vocabulary = (64, 2, 256) if tiny else (512, 12, 32000)
    config = Qwen3MoeConfig(
        hidden_size=width,
        moe_intermediate_size=width,
        num_experts=16,
        num_experts_per_tok=4,
        norm_topk_prob=True,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        vocab_size=vocabulary,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def enter(name: str, folder: Path) -> None:
    torch.set_num_threads(1)
    disable_progress_bar()
    if name in LAYOUTS:
        mesh = init_device_mesh("cpu", (RANKS,), mesh_dim_names=(name,))
        _models[name] = codegen.from_pretrained(folder, folder / name, mesh)
    elif name == "transformers":
        sizes = DistributedConfig(tp_size=RANKS, ep_size=RANKS)
        _models[name] = AutoModelForCausalLM.from_pretrained(folder, distributed_config=sizes)
    else:
        _models[name] = AutoModelForCausalLM.from_pretrained(folder) if dist.get_rank() == 0 else None


def run_once(name: str, workload: str, expected: dict[str, torch.Tensor] | None = None) -> float:
    """This rank's milliseconds."""
    model, work = _models[name], WORKLOADS[workload]
    gc.collect()
    dist.barrier()
    if model is None:
        return 0.0
    ids = token_ids(model.train(work.trains), work.length)
    start = time.perf_counter()
    outputs = work.run(model, ids)
    elapsed = time.perf_counter() - start
    model.zero_grad()
    for key, want in (expected or {}).items():
        got = outputs[key].full_tensor() if isinstance(outputs[key], DTensor) else outputs[key]
        slack = _TOLERANCE * want.abs().max().item() if want.is_floating_point() else 0
        torch.testing.assert_close(got, want, rtol=0, atol=slack, msg=f"{name} disagrees with one process on {key}")
    return 1000 * elapsed


def write_inputs(folder: Path, workloads: list[str], tiny: bool) -> dict[str, dict[str, torch.Tensor]]:
    """Fill the folder, and return what one process computes."""
    disable_progress_bar()
    model = build(tiny)
    with redirect_stdout(sys.stderr):
        model.save_pretrained(folder)
    for name, layout in LAYOUTS.items():
        codegen.emit(codegen.freeze(model, **layout), folder / name)
    return {key: WORKLOADS[key].run(model, token_ids(model, WORKLOADS[key].length)) for key in workloads}


def measure(names: list[str], workloads: list[str], rounds: int, tiny: bool) -> Samples:
    samples: Samples = {key: {name: [] for name in names} for key in workloads}
    with tempfile.TemporaryDirectory() as folder, LocalRanks(RANKS, timeout=900) as ranks:
        expected = write_inputs(Path(folder), workloads, tiny)
        for name in names:
            print(f"building and checking {name}", file=sys.stderr)
            ranks.run(enter, name, Path(folder))
            for key in workloads:
                ranks.run(run_once, name, key, expected[key])
        for turn in range(rounds):
            print(f"round {turn + 1} of {rounds}", file=sys.stderr)
            first = turn % len(names)
            for key, times in samples.items():
                for name in names[first:] + names[:first]:
                    times[name].append(max(ranks.run(run_once, name, key)))
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--only", nargs="+", choices=TITLES, default=TITLES, help="transformers always runs")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--tiny", action="store_true", help="a smoke test, whose figures mean nothing")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample")
    args = parser.parse_args()
    names = [name for name in TITLES if name == "transformers" or name in args.only]
    samples = measure(names, [key for key in WORKLOADS if key in args.workloads], args.rounds, args.tiny)

    setting = "tiny model, " * args.tiny + ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    print(f"Milliseconds (median; range) over {args.rounds} interleaved rounds; {setting}.\n")
    rows = [
        [TITLES[name], *(f"{median(t[name]):.0f} ({min(t[name]):.0f} to {max(t[name]):.0f})" for t in samples.values())]
        for name in names
    ]
    print_table(["", *(WORKLOADS[key].title for key in samples)], rows)
    for key in (key for key in TARGETS if key in samples):
        for name in (name for name in names if name in LAYOUTS):
            ratio = median(samples[key]["transformers"]) / median(samples[key][name])
            print(verdict(f"{key} time, transformers / {TITLES[name]}", ratio, TARGETS[key], at_least=True))
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps({"setting": setting, "milliseconds": samples}, indent=2) + "\n")


if __name__ == "__main__":
    main()
