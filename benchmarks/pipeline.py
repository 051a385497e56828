"""Time a scheduled step beside a Llama that is split by hand on torch's pipelining, on 2 ranks of one thread."""

import argparse
import copy
import functools
import gc
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

import codegen
from benchmarks.llama import RANKS, build
from benchmarks.reporting import positive, print_table, save_json, verdict
from codegen.harness.ranks import LocalRanks
from codegen.plan.stages import stage_of_layers

MICROBATCHES = 8
# torch's class, and the stages on each rank.
SCHEDULES = {
    "1f1b": (pipelining.Schedule1F1B, 1),
    "gpipe": (pipelining.ScheduleGPipe, 1),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, 2),
    "zero_bubble": (pipelining.ScheduleInterleavedZeroBubble, 2),
}
SIDES = ("codegen", "by hand")
_PASSES = ("forward_one_chunk", "backward_one_chunk", "backward_weight_one_chunk")
_PROBE = "model.layers.0.mlp.up_proj.weight"  # its gradient has passed all stages

_steps: dict[str, tuple[nn.Module, Callable[[], Any]]] = {}  # filled on the ranks
_busy: list[float] = []


def ideal_idle_share(schedule: str) -> float:
    """For equal stages and no link time. Zero-bubble waits only for a forward, a third of a micro-batch's work."""
    work = MICROBATCHES * SCHEDULES[schedule][1] * (3 if schedule == "zero_bubble" else 1)
    return (RANKS - 1) / (work + RANKS - 1)


class HandStage(nn.Module):
    def __init__(self, model: Any, modules: list[str]) -> None:
        super().__init__()
        self.rotary = model.model.rotary_emb
        self.parts = nn.ModuleList(map(model.get_submodule, modules))
        self.is_layer = [name.startswith("model.layers.") for name in modules]

    def forward(self, x: Tensor) -> Tensor:
        tables = None
        for part, is_layer in zip(self.parts, self.is_layer, strict=True):
            if is_layer and tables is None:
                tables = self.rotary(x, torch.arange(x.shape[1])[None])
            x = part(x, position_embeddings=tables) if is_layer else part(x)
        return x


def by_hand(model: Any, stages: list[list[str]], schedule: str, ids: Tensor) -> tuple[nn.Module, Callable[[], Any]]:
    own = range(dist.get_rank(), len(stages), RANKS)
    modules = nn.ModuleList(HandStage(model, stages[at]) for at in own)
    made = [pipelining.PipelineStage(each, at, len(stages), "cpu") for at, each in zip(own, modules, strict=True)]
    labels = functional.pad(ids[:, 1:], (0, 1), value=-100)

    def loss_of(logits: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="sum") / ids[:, 1:].numel()

    runner = SCHEDULES[schedule][0](made if len(made) > 1 else made[0], MICROBATCHES, loss_of, scale_grads=False)
    given, target = [ids] * (own[0] == 0), labels if own[-1] == len(stages) - 1 else None
    return modules, functools.partial(runner.step, *given, target=target, return_outputs=False)


