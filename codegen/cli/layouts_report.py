"""What `layouts` prints."""

from collections.abc import Iterator, Sequence

import attrs
from rich.table import Column, Table

from codegen.check.layouts import wording
from codegen.check.layouts.candidate import Candidate
from codegen.check.layouts.estimator import Estimator
from codegen.check.layouts.job import Job
from codegen.check.layouts.search import Ranking, best_of_each_mesh
from codegen.check.layouts.wording import duration, gigabytes
from codegen.cli.terminal import console
from codegen.plan.findings import printable

_AXES = ("dp", "pp", "cp", "ep", "tp")
_UNFIT_ROWS = 3
# From `python -m benchmarks.layouts`; a test holds these to its results.
MEASURED_ERRORS = {"memory": 0.1, "cpu_time": 0.1, "published_time": 0.1}


def print_ranking(estimator: Estimator, ranking: Ranking, top: int, freeze_command: str) -> None:
    job, machine, candidates = estimator.job, estimator.machine, ranking.candidates
    best, name = candidates[0], type(estimator.subject.model).__name__
    print(printable(f"{name} on {job.ranks:,} x {machine.title}, with {gigabytes(machine.memory)} each"))
    print(f"{wording.job_text(job)}\n")

    sizes = (Column(title, justify="right", no_wrap=True) for title in ("", *_AXES))
    titles = ("peak", "step", "tokens/s") if job.trains else ("peak", "token", "sequences")
    figures = (Column(title, justify="right", no_wrap=True) for title in titles)
    table = Table(*sizes, "with", *figures, "why", box=None, pad_edge=False)
    rows = best_of_each_mesh(candidates)
    fitting = sum(each.fits for each in rows)
    shown = sorted({*range(min(top, len(rows))), *range(fitting, min(fitting + _UNFIT_ROWS, len(rows)))})
    for at in shown:
        each = rows[at]
        rate = each.sequences if each.sequences is not None else job.batch * (job.tokens or 1) / each.step_seconds
        axes = (str(each.layout.as_json()[axis]) for axis in _AXES)
        estimates = gigabytes(each.memory.total), duration(each.step_seconds), f"{rate:,.0f}"
        why = wording.verdict(each, best, job, machine)
        table.add_row(str(at + 1), *axes, wording.options_text(each.layout, job), *estimates, why)
    console().print(table)
    if len(shown) < len(rows):
        print(f"{fitting} of {len(rows)} layouts fit; --top or --json lists more")
    for reason, names in ranking.left_out.items():
        print(printable(f"left out {'; '.join(names)}: {reason}"))

    print(f"\n{'best' if best.fits else 'nearest'}: {wording.layout_text(best.layout, job)}")
    memory = (f"{part} {gigabytes(size)}" for part, size in attrs.asdict(best.memory).items() if size)
    print(f"  the fullest rank at its peak: {', '.join(memory)}")
    print(f"  time: {', '.join(f'{part} {duration(seconds)}' for part, seconds in best.seconds.items() if seconds)}")
    if best.prompt_seconds:
        print(f"  reading a prompt of that length takes {duration(best.prompt_seconds)}")
    for line in _steps(estimator, best, freeze_command) if best.fits else ():
        print(printable(f"  {line}"))
    errors = {name: f"{error:.0%}" for name, error in MEASURED_ERRORS.items()}
    print(
        f"\nAll figures are estimates. Against real training runs on CPUs, memory was within {errors['memory']} and "
        f"time within {errors['cpu_time']}.\nAgainst published training runs on GPUs, time was within "
        f"{errors['published_time']}. The error of serving is not measured."
    )
    if machine.device and not machine.runs:
        print(f"The hardware's figures are from {machine.device.source}.")


def _steps(estimator: Estimator, best: Candidate, freeze_command: str) -> Iterator[str]:
    job, layout = estimator.job, best.layout
    yield freeze_command
    yield f"mesh = {wording.mesh_code(layout, estimator.machine)}"
    if job.trains and layout.pp > 1:
        yield f'step = codegen.pipeline(model, microbatches={layout.micro_batches}, schedule="{layout.schedule}")'


def remedy_lines(remedies: Sequence[tuple[str, Candidate]], job: Job) -> list[str]:
    lines = [
        f"  {how}: {gigabytes(it.memory.total)} with {wording.layout_text(it.layout, job)}" for how, it in remedies
    ]
    if not lines:
        return ["\nNothing fits, and neither more ranks nor narrower weights help. Try fewer --tokens."]
    return ["\nNothing fits. These would:", *lines]
