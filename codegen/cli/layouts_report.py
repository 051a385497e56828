"""What `layouts` prints."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs
from rich.table import Column, Table

from codegen.check.layouts import wording
from codegen.check.layouts.candidate import Candidate
from codegen.check.layouts.estimator import Estimator
from codegen.check.layouts.job import Job, Layout
from codegen.check.layouts.machine import Machine
from codegen.check.layouts.search import Ranking, best_of_each_mesh
from codegen.check.layouts.wording import duration, gigabytes
from codegen.cli.terminal import console
from codegen.plan.findings import printable

_AXES = ("dp", "pp", "cp", "ep", "tp")
_UNFIT_ROWS = 3
_WIDE = 130
# The median and the largest, from layouts.json and layouts_published.json in benchmarks/results. A test compares them.
MEASURED_ERRORS = {
    "memory on CPUs": (0.005, 0.03),
    "a training step on CPUs": (0.142, 0.27),
    "a training step on GPUs": (0.179, 1.1),
    "a token on CPUs": (0.238, 0.46),
    "a token on GPUs": (0.429, 0.5),
}


def print_json(estimator: Estimator, ranking: Ranking, freeze_command: Callable[[Layout], str]) -> None:
    """One candidate on each line."""
    errors = {name: {"median": usual, "largest": most} for name, (usual, most) in _errors(estimator).items()}
    rows = [
        each.as_json()
        | {"reason": wording.verdict(each, ranking.candidates[0], estimator.job, estimator.machine)}
        | {"mesh": each.layout.mesh, "freeze": freeze_command(each.layout)}
        | {"estimate": True, "measured_errors": errors}
        for each in ranking.candidates
    ]
    print("[" + ",\n ".join(map(json.dumps, rows)) + "]")


def _errors(estimator: Estimator) -> dict[str, tuple[float, float]]:
    step = "a training step" if estimator.job.trains else "a token"
    names = "memory on CPUs", f"{step} on {'GPUs' if estimator.machine.is_gpu else 'CPUs'}"
    return {name: MEASURED_ERRORS[name] for name in names}


def print_ranking(estimator: Estimator, ranking: Ranking, top: int, freeze_command: str) -> None:
    job, machine, candidates = estimator.job, estimator.machine, ranking.candidates
    best, name = candidates[0], type(estimator.subject.model).__name__
    print(printable(f"{name} on {job.ranks:,} x {machine.title}, with {gigabytes(machine.memory)} each"))
    print(f"{wording.job_text(job)}\n")

    rows = best_of_each_mesh(candidates)
    fitting = sum(each.fits for each in rows)
    shown = sorted({*range(min(top, len(rows))), *range(fitting, min(fitting + _UNFIT_ROWS, len(rows)))})
    _print_table({at + 1: rows[at] for at in shown}, job, machine)
    if len(shown) < len(rows):
        print(f"{fitting} of {len(rows)} layouts fit; --top or --json lists more")
    for reason, names in ranking.left_out.items():
        print(printable(f"left out {'; '.join(names)}: {reason}"))

    print(f"\n{'best' if best.fits else 'nearest'}: {wording.layout_text(best.layout, job)}")
    memory = (f"{part} {gigabytes(size)}" for part, size in attrs.asdict(best.memory).items() if size)
    print(f"  the fullest rank at its peak: {', '.join(memory)}")
    print(f"  time: {', '.join(f'{part} {duration(seconds)}' for part, seconds in best.seconds.items() if seconds)}")
    if best.prompt_seconds:
        prompts = f"{best.layout.micro_batch} at a time (--micro-batch)"
        print(f"  a replica reads its prompts {prompts}, in {duration(best.prompt_seconds)}")
    for line in _steps(estimator, best, freeze_command) if best.fits else ():
        print(printable(f"  {line}"))
    errors = (f"{usual:.1%} (at most {most:.0%}) for {name}" for name, (usual, most) in _errors(estimator).items())
    print(f"\nAll figures are estimates. The median error was {', and '.join(errors)}.")
    if not machine.ranks_per_host:
        print("All ranks are taken to be on the profile's host.")
    if machine.device and not machine.runs:
        print(f"The hardware's figures are from {machine.device.source}.")


def _print_table(rows: Mapping[int, Candidate], job: Job, machine: Machine) -> None:
    """In a narrow terminal, a row's words share one column."""
    is_narrow = (terminal := console()).width < _WIDE
    titles = ("peak", "step", "tokens/s") if job.trains else ("peak", "token", "sequences")
    figures = (Column(title, justify="right", no_wrap=True) for title in ("", *_AXES, *titles))
    table = Table(*figures, *(["with; why"] if is_narrow else ["with", "why"]), box=None, padding=(0, 1, 0, 0))
    for place, each in rows.items():
        rate = each.sequences if each.sequences is not None else job.batch * (job.tokens or 1) / each.step_seconds
        axes = (str(each.layout.as_json()[axis]) for axis in _AXES)
        estimates = gigabytes(each.memory.total), duration(each.step_seconds), f"{rate:,.0f}"
        words = wording.options_text(each.layout, job), wording.verdict(each, rows[1], job, machine)
        table.add_row(str(place), *axes, *estimates, *(["; ".join(words)] if is_narrow else words))
    terminal.print(table)


def _steps(estimator: Estimator, best: Candidate, freeze_command: str) -> Iterator[str]:
    job, layout = estimator.job, best.layout
    yield freeze_command
    yield f"mesh = {wording.mesh_code(layout, estimator.machine)}"
    if job.trains and layout.pp > 1:
        yield f'step = codegen.pipeline(model, microbatches={layout.micro_batches}, schedule="{layout.schedule}")'
    if layout.compiled and estimator.subject.generates:
        yield "codegen.compile_decode(model)"


def remedy_lines(remedies: Sequence[tuple[str, Candidate]], job: Job) -> list[str]:
    lines = [
        f"  {how}: {gigabytes(it.memory.total)} with {wording.layout_text(it.layout, job)}" for how, it in remedies
    ]
    if not lines:
        return ["\nNothing fits, and neither more ranks nor narrower weights help. Try fewer --tokens."]
    return ["\nNothing fits. These would:", *lines]
