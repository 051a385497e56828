"""Whether the schedules that merge decode attention deliver every rank's part exactly once."""

from collections.abc import Iterator

from codegen.check.soundness.subject import Subject
from codegen.plan.builtins import builtin_axis
from codegen.plan.findings import Finding
from codegen.plan.schedules import KEYWORD, ScheduleError, check, schedule_of


def find(subject: Subject) -> Iterator[Finding]:
    size = subject.plan.parallel_dims.cp_size
    errors: dict[str, ScheduleError | None] = {}
    for site in subject.boundaries:
        injection = site.contract.injection
        if injection and injection.inner_wrapper and builtin_axis(injection) == "cp":
            value = injection.inner_wrapper.keywords.get(KEYWORD)
            if (key := repr(value)) not in errors:
                errors[key] = _error_in(value, size)
            if error := errors[key]:
                yield Finding("schedule", site.path, f"{KEYWORD}: {error}", error.fix)


def _error_in(value: object, size: int) -> ScheduleError | None:
    try:
        check(schedule_of(value, size), size)
    except ScheduleError as error:
        return error
    return None
