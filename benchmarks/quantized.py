"""Memory and decoding speed of the benchmark Llama in 8 and 4 bits, beside its bf16 form and llama.cpp's Q8_0."""

import argparse
import ctypes
import functools
import gc
import json
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

import codegen
from benchmarks import llama, rounds
from benchmarks.contestants import tp_mesh
from benchmarks.llama_cpp import SERVER, LlamaCpp
from benchmarks.load import resident
from benchmarks.reporting import positive, print_table, verdict
from benchmarks.workloads import WORKLOADS
from codegen.harness.ranks import LocalRanks

# The bits of a code, and the rows and columns that share a scale. The first has Q8_0's values.
FORMATS = {"int8, groups of 32": (8, 1, 32), "int8, by row": (8, 1, 0), "FP8": (8, 128, 128), "int4": (4, 1, 128)}
FLOATS, PEER = "bf16", "llama.cpp, Q8_0"
DECODES = ("decode", "long_decode")
MEMORY_BOUND = 0.6


def quantized(weight: Tensor, name: str) -> tuple[dict[str, Tensor], Tensor]:
    """The stored tensors by suffix, and the floats that they stand for."""
    bits, *block = FORMATS[name]
    rows, columns = (min(size or extent, extent) for size, extent in zip(block, weight.shape, strict=True))
    blocks = weight.view(len(weight) // rows, rows, -1, columns)
    scales = blocks.abs().amax((1, 3), keepdim=True) / (448 if name == "FP8" else 2 ** (bits - 1) - 1)
    codes = (blocks / scales).to(torch.float8_e4m3fn) if name == "FP8" else (blocks / scales).round().to(torch.int8)
    floats, codes = (codes.float() * scales).view_as(weight), codes.view(weight.shape)
    stored = {"_scale_inv" if name == "FP8" else "_scale": scales[:, 0, :, 0].contiguous()}
    if bits == 8:
        return stored | {"": codes}, floats
    packed = (codes[:, ::2] + 8) | (codes[:, 1::2] + 8) << 4
    return stored | {"_packed": packed.view(torch.int32), "_shape": torch.tensor(weight.shape)}, floats


def write(folder: Path, name: str, tiny: bool) -> Any:
    """Every matrix is quantized, as in Q8_0. Returns the single-process model with the same values."""
    model, (bits, *block) = llama.build(tiny), FORMATS[name]
    model.save_pretrained(folder)
    tensors = {}
    for key, weight in model.state_dict().items():
        stored, floats = quantized(weight, name) if weight.dim() == 2 else ({"": weight}, weight)
        tensors |= {key + suffix: tensor for suffix, tensor in stored.items()}
        weight.copy_(floats)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    groups = {"all": {"weights": {"num_bits": bits, "type": "int", "group_size": block[1] or None}}}
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    if name == "FP8":
        settings = {"quant_method": "fp8", "weight_block_size": block}
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": settings}))
    return model


def _memory(folder: Path) -> int:
    """What a second copy of the model adds, after it has generated. The first pays for imports and kernels."""
    models, sizes = [], []
    for _ in range(2):
        models.append(codegen.from_pretrained(folder, mesh=tp_mesh(), dtype=torch.bfloat16))
        WORKLOADS["decode"].run(models[-1], llama.token_ids(models[-1], 8))
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        sizes.append(resident("VmRSS"))
    return sizes[1] - sizes[0]


def _ours(name: str, compiled: bool, folder: Path) -> Any:
    model = codegen.from_pretrained(folder / name, mesh=tp_mesh(), dtype=torch.float32)
    if compiled:
        codegen.compile_decode(model)
    expected = torch.load(folder / name / "expected.pt")
    got = WORKLOADS["decode"].outputs(model, llama.token_ids(model, 8))
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4 * float(expected["logits"].abs().max()))
    return model


def _peer(tiny: bool, folder: Path) -> Any:
    return LlamaCpp(llama.build(tiny), folder / "model.gguf", llama.RANKS, "Q8_0") if dist.get_rank() == 0 else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=15)
    parser.add_argument("--only", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--skip-memory", action="store_true")
    parser.add_argument("--tiny", action="store_true", help="a smoke test, whose figures mean nothing")
    args = parser.parse_args()
    if not shutil.which(SERVER):
        parser.error(f"llama.cpp needs {SERVER} on PATH (see docs/benchmarks.md)")

    # Each has other values, and so is checked when it is built. llama.cpp also rounds the activations to 8 bits.
    entry = functools.partial(rounds.Contestant, workloads=DECODES, same_model=False)
    contestants = {PEER: entry(PEER, functools.partial(_peer, args.tiny), processes="peer")}
    memory = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        llama.build(args.tiny).bfloat16().save_pretrained(folder / FLOATS)
        for name in args.only:
            model = write(folder / name, name, args.tiny)
            torch.save(WORKLOADS["decode"].outputs(model, llama.token_ids(model, 8)), folder / name / "expected.pt")
            contestants[name] = entry(name, functools.partial(_ours, name, True))
            contestants[f"{name}, eager"] = entry(name, functools.partial(_ours, name, False), workloads=DECODES[:1])
        for name in () if args.skip_memory else (FLOATS, *args.only):
            print(f"measuring the memory of {name}", file=sys.stderr)
            with LocalRanks(llama.RANKS, timeout=900) as ranks:
                memory[name] = max(ranks.run(_memory, folder / name))
        samples = rounds.measure(contestants, folder, {key: {} for key in DECODES}, 0, args.rounds).samples

    short, long = ({name: median(times) for name, times in samples[key].items()} for key in DECODES)
    more = len(WORKLOADS["long_decode"].passes) - len(WORKLOADS["decode"].passes)
    token = {name: (long[name] - short[name]) / more for name in long}
    rows = [
        [
            name,
            f"{memory[name] / memory[FLOATS]:.2f} ({memory[name] / 1e6:.0f} MB)" if name in memory else "-",
            *(f"{times[PEER] / times[name]:.2f} ({times[name]:.1f} ms)" for times in (token, long, short)),
            f"{short[PEER] / short[f'{name}, eager']:.2f}" if name != PEER else "-",
        ]
        for name in long
    ]
    print(f"A rank's memory as a share of bf16's, and speed as a multiple of llama.cpp's; {args.rounds} rounds.\n")
    print_table(["", "memory", "a compiled token", "64 tokens", "16 tokens", "16 tokens, eager"], rows)
    for name in (name for name in args.only if FORMATS[name][0] == 8):
        if memory:
            print(verdict(f"memory, {name} / bf16", memory[name] / memory[FLOATS], MEMORY_BOUND))
        print(verdict(f"time of a token, llama.cpp / {name}", token[PEER] / token[name], 1, at_least=True))


if __name__ == "__main__":
    main()
