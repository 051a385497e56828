"""Decoding over a sharded cache: the time of one token's attention, and the cache that each rank keeps."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import codegen
from benchmarks.reporting import positive, print_table, verdict
from codegen.harness.ranks import LocalRanks
from codegen.plan.schedules import KINDS, default_kind
from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.install.mesh import open_axis
from codegen.runtime.parallel.context.decode.view import CacheView
from codegen.runtime.parallel.context.tiles import Terms

RANKS = 2
LAYERS = 4  # taken in turn, as a model does, so that no layer's keys stay in the processor's cache
SHAPES = {"SmolLM2-135M": (9, 3, 64), "one KV head": (8, 1, 128), "Llama-3-8B": (32, 8, 128)}  # heads, KV heads, depth
OWN, FOLDED, UNSHARDED = "the model's own", "torch's, heads folded", "ours, unsharded"
ONE_RANK = (OWN, FOLDED, UNSHARDED)


def folded_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    rows = query.view(*key.shape[:2], -1, query.shape[3])
    return nn.functional.scaled_dot_product_attention(rows, key, value).reshape(query.shape).transpose(1, 2)


def time_attention(shape: tuple[int, int, int], length: int, rounds: int) -> dict[str, float]:
    """Median seconds for one layer. Rank 0 runs the one-rank contestants while the other sleeps."""
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    heads, groups, depth = shape
    query = torch.randn(1, heads, 1, depth)
    full = [(torch.randn(1, groups, length, depth), torch.randn(1, groups, length, depth)) for _ in range(LAYERS)]
    module: Any = nn.Module()
    module.num_key_value_groups = heads // groups
    mesh = init_device_mesh("cpu", (RANKS, 1), mesh_dim_names=("cp", "alone"))

    def ours(axis: str) -> Callable[[str, int], Tensor]:
        view = CacheView(DynamicCache(), Collectives(open_axis(mesh[axis], axis, None), "attention", module))
        own = [view.update(key, value, layer) for layer, (key, value) in enumerate(full)]
        return lambda kind, layer: view.attend(query, *own[layer], Terms(query.shape[3] ** -0.5), kind)

    sharded = ours("cp")
    contestants: dict[str, Callable[[int], Tensor]] = {
        OWN: lambda layer: sdpa_attention_forward(module, query, *full[layer], None)[0],
        FOLDED: lambda layer: folded_attention(query, *full[layer]),
        UNSHARDED: partial(ours("alone"), "all"),
        **{kind: partial(sharded, kind) for kind in KINDS},
    }
    for attend in contestants.values():
        torch.testing.assert_close(attend(0), contestants[OWN](0))

    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, attend in contestants.items():
            dist.barrier()
            if dist.get_rank() == 0 or name not in ONE_RANK:
                attend(LAYERS - 1)  # the ranks leave the barrier at different times
                start = time.perf_counter()
                for layer in range(LAYERS):
                    attend(layer)
                times[name].append((time.perf_counter() - start) / LAYERS)
    return {name: statistics.median(found) for name, found in times.items() if found}


def small_llama() -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 512}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, **heads, eos_token_id=None, max_position_embeddings=1 << 20)).eval()


def cache_after_generating(generated: Path | None, length: int) -> tuple[int, list[int]]:
    """The bytes allocated for a cache of `length` tokens, spare room included, and the new tokens."""
    model, new = small_llama(), min(16, length)
    if generated:
        codegen.install(model, generated, init_device_mesh("cpu", (RANKS,), mesh_dim_names=("cp",)))
    prompt = torch.randint(512, (1, length - new + 1), generator=torch.Generator().manual_seed(1))
    result = model.generate(prompt, max_new_tokens=new, do_sample=False, return_dict_in_generate=True)
    tensors = [tensor for layer in result.past_key_values.layers for tensor in (layer.keys, layer.values)]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors), result.sequences[0, -new:].tolist()


def report_time(ranks: LocalRanks, length: int, rounds: int) -> None:
    times = {name: ranks.run(time_attention, shape, length, rounds)[0] for name, shape in SHAPES.items()}
    print(f"Milliseconds for one token's attention over {length:,} tokens in fp32, with one thread a rank.\n")
    rows = [
        [f"{name} on {1 if name in ONE_RANK else RANKS}", *(f"{found[name] * 1e3:.2f}" for found in times.values())]
        for name in (*ONE_RANK, *KINDS)
    ]
    print_table(["", *times], rows)
    kind = default_kind(RANKS)
    for shape, found in times.items():
        for rival, seconds in ((OWN, found[OWN]), ("the best on one rank", min(found[name] for name in ONE_RANK))):
            print(verdict(f"{shape}: the speed of {kind} over {rival}", seconds / found[kind], 1.7, at_least=True))


def report_cache(ranks: LocalRanks, length: int) -> None:
    single, expected = cache_after_generating(None, length)
    with tempfile.TemporaryDirectory() as folder:
        generated = codegen.emit(codegen.freeze(small_llama(), cp=RANKS), Path(folder, "generated"))
        sizes, tokens = zip(*ranks.run(cache_after_generating, generated, length), strict=True)
    if any(found != expected for found in tokens):
        raise SystemExit(f"the ranks generate {tokens}, and one process {expected}")
    print(f"The cache at {length:,} tokens: {max(sizes):,} bytes on the fullest rank, and {single:,} in one process.")
    print(verdict("the cache per rank over one process's", max(sizes) / single, 0.55))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=positive, default=32_768, help="cached tokens, for the time")
    parser.add_argument("--cache-length", type=positive, default=8192, help="cached tokens, for the size")
    parser.add_argument("--rounds", type=positive, default=15)
    parser.add_argument("--only", choices=("time", "cache"))
    args = parser.parse_args()
    with LocalRanks(RANKS, timeout=900) as ranks:
        if args.only != "cache":
            report_time(ranks, args.length, args.rounds)
        if args.only != "time":
            report_cache(ranks, args.cache_length)


if __name__ == "__main__":
    main()
