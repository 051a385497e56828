"""What will really run at each boundary, read from the routes that dispatch calls."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
from torch import Tensor, nn

from codegen.plan import Plan, paths
from codegen.plan.contracts import Port, Site, group_sites
from codegen.plan.forms import Form, classify_boundary_form
from codegen.plan.placement import RangeShard, Sharded, Zigzag
from codegen.plan.records import PP
from codegen.plan.stages import copied_parameters, summaries, transfers
from codegen.plan.transitions import in_order
from codegen.runtime.collectives.engine import routes_of
from codegen.runtime.install.validation import DryRun
from codegen.runtime.sharding.axis import Axis, Watcher
from codegen.runtime.sharding.installation import Installation, record_of
from codegen.runtime.transport import Route
from codegen.runtime.transport.base import dtype_name
from codegen.runtime.transport.profile.agreement import IGNORED
from codegen.runtime.transport.tensors import full_bytes

logger = logging.getLogger("codegen")

_BACKWARD = {"all_reduce": [], "all_gather": [], "reduce_scatter": ["all_gather"]}


@attrs.frozen
class BoundaryReport:
    """Equal boundaries. `forward` and `backward` hold (axis, route) pairs; `fallback` is the reason for one.

    `on_request` holds the pairs that only an optional output takes. With `asks_sizes`, a gather is preceded by an
    all_gather of one integer, the size of each rank's shard. `dtypes` are the model's, whose choices the line shows.
    """

    patterns: tuple[str, ...]
    paths: tuple[str, ...]
    form: str
    forward: tuple[tuple[str, Route], ...]
    backward: tuple[tuple[str, Route], ...]
    fallback: str | None = None
    on_request: tuple[tuple[str, Route], ...] = ()
    asks_sizes: bool = False
    remarks: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()

    def __str__(self) -> str:
        parts = [self.form + (f" (fallback: {self.fallback})" if self.fallback else "")]
        listed = {"forward": self.forward, "backward": self.backward, "on request": self.on_request}
        texts = {when: [route_text(*pair, self.dtypes) for pair in pairs] for when, pairs in listed.items()}
        parts += [f"{when} {', '.join(routes)}" for when, routes in texts.items() if routes]
        parts += ["sizes are gathered first"] * self.asks_sizes + list(self.remarks)
        return f"{', '.join(map(paths.shown, self.patterns))}: {'; '.join(parts)}"


@attrs.frozen
class Report:
    """`stages` has a line for each pipeline stage, and for each kind of traffic on pp."""

    boundaries: tuple[BoundaryReport, ...]
    notes: tuple[str, ...]
    stages: tuple[str, ...] = ()

    @property
    def lines(self) -> list[str]:
        return [*map(str, self.boundaries), *self.stages, *self.notes]

    def __str__(self) -> str:
        return "\n".join(self.lines)


def route_text(axis: str, route: Route, dtypes: Sequence[str] = ()) -> str:
    """The algorithms for tensors of these dtypes, and where each choice comes from."""
    measured = route.choice.measured if route.choice else {}
    choices = [(str(measured[dtype]), f"measured for {dtype}") for dtype in dtypes if dtype in measured]
    if not choices or len(choices) < len(dtypes):
        choices.append((route.algorithm, "default"))
    return f"{route.collective} via {' or '.join(_choice_text(axis, route, *choice) for choice in choices)}"


def _choice_text(axis: str, route: Route, algorithms: str, origin: str) -> str:
    return f"{route.transport}/{algorithms} on {axis}={route.group_size} ({origin})"


def report(model: nn.Module, installation: Installation, dry_run: DryRun) -> Report:
    """It is logged too."""
    axes, sites = installation.axes, installation.sites
    dtypes = tuple(sorted({dtype_name(p.dtype) for p in model.parameters() if p.is_floating_point()}))

    def routes(names: Sequence[tuple[str, str]]) -> tuple[tuple[str, Route], ...]:
        return tuple((axis, axes[axis].routes[name]) for axis, name in dict.fromkeys(names))

    boundaries = []
    for patterns, site in group_sites(installation.plan, sites):
        record, contract = record_of(model.get_submodule(site.path)), site.contract
        forward: list[tuple[str, str]] = []
        optional: list[tuple[str, str]] = []
        backward = [(axis, "all_reduce") for parameter in site.parameters for axis in parameter.summed]
        for port in contract.ports:
            for axis, ahead, back in _collectives(port, contract.axes, axes):
                (optional if port.on_request else forward).extend((axis, name) for name in ahead)
                (optional if port.on_request else backward).extend((axis, name) for name in back)
        for usage in record.usages:
            forward += usage.forward
            backward += usage.backward
            optional += usage.on_request
        knows_widths = "tp" in axes and record.collectives["tp"].output_widths
        asks = not knows_widths and any(_asks_sizes(p, contract.axes) for p in contract.ports if not p.on_request)
        fallback = _fallback(site, axes)
        form = Form.GENERIC if fallback and contract.form != Form.REGION else contract.form
        members = tuple(path for pattern in patterns for path in paths.select(pattern, sites))
        used = routes(forward), routes(backward), fallback, routes(optional)
        remarks = tuple(remark for usage in record.usages for remark in usage.remarks)
        boundaries.append(BoundaryReport(tuple(patterns), members, str(form), *used, asks, remarks, dtypes))
        logger.log(logging.WARNING if fallback else logging.INFO, "%s", boundaries[-1])
    stages = tuple(_stage_lines(installation.plan, installation.pipeline, dtypes)) if installation.pipeline else ()
    for line in stages:
        logger.info("%s", line)
    opened = {PP: installation.pipeline, **axes} if installation.pipeline else axes
    said = {name: (axis.transport.note, *axis.transport.profile_notes) for name, axis in opened.items()}
    notes = (*(f"{name}: {note}" for name, found in said.items() for note in found if note), *dry_run.notes)
    for note in notes:
        warns = IGNORED in note or (dry_run.skipped and note in dry_run.notes)
        logger.log(logging.WARNING if warns else logging.INFO, "%s", note)
    return Report(tuple(boundaries), notes, stages)


def _stage_lines(plan: Plan, axis: Axis, dtypes: Sequence[str]) -> Iterator[str]:
    sends, broadcasts = (route_text(PP, axis.routes[name], dtypes) for name in ("send_receive", "broadcast"))
    yield from summaries(plan)
    crossing = ((each.source, each.target) for each in transfers(plan) if each.target is not None)
    pairs = sorted({(source, target) for source, target in crossing if (target - source) % axis.size})
    if pairs:
        yield f"stages {', '.join(f'{source} -> {target}' for source, target in pairs)}: forward and backward {sends}"
    yield f"the results of the stages: forward {broadcasts}"
    if copied := paths.compress(copied_parameters(plan)):
        yield f"{', '.join(copied)}: on several stages; backward {sends}"


def log_first_uses(installation: Installation) -> None:
    for axis in installation.all_axes if logger.isEnabledFor(logging.DEBUG) else ():
        axis.watchers.append(_FirstUse())


class _FirstUse(Watcher):
    """Logs a boundary's first use of each algorithm, with the tensor that it moved."""

    def __init__(self) -> None:
        self._seen: set[tuple[object, ...]] = set()

    def communicates(self, axis: Axis, boundary: str, route: Route, tensor: Tensor, arguments: tuple[Any, ...]) -> None:
        algorithm, dtype = route.algorithm, dtype_name(tensor.dtype)
        if route.choice and len(route.choice.offer.algorithms) > 1:
            algorithm = route.choice.at(tensor.dtype, full_bytes(route.collective, tensor, *arguments))
        # By dtype too, or the gather of the sizes would hide that of the tensor.
        key = (paths.family(boundary), axis.name, route, algorithm, dtype)
        if key not in self._seen:
            self._seen.add(key)
            origin = f"measured for {dtype}" if route.choice and dtype in route.choice.measured else "default"
            text = f"{route.collective} via {_choice_text(axis.name, route, algorithm, origin)}"
            logger.debug("%s: first %s, %s%s", boundary, text, tensor.dtype, list(tensor.shape))


