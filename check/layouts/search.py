"""Goes through the meshes, and finds the best way to run each. docs/layouts.md lists what is tried."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeVar

import attrs

from codegen.check.layouts.candidate import Candidate
from codegen.check.layouts.estimator import Estimator
from codegen.check.layouts.job import Layout, Sharding
from codegen.check.layouts.pipeline import StageError, can_run
from codegen.plan.errors import PlanError

T = TypeVar("T")
_MOST_TP = 16
_CP_TOKENS, _CP_TOKENS_WITH_EP = 2048, 8192  # the fewest that a rank is left with
_CHUNKS = (1, 2, 4, 8)  # stages on one rank
_TRACED_AGAIN = 3


@attrs.frozen
class Ranking:
    """`left_out` maps each reason why something cannot be derived or run to what it holds for."""

    candidates: list[Candidate]
    left_out: dict[str, list[str]]


def search(
    estimator: Estimator, among: Collection[Sharding] | None = None, say: Callable[[str], None] = lambda _: None
) -> Ranking:
    """Best first. The first few are traced at their own batch size."""
    found, left_out = list[Candidate](), dict[str, dict[str, None]]()
    for sharding in _shardings(estimator) if among is None else among:
        say(f"tracing {sharding}")
        for mesh in _meshes(estimator, sharding):
            try:
                found += _candidates(estimator, mesh)
            except StageError as error:
                left_out.setdefault(str(error), {})[f"pp {mesh.pp}"] = None
            except PlanError as error:
                left_out.setdefault(str(error), {})[str(sharding)] = None
                break
    exact: set[Layout] = set()
    while True:
        found.sort(key=lambda candidate: candidate.standing)
        at = next((at for at, each in enumerate(found[:_TRACED_AGAIN]) if each.layout not in exact), None)
        if at is None:
            return Ranking(found, {reason: list(names) for reason, names in left_out.items()})
        exact.add(found[at].layout)
        found[at] = estimator.estimate(found[at].layout, exact=True)


def best_of_each_mesh(ranked: Iterable[Candidate]) -> list[Candidate]:
    first: dict[object, Candidate] = {}
    for each in ranked:
        first.setdefault((each.layout.sharding, each.layout.dp, each.layout.fsdp, each.layout.pp), each)
    return list(first.values())


def _divisors(number: int, most: float = math.inf) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted(each for each in {*small, *(number // each for each in small)} if each <= most)


def _or(wish: T | None, choices: Iterable[T]) -> list[T]:
    return list(choices) if wish is None else [wish]


def _shardings(estimator: Estimator) -> Iterator[Sharding]:
    job, subject, wishes = estimator.job, estimator.subject, estimator.job.wishes
    inside, tokens = job.ranks // (wishes.dp or 1) // (wishes.pp or 1), job.tokens or 0
    most_cp = max(2, tokens // _CP_TOKENS) if tokens > 4 else 1
    for tp, cp in itertools.product(_or(wishes.tp, _divisors(inside, _MOST_TP)), _or(wishes.cp, _divisors(inside))):
        if inside % (tp * cp) or (wishes.dp and wishes.pp and tp * cp != inside) or (cp > most_cp and not wishes.cp):
            continue
        spreads = wishes.ep is None and job.ranks > 1 and (cp == 1 or wishes.cp or tokens >= cp * _CP_TOKENS_WITH_EP)
        for ep in _or(wishes.ep, _divisors(job.ranks, max(1, subject.experts) if spreads else 1)):
            yield from _with_options(estimator, Sharding(tp, cp, ep))


def _with_options(estimator: Estimator, plain: Sharding) -> Iterator[Sharding]:
    """Each needs a freeze. So beside cp or ep, only the one that saves the most memory is tried, if it is derived."""
    job, wishes = estimator.job, estimator.job.wishes
    sequences = _or(wishes.sequence_parallel, [True, False] if job.trains else [False]) if plain.tp > 1 else [False]
    has_loss = plain.tp * plain.cp > 1
    losses = _or(wishes.loss_parallel, [True, False] if job.trains else [False]) if has_loss else [False]
    options = [attrs.evolve(plain, sequence_parallel=s, loss_parallel=loss) for s in sequences for loss in losses]
    if next(_meshes(estimator, plain), None) is None:
        return
    first = next((each for each in options if _is_derived(estimator, each)), options[-1])
    yield first
    if plain.cp * plain.ep == 1:
        yield from (each for each in options[options.index(first) + 1 :] if not each.sequence_parallel)


def _is_derived(estimator: Estimator, sharding: Sharding) -> bool:
    try:
        estimator.subject.plan(sharding)
    except PlanError:
        return False
    return True


def _meshes(estimator: Estimator, sharding: Sharding) -> Iterator[Layout]:
    job, wishes = estimator.job, estimator.job.wishes
    outside, rest = divmod(job.ranks, sharding.tp * sharding.cp)
    for pp in _or(wishes.pp, _divisors(outside, estimator.subject.depth)) if not rest else ():
        dp, rest = divmod(outside, pp)
        if rest or wishes.dp not in (None, dp) or dp % sharding.spans["dp"] or (job.trains and dp > job.batch):
            continue
        for fsdp in _or(wishes.fsdp, [False, True]) if job.trains and dp > 1 else [False]:
            yield Layout(sharding, dp, fsdp, pp, pp)


def _candidates(estimator: Estimator, mesh: Layout) -> list[Candidate]:
    """One for each kind of checkpointing and number of stages, at its best micro-batch size.

    Checkpointing only ever adds work, so it is tried only where the fastest way without it does not fit.
    """
    job, wishes = estimator.job, estimator.job.wishes
    if not job.trains:
        # `compile_decode` refuses stages and cp, and replicas that share their experts generate eagerly.
        compiled = job.compiled and estimator.subject.can_compile
        compiled &= mesh.pp * mesh.sharding.cp * mesh.sharding.spans["dp"] == 1
        prompts = min(wishes.micro_batch or 1, math.ceil(job.batch / mesh.dp))
        return [estimator.estimate(attrs.evolve(mesh, micro_batch=prompts, compiled=compiled))]
    found, ways = dict[object, list[Candidate]](), list(_ways(estimator, mesh))
    for saving in _or(wishes.checkpointing, ("none", "full", "selective")) if ways else ():
        try:
            tried = _estimated(estimator, [attrs.evolve(way, checkpointing=saving) for way in ways])
        except PlanError:
            if not found:
                raise
            continue  # not every model can run a layer twice
        for each in tried:
            found.setdefault((saving, each.layout.stages), []).append(each)
        is_enough = saving == "none" and min(tried, key=lambda each: each.step_seconds).fits
        if is_enough or (saving == "full" and not any(each.fits for each in tried)):
            break
    return [min(alike, key=lambda each: each.standing) for alike in found.values()]


def _estimated(estimator: Estimator, layouts: Iterable[Layout]) -> list[Candidate]:
    """A number of stages or a batch size that cannot be estimated leaves the others."""
    found, errors = [], []
    for layout in layouts:
        try:
            found.append(estimator.estimate(layout))
        except PlanError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    return found


def _ways(estimator: Estimator, mesh: Layout) -> Iterator[Layout]:
    """The micro-batch sizes, and under pp the schedules."""
    job, wishes, pp = estimator.job, estimator.job.wishes, mesh.pp
    own = math.ceil(job.batch / mesh.dp)
    counts = [pp * chunks for chunks in _CHUNKS if chunks == 1 or _can_split(estimator, pp * chunks)] if pp > 1 else []
    for size in _or(wishes.micro_batch, _divisors(own, estimator.largest_batch(mesh.sharding))):
        way = attrs.evolve(mesh, micro_batch=size, micro_batches=math.ceil(own / size))
        if size > own:
            continue
        if pp == 1:
            yield way
        for stages in _or(wishes.stages, counts) if pp > 1 else ():
            schedules = _or(wishes.schedule, ("1f1b", "interleaved", "gpipe"))
            usable = (name for name in schedules if stages % pp == 0 and can_run(name, pp, stages, way.micro_batches))
            yield from (attrs.evolve(way, stages=stages, schedule=name) for name in itertools.islice(usable, 1))


def _can_split(estimator: Estimator, count: int) -> bool:
    """Beside the layers, the embedding and the head can each be a stage."""
    try:
        return count <= estimator.subject.depth + 2 and bool(estimator.subject.stage_of_layers(count))
    except PlanError:
        return False
