"""A decode schedule in the generated file: a remark for each round, and the value that names it."""

import json
from collections import defaultdict

from codegen.emitter.layout import Code, literal, shortened, string
from codegen.emitter.statements import Scope
from codegen.plan.records import Injection
from codegen.plan.schedules import KEYWORD, Program, check, default_kind, schedule_of


def merge_of(injection: Injection | None, size: int) -> object:
    value = injection.inner_wrapper.keywords.get(KEYWORD) if injection and injection.inner_wrapper else None
    return default_kind(size) if value is None else value


def rendered(scope: Scope) -> tuple[list[str], Code]:
    """The remarks to put before the wrapper's call, and the value of its `decode_merge` argument."""
    size = scope.sizes.get("cp", 1)
    value = merge_of(scope.contract.injection, size)
    program = check(schedule_of(value, size), size)
    remarks = ["The ranks send and receive partial results (maximum m, sum l, output O):"]
    if value == "two_level" and size > 1:
        remarks.append("a tree in each host, then one across hosts, which one all_gather finds; on a single host:")
    last = program.schedule.steps[-1]
    ending = f"rank {last.peer} writes O / l, and broadcasts it" if last.op == "broadcast" else "each rank writes O / l"
    written = literal(json.loads(json.dumps(value)))
    code = string(value) if isinstance(value, str) else scope.namespace.constant(written, KEYWORD.upper())
    return [*remarks, *_rounds(program, size), ending], code


def _rounds(program: Program, size: int) -> list[str]:
    sends: dict[int, list[str]] = defaultdict(list)
    for index, step in enumerate(program.schedule.steps):
        if step.op == "send":
            sends[program.round_of[index]].append(f"{step.rank}->{step.peer}")
    rounds = []
    for turn, pairs in sorted(sends.items()):
        everyone = size > 2 and len(pairs) == size * (size - 1)
        routes = "from each rank to every other" if everyone else ", ".join(shortened(pairs))
        rounds.append(f"round {turn}: send (m, l, O) {routes}")
    return shortened(rounds)
