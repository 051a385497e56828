"""What the generated file says in words: placements, gradient sums and attribute changes."""

import json
from collections.abc import Sequence

from codegen.emitter.layout import prose
from codegen.plan import paths
from codegen.plan.contracts import Placements, Port, Site
from codegen.plan.gradients import Axes
from codegen.plan.placement import R

SUMMED = "backward: all_reduce"
SHARED = "backward: each rank keeps a share"


def transition(axes: Axes, src: Placements, dst: Placements) -> str:
    """`P(sum) -> R`, or with several axes `cp S(1), tp P(sum) -> R`."""
    moves = [
        (f"{axis} " if len(axes) > 1 else "") + (str(before) if before == after else f"{before} -> {after}")
        for axis, before, after in zip(axes, src, dst, strict=False)
        if (before, after) != (R, R)
    ]
    return ", ".join(moves) or "R"


def heading(patterns: Sequence[str], site: Site) -> str:
    return f"{site.contract.form}: " + ", ".join(prose(paths.shown(pattern)) for pattern in patterns)


def state_rows(site: Site) -> list[tuple[str, str]]:
    """What install does to the module's parameters and attributes."""
    contract, entry = site.contract, site.entry
    notes = {
        parameter.name: [
            transition(contract.axes, parameter.placements, parameter.placements),
            *_backward(SUMMED, parameter.summed, contract.axes),
        ]
        for parameter in site.parameters
        if parameter.sharded or parameter.summed
    }
    for name in contract.deferred_biases:
        notes.setdefault(name, ["R"]).append("added once, after the reduction")
    for name in contract.split_biases:
        notes.setdefault(name, ["R"]).append("counted once across the ranks")
    for name in entry.tp_divide_attrs:
        notes.setdefault(name, []).append("divided by the size of tp")
    for name, values in sorted(entry.tp_local_attrs.items()):
        shown = [prose(json.dumps(value, sort_keys=True, separators=(",", ":"))) for value in values]
        same = len(set(shown)) == 1
        notes.setdefault(name, []).append(f"set to {shown[0]}" if same else f"set by rank to {' | '.join(shown)}")
    if entry.holds_logits:
        notes["logits"] = ["stay S(-1)", "cross entropy: all_gather of three numbers a token"]
    return [(prose(name), "; ".join(parts)) for name, parts in notes.items()]


def hook_rows(site: Site) -> list[tuple[str, str]]:
    """The gradient steps of an identity boundary, which has no forward to show them in."""
    contract = site.contract
    labelled = [
        *((f"input {prose(port.name)}", port) for port in contract.inputs),
        ("other arguments", contract.other_inputs),
        *((f"output {prose(port.name)}", port) for port in contract.outputs),
        ("other results", contract.other_outputs),
    ]
    return [(label, _hooks(port, contract.axes)) for label, port in labelled if not port.idle]


def _hooks(port: Port, axes: Axes) -> str:
    steps = [*_backward(SHARED, port.shared, axes), *_backward(SUMMED, port.summed, axes)]
    return "; ".join([transition(axes, port.src, port.dst), *steps])


def _backward(step: str, over: Axes, axes: Axes) -> list[str]:
    return [step + (f" over {', '.join(over)}" if len(axes) > 1 else "")] if over else []
