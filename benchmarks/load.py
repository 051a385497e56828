"""Peak resident memory of loading and saving, per rank, above the bare imports. Needs Linux."""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh

import codegen
from benchmarks import llama
from benchmarks.reporting import print_table, verdict
from codegen.harness.ranks import LocalRanks

BOUND = 1.25
SHARDED, DRY_RUN, FULL = "codegen.from_pretrained", "with a dry run", "transformers, then install"


def resident(field: str) -> int:
    """Pages of mapped files count."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def measure(way: str, name: str, dtype: str, folder: Path) -> tuple[float, dict[str, int]]:
    """This rank's loss, and its figures in bytes. What codegen imports when it is called counts against it."""
    mesh = init_device_mesh("cpu", (llama.RANKS,), mesh_dim_names=("tp",))
    bare = resident("VmRSS")
    reset_peak()
    if way != FULL:
        setting = {"max_position_embeddings": 999} if way == DRY_RUN else {}  # any changed one asks for a dry run
        model = codegen.from_pretrained(name, folder / "generated", mesh, dtype=dtype, **setting)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        codegen.install(model, folder / "generated", mesh)
    figures = {"shard": sum(p.nbytes for p in model.parameters()), "load": resident("VmHWM") - bare}
    reset_peak()
    codegen.save_pretrained(model, folder / "saved")
    figures["save"] = resident("VmHWM") - bare
    ids = llama.token_ids(model, 8)
    with torch.no_grad():
        return model(ids, labels=ids).loss.item(), figures


def write_checkpoints(folder: Path, tiny: bool) -> dict[str, tuple[str, str]]:
    """Each case's folder, and the dtype to load it in."""
    dense = llama.build(tiny)
    dense.save_pretrained(folder / "one")
    dense.bfloat16().save_pretrained(folder / "many", max_shard_size="100KB" if tiny else "50MB")
    sizes = ("hidden_size", "intermediate_size", "vocab_size", "num_attention_heads", "num_key_value_heads")
    config = transformers.MixtralConfig(**{key: getattr(dense.config, key) for key in sizes}, num_hidden_layers=6)
    transformers.MixtralForCausalLM(config).save_pretrained(folder / "experts")
    return {
        "Llama, one fp32 file": (str(folder / "one"), "auto"),
        "Llama, many bf16 files, as fp32": (str(folder / "many"), "float32"),
        "Mixtral, experts merged at load": (str(folder / "experts"), "auto"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a causal language model on the hub or in a folder, for the built-in ones")
    parser.add_argument("--dtype", default="auto", help="in which --model is loaded")
    parser.add_argument("--tiny", action="store_true", help="a smoke test, whose figures mean nothing")
    args = parser.parse_args()

    rows, verdicts = [], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        cases = {args.model: (args.model, args.dtype)} if args.model else write_checkpoints(folder, args.tiny)
        for case, (name, dtype) in cases.items():
            print(f"measuring {case}", file=sys.stderr)
            codegen.emit(codegen.freeze(name, tp=llama.RANKS), folder / "generated")
            losses, peaks = set(), {}
            for way in (SHARDED, DRY_RUN, FULL):
                with LocalRanks(llama.RANKS, timeout=900) as ranks:
                    results = ranks.run(measure, way, name, dtype, folder)
                losses |= {loss for loss, _ in results}
                peaks[way] = {key: max(own[key] / own["shard"] for _, own in results) for key in ("load", "save")}
            if len(losses) > 1:
                raise SystemExit(f"{case}: the ways of loading give the losses {sorted(losses)}")
            figures = (*(peak["load"] for peak in peaks.values()), peaks[SHARDED]["save"])
            rows.append([case, f"{results[0][1]['shard'] / 1e6:.0f} MB", *(f"{figure:.2f}" for figure in figures)])
            verdicts.append(verdict(f"the peak of loading {case}", figures[0], BOUND))

    print(f"Peak resident memory above the bare imports, in multiples of the shard of one rank of {llama.RANKS}.\n")
    print_table(["", "shard", SHARDED, DRY_RUN, FULL, "codegen.save_pretrained"], rows)
    print("\n".join(verdicts))


if __name__ == "__main__":
    main()
