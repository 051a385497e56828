"""Verify, from the plan to the report."""

import contextlib
import math
import tempfile
from collections.abc import Callable
from pathlib import Path

import attrs
import torch

from codegen.check.soundness import find_unsound
from codegen.check.verify.judge import Judge
from codegen.check.verify.rank import PREPARING, Outcome, Position, run_rank
from codegen.check.verify.report import Mismatch, Report
from codegen.check.verify.shrink import Scaled, shrink
from codegen.check.verify.subject import emit_unchecked, mesh_sizes, parameter_count, weightless
from codegen.harness.ranks import LocalRanks, RankFailure
from codegen.harness.steps import example_inputs
from codegen.plan import files
from codegen.plan.errors import CodegenError, InstallError, PlanError
from codegen.runtime.install.model_checks import live_inventory
from codegen.runtime.install.validation import prepare

_GIB = 2**30
_TIMEOUT_SECONDS = 900.0
_MAX_RANKS = 64


def verify(
    plan: files.PlanLike,
    model: str | None = None,
    *,
    memory_gib: float = 4.0,
    device: str = "cpu",
    pool: LocalRanks | None = None,
    progress: Callable[[str], object] = lambda _: None,
) -> Report:
    """A model that would need more than `memory_gib` is shrunk. `pool` holds ranks that are already running."""
    progress("reading the plan")
    loaded = files.load(plan)
    ranks = math.prod(mesh_sizes(loaded).values())
    if ranks > _MAX_RANKS:
        raise PlanError(f"the plan is for {ranks} ranks, and verify starts at most {_MAX_RANKS}")
    if device == "cuda" and torch.cuda.device_count() < ranks:
        raise PlanError(f"--device cuda needs a GPU for each of {ranks} ranks, and found {torch.cuda.device_count()}")
    loaded, built = weightless(loaded, model)
    example_inputs(built, loaded)
    unsound = tuple(find_unsound(loaded, live_inventory(built.model, loaded)))

    scaled = Scaled(loaded, built.model)
    if _gib(scaled, ranks) > memory_gib:
        progress("shrinking the model")
        scaled = shrink(scaled)
        if (needed := _gib(scaled, ranks)) > memory_gib:
            raise PlanError(
                f"the smallest faithful model needs about {needed:.2g} GiB, over the budget of {memory_gib:g} GiB"
                f"{''.join(f'; {note}' for note in scaled.notes)}; raise --memory, or pass --full-size"
            )
    report = Report(ranks, parameter_count(scaled.model), unsound, shrunk=scaled.changes, notes=scaled.notes)

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="codegen-verify-"))) / "generated"
        try:
            sites = prepare(scaled.model, emit_unchecked(scaled.plan, folder)).sites
        except CodegenError as error:
            if not unsound and not isinstance(error, InstallError):
                raise
            where = unsound[0].where if unsound else scaled.named("")
            return attrs.evolve(report, mismatches=(Mismatch("install", where, str(error).splitlines()[0]),))
        running = pool or stack.enter_context(LocalRanks(ranks, timeout=_TIMEOUT_SECONDS, imports_main=False))

        def attempt(dtype: torch.dtype) -> Report:
            outcomes = _run(running, scaled, folder, device, dtype, progress)
            if isinstance(outcomes, Mismatch):
                return attrs.evolve(report, mismatches=(outcomes,))
            compared, mismatches = Judge(scaled.plan, sites, outcomes, scaled.named).verdict()
            notes = (*report.notes, *outcomes[0].notes)
            return attrs.evolve(report, compared=tuple(compared), mismatches=tuple(mismatches), notes=notes)

        progress(f"starting {ranks} ranks")
        first = attempt(torch.float32)
        if first.mismatches and first.compared and not unsound:
            # Rounding can tip a ReLU or a router the other way. A fault of the plan survives more digits.
            with contextlib.suppress(PlanError):
                second = attempt(torch.float64)
                if not second.mismatches and len(second.compared) >= len(first.compared):
                    note = f"float32 rounding made {first.mismatches[0].boundary} differ; the figures are for float64"
                    return attrs.evolve(second, notes=(*second.notes, note))
        return first


def _gib(scaled: Scaled, ranks: int) -> float:
    """Each rank holds the full weights and gradients, and its share of both."""
    return parameter_count(scaled.model) * 4 * 2 * (ranks + 1) / _GIB


def _run(
    pool: LocalRanks, scaled: Scaled, folder: Path, device: str, dtype: torch.dtype, progress: Callable[[str], object]
) -> list[Outcome] | Mismatch:
    positions: dict[int, Position] = {}

    def moved(position: Position) -> None:
        positions[position.rank] = position
        if position.rank == 0:
            progress(f"{position.stage} {scaled.named(position.boundary) if position.boundary else ''}")

    try:
        outcomes = pool.run(run_rank, folder, device, dtype, on_message=moved)
    except RankFailure as failure:
        at = positions.get(failure.rank)
        if at is None or at.stage == PREPARING:
            raise PlanError(f"the model could not be set up: {failure}") from None
        return Mismatch(at.stage, scaled.named(at.boundary), f"rank {failure.rank} crashed: {failure.cause}")
    if isinstance(reason := outcomes[0], str):
        hint = "; this is the shrunk model, so try --full-size" if scaled.changes else ""
        raise PlanError(f"the model does not run in one process on its example inputs: {reason}{hint}")
    return outcomes
