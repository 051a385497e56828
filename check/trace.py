"""The op log of one step, for all ranks of a plan, in one process and without weights. See docs/trace.md."""

import contextlib
import math
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from codegen.check.estimate import Estimate, closest_run, estimate
from codegen.check.soundness import find_unsound
from codegen.check.verify.subject import emit_unchecked, weightless
from codegen.check.workload import Workload
from codegen.harness import examples
from codegen.harness.models import without_warnings
from codegen.harness.simulation import simulate, twin, with_ep_on_tp
from codegen.harness.steps import meta_inputs, prefill, training_inputs, without_numbers
from codegen.parallelize import parallelize
from codegen.plan import files, paths
from codegen.plan.errors import CodegenError, PlanError, UnsoundPlanError, first_line
from codegen.plan.experts import offloads
from codegen.plan.tp_on_ep import as_simulated
from codegen.runtime.collectives.containers import tensors_in
from codegen.runtime.collectives.oplog import Op, record
from codegen.runtime.install.model_checks import live_inventory
from codegen.runtime.install.validation import prepare
from codegen.runtime.transport.profile.records import Run

_LISTED_RANKS = 8  # with a profile, a larger plan's first rank is traced alone


@attrs.frozen
class Trace:
    """`ops` holds one rank after another, each in the order in which it ran, or with `alone` the first rank."""

    inputs: dict[str, tuple[int, ...]]
    ops: list[Op]
    estimate: Estimate | None = None
    alone: bool = False


@attrs.frozen
class Row:
    """An operation that each of `times` boundaries runs. `bytes` holds the least and the most among the ranks.

    `ranks` counts those that run it, and `buffers` says what a step of a decode schedule moves.
    """

    boundaries: str
    times: int
    kind: str
    name: str
    round: int
    bytes: tuple[int, int]
    ranks: int
    buffers: str


@attrs.frozen
class Merge:
    """What all ranks together do to merge the decode attention of each of these boundaries."""

    boundaries: str
    sends: int
    payloads: int
    rounds: int
    writes: int


def trace(
    plan: files.PlanLike,
    model: str | None = None,
    *,
    decode: bool = False,
    batch: int | None = None,
    tokens: int | None = None,
    runs: Sequence[Run] = (),
) -> Trace:
    """Forward and backward, or with `decode` one cached token. The sizes default to the plan's example inputs.

    The closest of a profile's `runs` gives an estimate of the time.
    """
    for option, size in (("--batch", batch), ("--tokens", tokens)):
        if size is not None and not 1 <= size <= 2**24:
            raise PlanError(f"{option} must be from 1 to {2**24}, not {size}")
    loaded, built = weightless(files.load(plan), model)
    if findings := find_unsound(loaded, live_inventory(built.model, loaded)):
        raise UnsoundPlanError("\n".join(["the plan is unsound, so it has no run to trace:", *map(str, findings)]))
    if runs and loaded.stages:
        raise PlanError(
            "the estimate does not cover pipeline stages, whose time follows the schedule; "
            "leave out --profile, or use `python -m codegen layouts`"
        )
    loaded = as_simulated(loaded)
    sizes = loaded.own_axis_sizes
    run = closest_run(runs, _dtype_of(built.model), max(sizes.values(), default=1)) if runs else None
    if run and offloads(loaded):
        raise PlanError(
            "the estimate does not cover offloaded experts, whose time follows the cache; leave out --profile"
        )
    alone = run is not None and math.prod(sizes.values()) > _LISTED_RANKS
    with tempfile.TemporaryDirectory(prefix="codegen-trace-") as folder:
        prepared = prepare(built.model, emit_unchecked(loaded, Path(folder) / "generated"))
    inputs = meta_inputs(built, loaded)
    if not examples.has_layout(loaded.source.inputs):
        inputs = {name: _resized(value, batch, tokens) for name, value in inputs.items()}
    elif batch or tokens:
        raise PlanError("the plan's example has an image or the like, whose sizes --batch and --tokens cannot change")
    known: dict[object, Any] = {}

    def step(local: nn.Module, counted: Callable[[], Any] = contextlib.nullcontext) -> list[Op]:
        with without_numbers(loaded, known), torch.set_grad_enabled(not decode):
            arguments = prefill(local, inputs) if decode else training_inputs(inputs, loaded)
            if arguments is None:
                raise PlanError(f"--decode needs a model that generates with a cache, unlike {type(local).__name__}")
            with record(local) as log, counted():
                result = examples.call(local, arguments)
                ends = result["loss"] if loaded.parallel_dims.loss_parallel and not decode else result
                if terms := [tensor.sum() for _, tensor in tensors_in(ends) if tensor.requires_grad]:
                    torch.autograd.backward(terms)
        return log

    workload = Workload()
    try:
        with without_warnings():
            logs = [] if alone else simulate(built.model, prepared, step)
            if run:
                first, axes = twin(built.model), {name: workload.axis(name, size) for name, size in sizes.items()}
                if loaded.parallel_dims.tp_on_ep:
                    axes = with_ep_on_tp(axes["tp"], workload.axis("ep", sizes["tp"]))
                parallelize(first, prepared, axes)
                first.register_forward_pre_hook(workload.model_input, with_kwargs=True)
                own = step(first, workload.counted)
                logs = logs or [own]
    except CodegenError:
        raise
    except Exception as error:
        how = "on meta tensors" + " as its first rank alone, which needs sizes that the ranks divide" * alone
        raise PlanError(f"the model does not run this step {how}: {first_line(error)}") from error
    shapes = {name: tuple(value.shape) for name, value in inputs.items() if isinstance(value, Tensor)}
    return Trace(shapes, [op for log in logs for op in log], estimate(workload, run) if run else None, alone)


