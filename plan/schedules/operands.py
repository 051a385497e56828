"""Whether the buffers are well declared, and each step alone fits those that it names."""

import re

from codegen.plan.errors import suggestion
from codegen.plan.schedules.records import LOCAL_SPACES, PAYLOAD_SHAPES, Buffer, Schedule, ScheduleError, Step, payloads

_NAME = re.compile(r"[A-Za-z_]\w{0,39}(\.[mlo])?", re.ASCII)
_LONGEST = 4096
_FIELDS = {
    "load": ("dst", "src"),
    "send": ("src", "peer"),
    "receive": ("dst", "peer"),
    "merge": ("dst", "src"),
    "copy_to": ("dst", "src"),
    "write": ("dst", "src"),
    "broadcast": ("dst", "peer"),
}
_OUTPUT = Buffer(("rows", "width"), "model", "output")


def check_operands(schedule: Schedule, size: int) -> None:
    for name, buffer in schedule.buffers.items():
        _check_buffer(schedule, name, buffer)
    known: set[tuple[str, str | None, tuple[str, ...]]] = set()
    for index, step in enumerate(schedule.steps):
        try:
            _check_fields(step, size, last=index == len(schedule.steps) - 1)
            if (operands := (step.op, step.dst, step.src)) not in known:
                known.add(operands)
                _check_names(schedule, step)
        except ScheduleError as error:
            raise ScheduleError(f"{schedule.place(index)}: {error}", error.fix) from None


def _check_buffer(schedule: Schedule, name: str, buffer: Buffer) -> None:
    if not _NAME.fullmatch(name):
        raise ScheduleError(f"a buffer's name is a plain word, alone or with .m, .l or .o, unlike {name[:60]!r}")
    if any(member in schedule.buffers for member in payloads(name)):
        raise ScheduleError(f"{name} names both a buffer and a partial")
    symbols = ["rows", "width"] + ["keys"] * (buffer.space == "cache")
    fit = all(extent in symbols or (type(extent) is int and 1 <= extent <= _LONGEST) for extent in buffer.shape)
    if not fit or len(buffer.shape) != 2:
        raise ScheduleError(f"the shape of {name} needs two extents, each {', '.join(symbols)} or 1 to {_LONGEST}")


def _check_fields(step: Step, size: int, last: bool) -> None:
    given = {"dst": step.dst is not None, "src": bool(step.src), "peer": step.peer is not None}
    if tuple(field for field in given if given[field]) != _FIELDS[step.op]:
        raise ScheduleError(f"a {step.op} takes {' and '.join(_FIELDS[step.op])}")
    if step.src and (len(step.src) > 1) != (step.op == "merge"):
        raise ScheduleError(f"a {step.op} takes {'two or more sources' if step.op == 'merge' else 'one source'}")
    for rank in (step.rank, step.peer):
        if rank is not None and not 0 <= rank < size:
            raise ScheduleError(f"there is no rank {rank} at cp={size}")
    if step.op in ("send", "receive") and step.rank in (None, step.peer):
        raise ScheduleError("it needs a rank, other than its peer")
    if step.op == "broadcast" and (step.rank is not None or not last):
        raise ScheduleError("a broadcast is the last step, and every rank takes it")


def _check_names(schedule: Schedule, step: Step) -> None:
    buffers, target = schedule.buffers, step.dst or ""
    names = [*([] if step.dst is None else [step.dst]), *step.src]
    for name in names:
        if missing := [member for member in schedule.members(name) if member not in buffers]:
            unknown = name if len(missing) == len(PAYLOAD_SHAPES) else missing[0]
            hint = suggestion(unknown, {*buffers, *(known.partition(".")[0] for known in buffers)} - {name})
            raise ScheduleError(f"the buffer {unknown[:60]!r} is not declared{hint}")
    match step.op:
        case "copy_to":
            _check_copy(schedule, target, step.src[0])
        case "load":
            if step.src[0] not in buffers or buffers[step.src[0]].space != "cache":
                raise ScheduleError(f"{step.src[0]} is not in the space cache")
            _check_partial(schedule, target)
            if buffers[payloads(target)[0]].space != "persistent":
                raise ScheduleError(f"{target} runs on from tile to tile, so it must be persistent")
        case "write" | "broadcast":
            if buffers.get(target) != _OUTPUT:
                raise ScheduleError(f"{target} must be {_OUTPUT}, in the space output")
            for name in step.src:
                _check_partial(schedule, name)
        case _:
            for name in names:
                _check_partial(schedule, name)


def _check_copy(schedule: Schedule, dst: str, src: str) -> None:
    buffers, targets, sources = schedule.buffers, schedule.members(dst), schedule.members(src)
    for end, names in (("destination", targets), ("source", sources)):
        for name in names:
            if buffers[name].space not in LOCAL_SPACES:
                cause = f"its {end} {name} is not local, but in the space {buffers[name].space}"
                raise ScheduleError(cause, "reach the cache by load, and the output by write")
    if len(targets) != len(sources):
        raise ScheduleError("the shapes differ: one end is a partial of three buffers, and the other a single buffer")
    for target, source in zip(targets, sources, strict=True):
        for field in ("shape", "dtype"):
            if getattr(buffers[target], field) != getattr(buffers[source], field):
                cause = f"the {field}s differ: {target} is {buffers[target]}, and {source} is {buffers[source]}"
                raise ScheduleError(cause, "declare both ends of a copy alike")


def _check_partial(schedule: Schedule, name: str) -> None:
    if name in schedule.buffers:
        raise ScheduleError(f"{name} is a single buffer, and the step needs a partial: NAME.m, NAME.l and NAME.o")
    spaces = {schedule.buffers[member].space for member in payloads(name)}
    if len(spaces) > 1 or not spaces <= {*LOCAL_SPACES}:
        raise ScheduleError(f"the buffers of {name} travel as one message, so they must be local and in one arena")
    for member, shape in zip(payloads(name), PAYLOAD_SHAPES.values(), strict=True):
        buffer = schedule.buffers[member]
        if buffer != (wanted := Buffer(shape, "float32", buffer.space)):
            raise ScheduleError(f"{member} is {buffer}, and must be {wanted}")
