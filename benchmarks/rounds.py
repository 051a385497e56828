"""Contestants on ranks of one thread: built, checked against one process, and timed in interleaved rounds."""

import gc
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.utils.logging import disable_progress_bar

from benchmarks.llama import RANKS, token_ids
from benchmarks.workloads import PEER_WORKLOADS, WORKLOADS, Workload
from codegen.harness.ranks import LocalRanks, RankFailure

Samples = dict[str, dict[str, list[float]]]  # workload -> contestant -> milliseconds of each round
Expected = Mapping[str, Mapping[str, Tensor]]  # by workload

_entered: dict[str, tuple["Contestant", Any]] = {}  # filled on the ranks


@attrs.frozen
class Contestant:
    """`build` is called on every rank, and returns None on one that sits idle."""

    title: str
    build: Callable[[Any], Any]
    workloads: tuple[str, ...] = PEER_WORKLOADS
    same_model: bool = True
    processes: str = ""  # contestants with the same name here share their ranks
    may_fail: bool = False
    tokens_only: bool = False  # it gives no logits to compare
    instead: Callable[[Any, Workload], Callable[[], object]] | None = None  # the work of a bound, which is no model


@attrs.frozen
class Results:
    """`first_calls` has the seconds of each contestant's first run, which includes any compiling."""

    samples: Samples
    first_calls: dict[str, float]
    failures: dict[str, str]


def expected_of(model: Any, workloads: Sequence[str]) -> Expected:
    return {key: WORKLOADS[key].outputs(model, token_ids(model, WORKLOADS[key].length)) for key in workloads}


def measure(
    contestants: Mapping[str, Contestant], inputs: Any, expected: Expected, tolerance: float, rounds: int
) -> Results:
    """`tolerance` is a share of the largest value."""
    results = Results({key: {} for key in expected}, {}, {})
    with ExitStack() as stack:
        # An idle pool sleeps on a pipe, and takes no time from the others.
        kinds = {contestant.processes for contestant in contestants.values()}
        pools = {kind: stack.enter_context(LocalRanks(RANKS, timeout=1800)) for kind in kinds}
        ranks = {name: pools[contestant.processes] for name, contestant in contestants.items()}
        waiting, ready = sorted(contestants, key=lambda name: not contestants[name].may_fail), []
        while waiting:
            name = waiting.pop(0)
            print(f"building and checking {name}", file=sys.stderr)
            try:
                ranks[name].run(_enter, name, contestants[name], inputs)
                seconds = max(ranks[name].run(_check, name, expected, tolerance))
            except RankFailure as failure:
                if not contestants[name].may_fail:
                    raise
                results.failures[name] = failure.cause
                # The failure has ended its ranks.
                waiting[:0] = [other for other in ready if ranks[other] is ranks[name]]
                ready = [other for other in ready if other not in waiting]
            else:
                results.first_calls.setdefault(name, seconds)
                ready.append(name)
        for turn in range(rounds + 1):
            print(f"round {turn} of {rounds}" if turn else "warming up", file=sys.stderr)
            for key, times in results.samples.items():
                order = [name for name in contestants if name in ready and key in contestants[name].workloads]
                first = turn % max(1, len(order))
                for name in order[first:] + order[:first]:
                    slowest = max(ranks[name].run(_milliseconds, name, key))
                    if turn:
                        times.setdefault(name, []).append(round(slowest, 2))
    return results


def _enter(name: str, contestant: Contestant, inputs: Any) -> None:
    torch.set_num_threads(1)
    disable_progress_bar()
    _entered[name] = contestant, contestant.build(inputs)


def _check(name: str, expected: Expected, tolerance: float) -> float:
    (contestant, model), start = _entered[name], time.perf_counter()
    if model is None or not contestant.same_model:
        return 0.0
    for workload in (key for key in expected if key in contestant.workloads):
        work = WORKLOADS[workload]
        ids = token_ids(model.train(work.trains), work.length)
        outputs = work.run(model, ids) if contestant.tokens_only else work.outputs(model, ids)
        model.zero_grad()
        for key in outputs if contestant.tokens_only else expected[workload]:
            want = expected[workload][key]
            got = outputs[key].full_tensor() if isinstance(outputs[key], DTensor) else outputs[key]
            slack = tolerance * want.abs().max().item() if want.is_floating_point() else 0
            complaint = f"{name} disagrees with one process on {key}"
            torch.testing.assert_close(got, want, rtol=0, atol=slack, check_dtype=False, msg=complaint)
    return time.perf_counter() - start


def _milliseconds(name: str, workload: str) -> float:
    (contestant, model), work = _entered[name], WORKLOADS[workload]
    if model is None:
        dist.barrier()
        return 0.0
    ids = token_ids(model.train(work.trains), work.length)
    run = contestant.instead(model, work) if contestant.instead else lambda: work.run(model, ids)
    work.prepare(model, ids)
    gc.collect()
    dist.barrier()
    start = time.perf_counter()
    outputs = run()
    elapsed = time.perf_counter() - start
    del outputs  # freeing them is not timed
    model.zero_grad()
    return 1000 * elapsed