def _collectives(
    port: Port, names: Sequence[str], axes: Mapping[str, Axis]
) -> Iterator[tuple[str, list[str], list[str]]]:
    summed = list(port.summed)
    if port.op:
        fused = port.op.kind == "all_gather" and "tp" in summed
        yield "tp", [port.op.kind], ["reduce_scatter"] if fused else _BACKWARD[port.op.kind]
        summed = [axis for axis in summed if not (fused and axis == "tp")]
    elif port.src != port.dst:
        for axis, src, dst in in_order(zip(names, port.src, port.dst, strict=True)):
            yield axis, *routes_of(axes[axis], src, dst)
    for axis in summed:
        yield axis, [], ["all_reduce"]


def _asks_sizes(port: Port, names: Sequence[str]) -> bool:
    if port.op or port.src == port.dst:
        return port.op is not None and port.op.kind == "all_gather"
    moves = in_order(zip(names, port.src, port.dst, strict=True))
    return any(isinstance(src, Sharded) and not isinstance(src, RangeShard | Zigzag) for _, src, _ in moves)


def _fallback(site: Site, axes: Mapping[str, Axis]) -> str | None:
    contract = site.contract
    if contract.form == Form.IDENTITY:
        return None
    for name, axis in axes.items():
        if axis.order is not None:
            return f"the mesh lists the ranks of {name} in the order {list(axis.order)} of its process group"
    live = classify_boundary_form(
        site.entry, [name for name, axis in axes.items() if axis.size > 1], contract.injection
    )
    return f"on this mesh the form is {live.form}" if contract.form == Form.TP_COLLECTIVE != live.form else None
