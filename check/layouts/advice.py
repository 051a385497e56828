"""What would fit, where nothing does. Each suggestion is the result of another search."""

from collections.abc import Iterator

import attrs

from codegen.check.layouts.candidate import Candidate
from codegen.check.layouts.estimator import Estimator
from codegen.check.layouts.job import Job, Wishes
from codegen.check.layouts.search import Ranking, search
from codegen.plan.records import MAX_RANKS

_SHARDINGS = 3  # those that came nearest
_LORA = 16


def remedies(estimator: Estimator, ranking: Ranking) -> Iterator[tuple[str, Candidate]]:
    """The options to give, and the best layout with them."""
    job = estimator.job
    nearest = list(dict.fromkeys(each.layout.sharding for each in ranking.candidates))[:_SHARDINGS]

    def fitting(other: Job, base: Estimator = estimator, widely: bool = False) -> Candidate | None:
        best = search(base.for_job(other), None if widely else nearest).candidates[:1]
        return next((each for each in best if each.fits), None)

    if job.wishes != Wishes() and (best := fitting(attrs.evolve(job, wishes=Wishes()), widely=True)):
        yield "no options that fix the layout", best
    ranks = job.ranks
    while (ranks := 2 * ranks) <= 4 * MAX_RANKS:
        batch = max(job.batch, ranks) if job.trains else job.batch
        larger = attrs.evolve(job, ranks=ranks, batch=batch, wishes=attrs.evolve(job.wishes, dp=None))
        # Up to a host's worth, more ranks allow shardings that have not been tried.
        if best := fitting(larger, widely=ranks <= (estimator.machine.ranks_per_host or 8)):
            others = f" --batch {batch}" * (batch != job.batch) + f" --dp {best.layout.dp}" * bool(job.wishes.dp)
            yield f"--ranks {ranks}{others}", best
            break
        if ranks <= (estimator.machine.ranks_per_host or 8):
            nearest = list(dict.fromkeys(key[0] for key in reversed(estimator.steps)))[: 2 * _SHARDINGS]
    nearest = list(dict.fromkeys(each.layout.sharding for each in ranking.candidates))[:_SHARDINGS]
    if job.trains and job.optimizer == "adamw" and (best := fitting(attrs.evolve(job, optimizer="adamw-8bit"))):
        yield "--optimizer adamw-8bit", best
    adapted = estimator.for_job(attrs.evolve(job, lora=job.lora or _LORA)) if job.trains else estimator
    lora = f"--lora {_LORA} " * (adapted.job.lora != job.lora)
    if lora and (best := fitting(adapted.job, adapted)):
        yield lora.strip(), best
    for bits in (bits for bits in (8, 4) if bits < (job.bits or 16)):
        if best := fitting(attrs.evolve(adapted.job, bits=bits), adapted):
            yield f"{lora}--bits {bits}", best
            break
