"""A boundary's code is not known, but its output must follow from the shards that this code can reach."""

from collections import defaultdict
from collections.abc import Iterator

from codegen.check.soundness.layers import is_layer
from codegen.check.soundness.subject import OUTPUT_DIM, Subject, is_opaque
from codegen.plan import paths
from codegen.plan.contracts import Site
from codegen.plan.findings import Finding
from codegen.plan.placement import P, Placement, Sharded


def find(subject: Subject) -> Iterator[Finding]:
    for axis in subject.axes:
        shards = shards_by_block(subject, axis)
        for site in subject.boundaries:
            opaque = is_opaque(site) or subject.is_injected(site.path) or is_layer(subject, site)
            if not opaque and not _goes_along(subject, site, axis):
                yield from _block(subject, site, shards[site.path], axis)
        taken = _taken(subject, subject.boundaries, axis)
        for name in shards[None]:
            if not taken or (subject.role(name, axis) == "row" and P not in taken):
                cause = f"it is {subject.placement(name, axis)} on {axis}, but no boundary gathers or reduces its work"
                yield Finding("impossible-output", name, cause, "declare the output of a module around it")
            else:
                yield from _unsummed(subject, name, axis)


def shards_by_block(subject: Subject, axis: str) -> dict[str | None, list[str]]:
    """Each sharded parameter under the boundary whose code uses it, or under None."""
    shards: dict[str | None, list[str]] = defaultdict(list)
    boundaries = {site.path for site in subject.boundaries}
    # BERT's head keeps a second name for its decoder's bias, and only the decoder uses it.
    aliases = {
        alias
        for pair in subject.plan.tied_pairs
        for alias, used in (pair, pair[::-1])
        if used.rpartition(".")[0] in boundaries and alias.rpartition(".")[0] not in boundaries
        if subject.class_of(alias.rpartition(".")[0]) not in OUTPUT_DIM
    }
    for name in subject.declared:
        if isinstance(subject.placement(name, axis), Sharded) and name not in aliases:
            blocks = (site.path for site in subject.around(name) if not _goes_along(subject, site, axis))
            shards[next(blocks, None)].append(name)
    return shards


def _goes_along(subject: Subject, site: Site, axis: str) -> bool:
    """Whether the module is just a part of the code around it, as a per-head norm is."""
    if is_opaque(site) or not site.entry.boundary:
        return not is_opaque(site)
    ports = (*site.contract.inputs, *site.contract.outputs)
    placed = subject.sources(ports, axis) or subject.targets(ports, axis)
    return not placed and subject.is_nested_in_local_work(site, axis)


def _taken(subject: Subject, sites: list[Site], axis: str) -> set[Placement]:
    """What these boundaries can gather or reduce. An injected function may do it to anything."""
    taken = {placement for site in sites for placement in subject.sources(site.contract.inputs, axis)}
    return taken | {P} if any(map(is_opaque, sites)) else taken


def _block(subject: Subject, site: Site, shards: list[str], axis: str) -> Iterator[Finding]:
    inner = subject.inner[site.path]
    results = subject.sources(site.contract.outputs, axis)
    given = subject.targets(site.contract.inputs, axis)
    passed_up = {placement for other in inner for placement in subject.targets(other.contract.outputs, axis)}
    taken = _taken(subject, inner, axis)
    nested = subject.is_nested_in_local_work(site, axis)
    rows = [name for name in shards if subject.role(name, axis) == "row"]
    columns = {name.rpartition(".")[0] for name in shards if subject.role(name, axis) == "column"}
    only_columns = all(name.rpartition(".")[0] in columns for name in shards)
    # Masks and position biases may be sharded by heads; the activations that feed the layers may not.
    activations = [port for port in site.contract.inputs if port.name in ("hidden_states", "x")]
    resized = axis == "tp" and (site.entry.tp_divide_attrs or site.entry.tp_local_attrs)
    declared = " and ".join(sorted(map(str, results))) or "R"

    def impossible(cause: str, fix: str, kind: str = "impossible-output") -> Finding:
        return Finding(kind, site.path, f"on {axis} its output is declared {declared}, but {cause}", fix)

    def named(name: str) -> str:
        return f"{paths.relative(name, site.path)!r} is {subject.placement(name, axis)}"

    if rows and P not in results | taken:
        yield impossible(f"{named(rows[0])}, which leaves a partial sum", "declare out_src P(sum)", "unreduced-partial")
    elif not results and not taken and shards:
        yield impossible(f"{named(shards[0])} and nothing gathers its work", "correct out_src, or make it R")
    elif not results and not taken and given | passed_up and (site.contract.outputs or subject.covers_model):
        origin = "its input" if given else "a boundary inside it"
        yield impossible(f"{origin} gives it only this rank's part", "correct out_src, or keep that tensor R")
    elif results and not (shards or given or passed_up or nested or resized):
        yield impossible("its inputs and parameters are all replicated", "declare out_src R, or shard its parameters")
    elif rows and len(rows) == len(shards) and not (given or passed_up or nested):
        yield impossible(f"{named(rows[0])} and nothing shards that layer's input", "shard the layer before it too")
    elif P in given and shards and P not in taken:
        yield impossible(f"a partial input meets a shard: {named(shards[0])}", "reduce the input first: in_dst R")
    elif columns and subject.is_transformer and subject.targets(activations, axis) and not taken:
        yield impossible("its column-parallel layers get only a part of their input", "set in_dst to R")
    elif P in results and only_columns and subject.covers_model and not (P in given | passed_up or nested):
        yield impossible("no weight in it is row-parallel", "shard the last linear layer along its inputs")
    else:
        for name in shards:
            yield from _unsummed(subject, name, axis)


def _unsummed(subject: Subject, name: str, axis: str) -> Iterator[Finding]:
    if subject.role(name, axis) == "column" and axis not in subject.around(name)[0].contract.rank_local:
        cause = f"it is {subject.placement(name, axis)} on {axis}, but nothing sums the gradient of its layer's input"
        yield Finding("unsummed-gradient", name, cause, "give the layer an entry with input R and output S(-1)")