def fold(ops: Sequence[Op]) -> list[Row]:
    """One row for an operation that equal layers share, in the order of first use."""
    sizes: dict[tuple[str, str, str, int, str, int], list[int]] = defaultdict(list)
    repeats: Counter[object] = Counter()
    for op in _by_round(ops):
        key = op.boundary, op.kind, op.name, op.round, _buffers(op)
        repeats[op.rank, key] += 1
        sizes[*key, repeats[op.rank, key]].append(op.bytes)
    groups: dict[tuple[str, str, int, tuple[int, int], int, str, object], list[str]] = defaultdict(list)
    for (boundary, kind, name, turn, buffers, repeat), found in sizes.items():
        alike = paths.family(boundary), repeat
        groups[kind, name, turn, (min(found), max(found)), len(found), buffers, alike].append(boundary)
    return [Row(", ".join(paths.compress(members)), len(members), *key[:6]) for key, members in groups.items()]


def merges(ops: Sequence[Op]) -> list[Merge]:
    steps: dict[str, list[Op]] = defaultdict(list)
    for op in ops:
        if op.name in ("send", "write") and _buffers(op):  # a send between stages has none
            steps[op.boundary].append(op)
    groups: dict[tuple[int, int, int, int], list[str]] = defaultdict(list)
    for boundary, found in steps.items():
        sends = [op for op in found if op.name == "send"]
        payloads, rounds = sum(op.payloads or 0 for op in sends), len({op.round for op in sends})
        groups[len(sends), payloads, rounds, len(found) - len(sends)].append(boundary)
    return [Merge(", ".join(paths.compress(members)), *counts) for counts, members in groups.items()]


def _by_round(ops: Sequence[Op]) -> list[Op]:
    """The ranks take different steps of a schedule. Those go together, where the boundary's first one is."""
    first: dict[str, int] = {}
    places = [
        (first.setdefault(op.boundary, at), op.round, {"send": 1, "receive": 2}.get(op.name, 0))
        if _buffers(op)
        else (at, 0, 0)
        for at, op in enumerate(ops)
    ]
    return [op for _, op in sorted(zip(places, ops, strict=True), key=lambda pair: pair[0])]


def _buffers(op: Op) -> str:
    """In words that are the same on all ranks, so that their rows fold."""
    if op.name == "receive" and op.destination:
        return f"-> {op.destination.partition(':')[0]}"
    source = op.source or ""
    source = f"{source.count(' + ') + 1} partials" if " + " in source else source
    return f"{source} -> {op.destination or 'peer'}" if source else ""


def _dtype_of(model: nn.Module) -> str:
    """That of its largest parameter."""
    largest = max(model.parameters(), key=Tensor.numel, default=torch.empty(0))
    return str(largest.dtype).removeprefix("torch.")


def _resized(value: Any, batch: int | None, tokens: int | None) -> Any:
    if not isinstance(value, Tensor) or not value.dim():
        return value
    shape = [batch or len(value), *value.shape[1:]]
    if tokens and value.dim() > 1 and not value.is_floating_point():
        shape[1] = tokens
    return value.new_empty(shape)
