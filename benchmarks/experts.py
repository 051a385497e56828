"""Time expert parallelism beside transformers' on a Qwen3-MoE of 193M parameters, on 2 ranks of one thread."""

import argparse
import functools
import sys
import tempfile
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.distributed.configuration_utils import DistributedConfig
from transformers.utils.logging import disable_progress_bar

import codegen
from benchmarks import rounds
from benchmarks.llama import RANKS
from benchmarks.reporting import positive, print_table, save_json, verdict
from benchmarks.workloads import PEER_WORKLOADS, WORKLOADS

TITLES = {
    "ep": "codegen, ep=2",
    "transformers": "transformers, tp_size=2 and ep_size=2",
    "single": "one process, one thread",
}
LAYOUTS = {"ep": {"ep": RANKS}}  # by the name of the mesh's one axis
TARGETS = {"decode": 2.0, "train": 1.2}
_TOLERANCE = 1e-3  # of the largest value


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


def load(name: str, folder: Path) -> Any:
    if name in LAYOUTS:
        return codegen.from_pretrained(folder, folder / name, init_device_mesh("cpu", (RANKS,), mesh_dim_names=(name,)))
    if name == "transformers":
        sizes = DistributedConfig(tp_size=RANKS, ep_size=RANKS)
        return AutoModelForCausalLM.from_pretrained(folder, distributed_config=sizes)
    return AutoModelForCausalLM.from_pretrained(folder) if dist.get_rank() == 0 else None


def measure(names: list[str], workloads: list[str], count: int, tiny: bool) -> rounds.Samples:
    disable_progress_bar()
    model = build(tiny)
    contestants = {name: rounds.Contestant(TITLES[name], functools.partial(load, name)) for name in names}
    with tempfile.TemporaryDirectory() as folder:
        with redirect_stdout(sys.stderr):
            model.save_pretrained(folder)
        for name, layout in LAYOUTS.items():
            codegen.emit(codegen.freeze(model, **layout), Path(folder) / name)
        expected = rounds.expected_of(model, workloads)
        return rounds.measure(contestants, Path(folder), expected, _TOLERANCE, count).samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--only", nargs="+", choices=TITLES, default=TITLES, help="transformers always runs")
    parser.add_argument("--workloads", nargs="+", choices=PEER_WORKLOADS, default=PEER_WORKLOADS)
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
        save_json({"setting": setting, "milliseconds": samples}, args.json)


if __name__ == "__main__":
    main()
