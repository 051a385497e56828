"""Time offloaded experts at the measured share, beside fetching all of them and computing all on the CPU.

One rank runs a Qwen3-MoE, on a GPU if there is one. On a CPU mesh a fetch is a copy, which gains nothing.
"""

import argparse
import functools
import inspect
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, DynamicCache, Qwen3MoeConfig

import codegen
from benchmarks.reporting import positive, print_table, save_json, verdict
from codegen.bench.offload import measure_offload
from codegen.bench.passes import Passes
from codegen.harness.comparison import relative_error
from codegen.harness.ranks import LocalRanks
from codegen.runtime.parallel.experts.cache import VARIABLE
from codegen.runtime.parallel.experts.region import REGION
from codegen.runtime.transport.profile import hardware
from codegen.runtime.transport.profile.offload_share import Share, share_of
from codegen.runtime.transport.profile.records import Offload

TITLES = {"measured": "the measured share", "fetch": "fetch all", "cpu": "compute all on the CPU"}
PROMPT, DECODED = 128, 16  # tokens
WORKLOADS = {"prefill": f"prefill of {PROMPT} tokens", "decode": "a decoded token"}
# Width, expert width and experts. On CUDA they are those of Qwen3-30B-A3B.
_SIZES = {"cuda": (2048, 768, 128), "cpu": (1024, 384, 32), "tiny": (64, 32, 16)}


def build(size: str, dtype: torch.dtype) -> Any:
    width, inner, experts = _SIZES[size]
    sizes = {"hidden_size": width, "moe_intermediate_size": inner, "num_experts": experts, "num_experts_per_tok": 8}
    config = Qwen3MoeConfig(**sizes, num_hidden_layers=4, num_attention_heads=8, vocab_size=4096)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def measured(model: Any, device: torch.device) -> Offload:
    """As `bench-bw` does, for experts of this model's size."""
    expert_bytes = sum(stack[0].nbytes for stack in model.model.layers[0].mlp.experts.parameters())
    world: Any = dist.group.WORLD
    with ThreadPoolExecutor(1) as worker:
        alone, contended = measure_offload(Passes(world, 3, worker), expert_bytes, device, model.dtype, lambda: None)
    if contended is None:
        raise RuntimeError("the CPU did no work beside the link; measure on an idle machine")
    setup = hardware.setup_of([hardware.place(device.type)], device.type, "gloo")
    return Offload(setup, "bfloat16" if model.dtype == torch.bfloat16 else "float32", alone, contended, 1.0)


@torch.no_grad()
def timed(model: Any, ids: torch.Tensor) -> tuple[dict[str, float], torch.Tensor]:
    """Milliseconds by workload, and the logits. The tokens are given, so that every contestant routes alike."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    times, logits, cache = [time.perf_counter()], [], {name: DynamicCache()}
    for part in (ids[:, :PROMPT], *ids[:, PROMPT:].split(1, 1)):
        logits.append(model(part, logits_to_keep=1, **cache).logits.float().cpu())  # which waits for the device
        times.append(time.perf_counter())
    seconds = {"prefill": times[1] - times[0], "decode": (times[-1] - times[1]) / DECODED}
    return {key: 1000 * value for key, value in seconds.items()}, torch.cat(logits, 1)


def measure(rounds: int, cache: str, tiny: bool) -> dict[str, Any]:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    dtype, tolerance = (torch.bfloat16, 0.1) if device.type == "cuda" else (torch.float32, 1e-3)
    model = build("tiny" if tiny else device.type, dtype)
    ids = torch.randint(model.config.vocab_size, (1, PROMPT + DECODED))
    _, want = timed(model, ids)
    offload = measured(model, device)
    shares = {"measured": Share(share_of(offload)), "fetch": Share(1.0), "cpu": Share(0.0)}

    os.environ[VARIABLE] = cache
    backends: Any = {"tp": "nccl"} if device.type == "cuda" else None
    mesh = init_device_mesh(device.type, (1,), mesh_dim_names=("tp",), backend_override=backends)
    with tempfile.TemporaryDirectory() as folder:
        codegen.install(model, codegen.emit(codegen.freeze(model, offload_experts=True), folder), mesh)
    layers = [vars(module)[REGION].offload for module in model.to(device).modules() if REGION in vars(module)]
    run = functools.partial(timed, model, ids.to(device))

    samples: dict[str, dict[str, list[float]]] = {key: {name: [] for name in TITLES} for key in WORKLOADS}
    for turn in range(rounds + 1):  # the first warms up
        names = list(TITLES)
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            for layer in layers:
                layer.share = shares[name]
                layer.cache.clear()
            times, got = run()
            if relative_error(got, want) > tolerance:
                raise AssertionError(f"{TITLES[name]} disagrees with one process")
            for key in WORKLOADS if turn else ():
                samples[key][name].append(round(times[key], 2))
    rates = f"link {offload.contended.link / 1e9:.3g} GB/s, CPU {offload.contended.compute / 1e9:.3g} GB/s"
    setting = f"{offload.setup.hardware[0]}; {rates}, verdict {offload.verdict}, share {share_of(offload):.0%}"
    return {"setting": f"{setting}; cache {cache}", "device": device.type, "milliseconds": samples}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--cache", default="0", metavar="SIZE", help="the budget, empty at each prompt (default: 0)")
    parser.add_argument("--tiny", action="store_true", help="a smoke test, whose figures mean nothing")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample")
    args = parser.parse_args()
    with LocalRanks(1, timeout=3600) as ranks:
        (results,) = ranks.run(measure, args.rounds, args.cache, args.tiny)

    samples, setting = results["milliseconds"], "tiny model, " * args.tiny + f"torch {version('torch')}"
    print(f"Milliseconds (median; range) over {args.rounds} interleaved rounds; {setting}; {results['setting']}.\n")
    rows = [
        [title, *(f"{median(t[name]):.1f} ({min(t[name]):.1f} to {max(t[name]):.1f})" for t in samples.values())]
        for name, title in TITLES.items()
    ]
    print_table(["", *WORKLOADS.values()], rows)
    if results["device"] != "cuda":
        print("There is no GPU, so the target is not judged: a fetch is only a copy here.")
    for key, times in samples.items() if results["device"] == "cuda" else ():
        ratio = median(times["measured"]) / min(median(times["fetch"]), median(times["cpu"]))
        print(verdict(f"{key} time, the measured share / the better of the others", ratio, 1.0))
    if args.json:
        save_json(results, args.json)


if __name__ == "__main__":
    main()
