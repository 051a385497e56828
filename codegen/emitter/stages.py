"""What the generated file says about pipeline stages: who holds what, and all that passes between the ranks of pp."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from codegen.emitter.layout import INDENT, prose, shortened, table, wrap
from codegen.emitter.tables import Row
from codegen.plan import paths
from codegen.plan.records import Plan
from codegen.plan.stages import Transfer, copied_parameters, transfers

_EVERY_PLAN = (
    ("any other result", "broadcast from its stage, as is a loss, or a tensor that a hook keeps"),
    ("an input", "on all ranks; backward: broadcast of its gradient from each stage that takes it"),
    ("a scalar buffer", "broadcast from its stage, after a forward in training mode"),
    ("bookkeeping", "a small broadcast after each layer and each operator on its result; all_gather of flags"),
    ("codegen.pipeline", "a tensor that skips a stage is sent through it; of the results, only the loss is shared"),
)


def notes(plan: Plan) -> list[list[str]]:
    """A comment for each stage, and one for all. A row begins with the name that the op log has for it."""
    if not plan.stages:
        return []
    ranks, rows = plan.parallel_dims.pp_size, defaultdict[int, list[Row]](list)
    crossing = transfers(plan)
    sent = [(each, each.target) for each in crossing if each.target is not None]
    for each, target in sent:
        if (target - each.source) % ranks:
            rows[target].append(_row(each, f"receive from stage {each.source}; backward: send"))
    for each, target in sent:
        is_sent = (target - each.source) % ranks
        move = f"send to stage {target}; backward: receive" if is_sent else f"stays on this rank for stage {target}"
        rows[each.source].append(_row(each, move))
    shared = [_row(each, "broadcast") for each in crossing if each.target is None]
    blocks = [
        _block(f"stage {at}, on rank {at % ranks} of pp: {', '.join(map(prose, stage.modules))}", _folded(rows[at]))
        for at, stage in enumerate(plan.stages)
    ]
    return [*blocks, _block("all ranks of pp", [*_folded([*shared, *_sums(plan)]), *_EVERY_PLAN])]


def _row(transfer: Transfer, move: str) -> Row:
    name = " ".join(map(prose, transfer.flow.name.split()))
    return transfer.producer, f"{name}{', on request' * transfer.flow.on_request}: {move}"


def _sums(plan: Plan) -> Iterator[Row]:
    for name, stages in copied_parameters(plan).items():
        holders = ", ".join(shortened(list(map(str, stages))))
        yield name, f"on stages {holders}; backward: send and receive, to sum its gradient"


def _folded(rows: Iterable[Row]) -> list[Row]:
    alike = defaultdict[Row, list[str]](list)
    for path, text in rows:
        alike[paths.family(path), text].append(path)
    return [(prose(pattern), text) for (_, text), members in alike.items() for pattern in paths.compress(members)]


def _block(heading: str, rows: list[Row]) -> list[str]:
    return [*wrap(heading, "# ", "#   "), *table(rows, "# " + INDENT)]
