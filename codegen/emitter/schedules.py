"""A decode schedule in the generated file: a remark for each round, and the value that names it."""

import json
from collections import defaultdict

from codegen.emitter.layout import Code, literal, string
from codegen.emitter.steps import Scope, Step
from codegen.plan.schedules import KEYWORD, Program, check, default_kind, schedule_of

_LISTED = 8


def rendered(scope: Scope) -> tuple[list[Step], Code]:
    """The remarks to put before the wrapper's call, and the value of its `decode_merge` argument."""
    injection, size = scope.contract.injection, scope.sizes.get("cp", 1)
    value = injection.inner_wrapper.keywords.get(KEYWORD) if injection and injection.inner_wrapper else None
    value = default_kind(size) if value is None else value
    program = check(schedule_of(value, size), size)
    if isinstance(value, str):
        name, code = value, string(value)
    else:
        name = code = scope.namespace.constant(literal(json.loads(json.dumps(value))), KEYWORD.upper())
    remarks = [f"Decoding: each rank attends over its 1/{size} of the cache; merged by {name}."]
    if value == "two_level" and size > 1:
        remarks.append("A tree within each host, then one between hosts. On a single host:")
    remarks += [*_rounds(program, size), _ending(program)]
    return [Step(None, None, remark) for remark in remarks], code


def _rounds(program: Program, size: int) -> list[str]:
    sends: dict[int, list[str]] = defaultdict(list)
    for index, step in enumerate(program.schedule.steps):
        if step.op == "send":
            sends[program.round_of[index]].append(f"{step.rank}->{step.peer}")
    rounds = []
    for turn, pairs in sorted(sends.items()):
        everyone = size > 2 and len(pairs) == size * (size - 1)
        routes = "from each rank to every other" if everyone else ", ".join(_shortened(pairs))
        rounds.append(f"round {turn}: send (m, l, O) {routes}")
    return _shortened(rounds)


def _ending(program: Program) -> str:
    last = program.schedule.steps[-1]
    if last.op == "broadcast":
        return f"rank {last.peer} writes O / l, and broadcasts it"
    return "each rank writes O / l"


def _shortened(items: list[str]) -> list[str]:
    return items if len(items) <= _LISTED else [*items[: _LISTED - 2], "...", items[-1]]