def _timed(method: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = method(*args, **kwargs)
        _busy.append(time.perf_counter() - start)
        return result

    return timed


def _count_busy_time() -> None:
    torch.set_num_threads(1)
    for name in _PASSES:
        setattr(pipelining.PipelineStage, name, _timed(getattr(pipelining.PipelineStage, name)))


def _enter(folder: Path, stages: list[list[str]], schedule: str, tokens: int, tiny: bool) -> float:
    """Builds both sides and checks them against one process. Returns this rank's share of the weights."""
    _steps.clear()
    model = build(tiny).train()
    ids = torch.randint(model.config.vocab_size, (MICROBATCHES, tokens), generator=torch.Generator().manual_seed(1))
    parallel, split = copy.deepcopy(model), copy.deepcopy(model)
    codegen.install(parallel, folder, init_device_mesh("cpu", (RANKS,), mesh_dim_names=("pp",)))
    step = codegen.pipeline(parallel, MICROBATCHES, schedule)
    _steps["codegen"] = parallel, functools.partial(step, input_ids=ids, labels=ids)
    _steps["by hand"] = by_hand(split, stages, schedule, ids)
    for _, run in _steps.values():
        run()
    if dist.get_rank() == 0:
        model(ids, labels=ids).loss.backward()
        want = model.get_parameter(_PROBE).grad
        for side in (parallel, split):
            got = codegen.local(side.get_parameter(_PROBE).grad)
            torch.testing.assert_close(got, want, rtol=0, atol=1e-3 * float(want.abs().max()))
    held, whole = (sum(codegen.local(each).nbytes for each in side.parameters()) for side in (parallel, model))
    return held / whole


def _seconds(side: str) -> tuple[float, float]:
    """Of a step, and of this rank's forward and backward passes in it."""
    module, run = _steps[side]
    module.zero_grad()
    gc.collect()
    _busy.clear()
    dist.barrier()
    start = time.perf_counter()
    run()
    return time.perf_counter() - start, sum(_busy)


def measure(ranks: LocalRanks, schedule: str, tokens: int, rounds: int, tiny: bool) -> dict[str, Any]:
    plan = codegen.freeze(build(tiny), pp=RANKS, stages=RANKS * SCHEDULES[schedule][1])
    with tempfile.TemporaryDirectory() as folder:
        codegen.emit(plan, folder)
        placed = stage_of_layers(plan)
        stages = [[path for path in placed if placed[path] == at] for at in range(len(plan.stages))]
        results: dict[str, Any] = {"weights": max(ranks.run(_enter, Path(folder), stages, schedule, tokens, tiny))}
    results |= {side: {"seconds": [], "idle": []} for side in SIDES}
    for turn in range(rounds):
        for side in SIDES[:: 1 if turn % 2 else -1]:
            steps, busy = zip(*ranks.run(_seconds, side), strict=True)
            results[side]["seconds"].append(round(max(steps), 4))
            results[side]["idle"].append(round(1 - mean(busy) / max(steps), 4))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=9)
    parser.add_argument("--tokens", type=positive, default=128, help="of a micro-batch")
    parser.add_argument("--schedules", nargs="+", choices=SCHEDULES, default=SCHEDULES)
    parser.add_argument("--tiny", action="store_true", help="a smoke test, whose figures mean nothing")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample")
    args = parser.parse_args()
    with LocalRanks(RANKS, timeout=1800) as ranks:
        ranks.run(_count_busy_time)
        results = {name: measure(ranks, name, args.tokens, args.rounds, args.tiny) for name in args.schedules}

    setting = "tiny model, " * args.tiny + f"{MICROBATCHES} micro-batches of {args.tokens} tokens"
    print(f"Medians of {args.rounds} interleaved rounds; {setting}; torch {version('torch')}.\n")
    rows, verdicts = [], []
    for name, found in results.items():
        seconds, idle = ([median(found[side][key]) for side in SIDES] for key in ("seconds", "idle"))
        ratio = median(a / b for a, b in zip(*(found[side]["seconds"] for side in SIDES), strict=True))
        shares = (f"{each:.1%}" for each in (*idle, ideal_idle_share(name)))
        rows.append([name, *(f"{each:.2f} s" for each in seconds), f"{ratio:.3f}", *shares, f"{found['weights']:.3f}"])
        if SCHEDULES[name][1] == 1:
            verdicts.append(verdict(f"{name}: a step's time over that of the split by hand", ratio, 1.05))
            verdicts.append(verdict(f"{name}: the fuller rank's share of the weights", found["weights"], 0.55))
    print_table(["", *SIDES, "ratio", "idle", "idle by hand", "ideal idle", "weights"], rows)
    print(*verdicts, sep="\n")
    if args.json:
        save_json({"setting": setting, "schedules": results}, args.json)


if __name__ == "__main__":
    main()
