"""Memory per rank under context parallelism: the peak of a training step, and the cache after a prompt."""

import argparse
import math
import sys
import tempfile
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.profiler import ProfilerActivity, profile

import codegen
from benchmarks import llama
from benchmarks.reporting import positive, print_table, verdict
from codegen.harness.ranks import LocalRanks
from codegen.plan.context import KINDS

BOUNDS = {"peak activations": 0.6, "cache": 0.55}


def build(tiny: bool, layers: int | None) -> Any:
    model = llama.build(tiny)
    if layers is not None:
        model.config.num_hidden_layers = layers
        model = type(model)(model.config)
    return model


def measure(generated: Path | None, length: int, tiny: bool, layers: int | None) -> tuple[float, dict[str, int]]:
    """This rank's loss, and its figures in bytes."""
    model = build(tiny, layers).train()
    if generated:
        codegen.install(model, generated, init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("cp",)))
    tokens = llama.token_ids(model, length)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)  # made beforehand, as they are no activations

    # The profiler sees each allocation and release of tensor memory, those inside an operator too.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        outputs = model(tokens, labels=tokens, use_cache=False)
        outputs.loss.backward()
    events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())

    cache = model.eval().generate(tokens, max_new_tokens=2, return_dict_in_generate=True).past_key_values
    kept = (value for layer in cache.layers for value in vars(layer).values() if isinstance(value, torch.Tensor))
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in kept}
    peak = max(accumulate(event.nbytes() for event in events))
    return outputs.loss.item(), {"peak activations": peak, "cache": sum(storages.values())}


def in_fresh_ranks(generated: Path | None, args: argparse.Namespace) -> tuple[float, dict[str, int]]:
    """The loss, and each figure of the rank where it is largest."""
    with LocalRanks(args.ranks if generated else 1, timeout=3600) as ranks:
        losses, figures = zip(*ranks.run(measure, generated, args.length, args.tiny, args.layers), strict=True)
    return losses[0], {key: max(own[key] for own in figures) for key in BOUNDS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=positive, default=8192, help="tokens in the step and in the prompt")
    parser.add_argument("--layers", type=positive, help="fewer than the model's 24, for a smaller machine")
    parser.add_argument("--ranks", type=positive, default=llama.RANKS, help="the bounds are those for 2")
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS, help="one process always runs")
    parser.add_argument("--tiny", action="store_true", help="a smoke test, whose figures mean nothing")
    args = parser.parse_args()

    expected, single = in_fresh_ranks(None, args)
    results = {"one process": single}
    with torch.device("meta"):
        model = build(args.tiny, args.layers)
    for kind in args.only:
        print(f"measuring {kind}", file=sys.stderr)
        plan = codegen.freeze(model, cp=args.ranks, cp_attention=kind)
        with tempfile.TemporaryDirectory() as folder:
            loss, results[kind] = in_fresh_ranks(codegen.emit(plan, Path(folder, "generated")), args)
        if not math.isclose(loss, expected, rel_tol=1e-5):
            raise SystemExit(f"{kind} gives the loss {loss}, and one process gives {expected}")

    print(
        f"Multiples of one process, per rank of {args.ranks}, for {args.length} tokens and "
        f"{model.config.num_hidden_layers} layers. The peak counts live tensors other than the weights and their "
        "gradients, and not the transport's fixed buffers. The cache counts its spare room.\n"
    )
    rows = [
        [name, *(f"{size / single[key]:.3f} ({size / 1e6:.0f} MB)" for key, size in figures.items())]
        for name, figures in results.items()
    ]
    print_table(["", *single], rows)
    for key, bound in BOUNDS.items():
        print(
            verdict(f"the largest ratio of {key}", max(results[kind][key] for kind in args.only) / single[key], bound)
        )


if __name__ == "__main__":
    main()
