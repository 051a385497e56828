"""Time one rank's share of a parallel job on one GPU, beside its limit. The other ranks are mirrors."""

import argparse
import functools
import gc
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import attrs
import torch

import codegen
from benchmarks.gpu.mirror import installed, mirrored_job
from benchmarks.gpu.models import Models
from benchmarks.reporting import positive, verdict

_NEW_TOKENS = 100
Work = Callable[[], object]


@attrs.frozen
class Cost:
    """`bytes` counts the model's weights, and the most that the work adds."""

    seconds: float
    bytes: float


def costs(sides: list[tuple[Any, Work]], rounds: int) -> list[Cost]:
    """Medians of interleaved rounds, after two to warm up."""
    on_gpu, samples = sides[0][0].device.type == "cuda", [list[tuple[float, int]]() for _ in sides]
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    for _ in range(rounds + 2):
        for (model, work), own in zip(sides, samples, strict=True):
            wait()
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            before, start = torch.cuda.memory_allocated(), time.perf_counter()
            work()
            wait()
            seconds, added = time.perf_counter() - start, torch.cuda.max_memory_allocated() - before
            own.append((seconds, added + sum(weight.nbytes for weight in model.parameters())))
    return [Cost(*map(median, zip(*own[2:], strict=True))) for own in samples]


def training(model: Any, ids: torch.Tensor) -> tuple[Any, Work]:
    def step() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    return model, step


def decode(models: Models, ranks: int, rounds: int) -> Iterator[str]:
    model, ids = installed(models.llama(), tp=ranks), models.tokens(16)
    compilations = codegen.compile_decode(model)
    nbytes = sum(layer.weight.nbytes for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    weights = torch.ones(nbytes // 4, device=model.device)
    generate = functools.partial(model.generate, ids, max_new_tokens=_NEW_TOKENS, min_new_tokens=_NEW_TOKENS)
    ours, reading = costs([(model, generate), (model, weights.sum)], rounds)
    token = ours.seconds / _NEW_TOKENS
    yield f"- tp {ranks}: a token takes {token * 1e3:.2f} ms, with its share of the prompt; {compilations[0]}"
    if ranks == 2:
        yield verdict("a compiled token at tp 2, over reading its weights,", token / reading.seconds, 1.6)
    else:
        yield verdict(f"a compiled token at tp {ranks}, in ms on an H200,", token * 1e3, 1.5)


def train(models: Models, ranks: int, rounds: int) -> Iterator[str]:
    sides = installed(models.llama(num_hidden_layers=8), tp=ranks), models.llama(ranks, num_hidden_layers=8)
    ours, limit = costs([training(model, models.tokens(4096)) for model in sides], rounds)
    yield verdict(f"a training step's time at tp {ranks}, over the limit,", ours.seconds / limit.seconds, 1.05)
    yield verdict("its memory", ours.bytes / limit.bytes, 1.1)


def context(models: Models, ranks: int, rounds: int) -> Iterator[str]:
    build, kinds = (
        functools.partial(models.llama, num_hidden_layers=2, vocab_size=1024),
        ("ring", "all_gather", "ulysses"),
    )
    sides = build(), *(installed(build(), cp=ranks, cp_attention=kind) for kind in kinds)
    whole, *ours = costs([training(model, models.tokens(32_768)) for model in sides], rounds)
    for kind, cost in zip(kinds, ours, strict=True):
        yield verdict(f"{kind} at cp {ranks}, over its share of the whole,", cost.seconds * ranks / whole.seconds, 1.25)


def experts(models: Models, ranks: int, rounds: int) -> Iterator[str]:
    sides = models.mixture(ranks), installed(models.mixture(), ep=ranks), installed(models.mixture(), ep=ranks, tp=1)
    limit, ours, repeating = costs([training(model, models.tokens(4096)) for model in sides], rounds)
    yield verdict(f"a step at ep {ranks}, over the limit,", ours.seconds / limit.seconds, 1.2)
    yield f"- with tp=1, which repeats the attention as the limit does: {repeating.seconds / limit.seconds:.2f}"


JOBS = {
    "decode2": (decode, 2),
    "decode8": (decode, 8),
    "train": (train, 2),
    "context": (context, 4),
    "experts": (experts, 4),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--tiny", action="store_true", help="a smoke test, which also runs on the CPU")
    args = parser.parse_args()
    if not (torch.cuda.is_available() or args.tiny):
        parser.error("there is no GPU; --tiny tries the script on the CPU")
    models = Models("cuda" if torch.cuda.is_available() else "cpu", args.tiny)
    print(f"{torch.cuda.get_device_name() if models.device == 'cuda' else 'CPU'}, torch {torch.__version__}")
    for job, ranks in map(JOBS.__getitem__, args.only):
        with mirrored_job(ranks):
            print(*job(models, ranks, args.rounds), sep="\n", flush=True)
        torch.compiler.reset()
        gc.collect()


if __name__ == "__main__":
    main()
