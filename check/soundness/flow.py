"""What leaves one boundary must be what the next one takes."""

from collections.abc import Iterator, Sequence

from codegen.check.soundness.blocks import shards_by_block
from codegen.check.soundness.subject import Subject
from codegen.plan import paths
from codegen.plan.contracts import Placements, Port, Site
from codegen.plan.findings import FREEZE_AGAIN, Finding
from codegen.plan.placement import P, Placement, R, Sharded
from codegen.plan.records import Edge, placements_on

# A boundary's path, and "in" or "out" with a port's name.
End = tuple[str, str, str]


def find(subject: Subject) -> Iterator[Finding]:
    checked: set[End] = set()
    for edge in subject.plan.dataflow:
        for producer, consumer in edge.pairs():
            # With both entries gone, the code between them is replicated again and needs nothing.
            if producer in subject.sites or consumer in subject.sites:
                yield from _edge(subject, producer, consumer, edge, checked)
    for axis in subject.axes:
        yield from _loose_ends(subject, axis, checked)


def _edge(subject: Subject, producer: str, consumer: str, edge: Edge, checked: set[End]) -> Iterator[Finding]:
    replicated, sent, received = (placements_on(layout, subject.axes) for layout in (None, edge.sent, edge.received))

    def port(ports: Sequence[Port], name: str | None) -> Port:
        return next((port for port in ports if port.name == name), Port("", replicated, replicated))

    def differences(found: Placements, needed: Placements) -> Iterator[tuple[str, Placement, Placement]]:
        return (item for item in zip(subject.axes, found, needed, strict=True) if item[1] != item[2])

    sender, receiver = subject.sites.get(producer), subject.sites.get(consumer)
    out_dst = port(sender.contract.outputs if sender else (), edge.output).dst
    in_src = port(receiver.contract.inputs if receiver else (), edge.input).src
    unchanged = edge.sent is None and edge.received is None
    if unchanged and (edge.output is None or edge.input is None):
        return
    if edge.output is not None:
        checked.add((producer, "out", edge.output))
        for axis, found, needed in differences(out_dst, in_src if unchanged else sent):
            taker = f"in_src of {paths.shown(paths.family(consumer))} is" if unchanged else "the code after it needs"
            cause = f"out_dst of {edge.output!r} is {found} on {axis}, but {taker} {needed}"
            kind = "unreduced-partial" if found == P else "mismatch"
            yield Finding(kind, producer, cause, f"set this out_dst to {needed}, or {FREEZE_AGAIN}")
    if edge.input is not None:
        checked.add((consumer, "in", edge.input))
        for axis, found, needed in () if unchanged else differences(in_src, received):
            cause = f"in_src of {edge.input!r} is {found} on {axis}, but the code before it gives {needed}"
            yield Finding("mismatch", consumer, cause, f"set this in_src to {needed}, or {FREEZE_AGAIN}")


def _loose_ends(subject: Subject, axis: str, checked: set[End]) -> Iterator[Finding]:
    """Where no edge says who is next, somebody at least must take each partial sum and each shard."""
    takers: dict[type, set[str]] = {}
    makers: dict[type, set[str]] = {}
    for site in subject.boundaries:
        for placement in subject.sources(site.contract.inputs, axis):
            takers.setdefault(_kind(placement), set()).add(site.path)
        for placement in subject.targets(site.contract.outputs, axis):
            makers.setdefault(_kind(placement), set()).add(site.path)
    shards, at = shards_by_block(subject, axis), subject.axes.index(axis)

    def elsewhere(table: dict[type, set[str]], site: Site, placement: Placement) -> bool:
        found = table.get(_kind(placement), set())
        return len(found) > (site.path in found) or subject.is_injected(site.path)

    for site in subject.boundaries:
        for port in site.contract.outputs:
            left = port.dst[at]
            if left == R or (site.path, "out", port.name) in checked or elsewhere(takers, site, left):
                continue
            outside = {p for outer in subject.around(site.path) for p in subject.sources(outer.contract.outputs, axis)}
            if left == P and P not in outside:
                cause = f"out_dst of {port.name!r} is P(sum) on {axis}, and no boundary reduces it"
                yield Finding("unreduced-partial", site.path, cause, "set this out_dst to R")
            elif subject.covers_model and not outside:
                cause = f"out_dst of {port.name!r} is {left} on {axis}, and no other boundary takes a shard"
                yield Finding("mismatch", site.path, cause, "set this out_dst to R")
        for port in site.contract.inputs if subject.covers_model else ():
            wanted = port.src[at]
            if wanted == R or (site.path, "in", port.name) in checked or elsewhere(makers, site, wanted):
                continue
            around = subject.around(site.path)
            if not (shards[None] or any(shards[s.path] or subject.targets(s.contract.inputs, axis) for s in around)):
                cause = f"in_src of {port.name!r} is {wanted} on {axis}, which no other boundary produces"
                yield Finding("mismatch", site.path, cause, "set this in_src to R")


def _kind(placement: Placement) -> type:
    """Reshapes lie between boundaries, so any shard may become any other."""
    return object if isinstance(placement, Sharded) else type(placement)
