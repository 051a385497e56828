"""Bytes held and bytes sent, from the shapes that a plan records."""

import math
from collections.abc import Iterable, Mapping

from codegen.check.soundness.shards import one_period
from codegen.check.soundness.subject import OUTPUT_DIM, Subject
from codegen.plan import paths
from codegen.plan.contracts import Port, Site
from codegen.plan.errors import PlanError
from codegen.plan.experts import EP, LISTED, is_offloaded, kind_of
from codegen.plan.placement import P, Partial, R, Sharded, length
from codegen.plan.records import ITEM_BYTES
from codegen.plan.transitions import collective

METHOD = (
    "Parameter bytes count the largest shard of each parameter, and tied weights once. Bytes per token are what one "
    "rank sends in one forward pass over a ring of N ranks, for a tensor of T bytes per token: 2T(N-1)/N to "
    "all_reduce, T(N-1)/N to all_gather or reduce_scatter, T(N-1)/N/N for all_to_all. T is read from the weights next "
    "to the tensor. Experts count their dispatch, combine and all_gather, for a router that picks evenly. Gradient "
    "sums and outputs gathered on request are not counted. A dash means unknown."
)


def dtype_of(subject: Subject) -> str:
    config = subject.plan.source.config
    name = str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")
    return name if name in ITEM_BYTES else "float32"


def total(values: Iterable[int | None]) -> int | None:
    """The sum, if every term is known."""
    terms = list(values)
    return None if None in terms else sum(filter(None, terms))


def shown(size: int | None) -> str:
    if size is None:
        return "-"
    if size >= 1024**5:
        return "over 1 PiB"
    power = max(size.bit_length() - 1, 0) // 10
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{size} B"


def parameter_bytes(subject: Subject) -> dict[str, tuple[int, int]]:
    """For each parameter, its bytes in one process and on a rank. Of tied ones only the first is listed."""
    first: dict[str, str] = {}
    for one, other in subject.plan.tied_pairs:
        kept, dropped = (_first(first, name) for name in (one, other))
        if kept != dropped:
            first[dropped] = kept
    item = ITEM_BYTES[dtype_of(subject)]
    return {
        name: (math.prod(shape) * item, math.prod(_local_shape(subject, name)) * item)
        for name, shape in subject.shapes.items()
        if name not in first
    }


def offloaded_bytes(subject: Subject, held: Mapping[str, tuple[int, int]]) -> int | None:
    """Of the bytes that `parameter_bytes` counts on a rank. A block's router stays on the device."""

    def is_on_host(name: str) -> bool:
        rules = [site.contract.injection for site in subject.around(name) if is_offloaded(site.contract.injection)]
        return bool(rules) and (kind_of(rules[0]) != LISTED or subject.placement(name, EP) != R)

    return sum(local for name, (_, local) in held.items() if is_on_host(name)) if held else None


def _first(first: dict[str, str], name: str) -> str:
    while name in first:
        name = first[name]
    return name


def _local_shape(subject: Subject, name: str) -> list[int]:
    shape = list(subject.shapes[name])
    for axis in subject.axes:
        if isinstance(placement := subject.placement(name, axis), Sharded):
            try:
                shards, repeats = one_period(placement, shape[placement.dim], subject.sizes[axis])
            except (IndexError, PlanError):
                continue  # the report lists this among its findings
            shape[placement.dim] = max(map(length, shards)) * repeats
    return shape


def bytes_per_token(subject: Subject, site: Site, port: Port, entering: bool, axis: str) -> int | None:
    ((src, dst),), ranks = subject.moves([port], axis), subject.sizes[axis]
    passes = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1 / ranks}.get(collective(src, dst))
    if not passes or port.on_request:
        return 0
    width = _width(subject, site, port, entering)
    # A layer, or a block of experts, has no weight next to the tokens that it gathers.
    if width is None and isinstance(src, Sharded) and src.dim == 1 and _is_main(site, port, entering):
        width = stream_width(subject, site)
    if width is None or not 0 <= width < 2**53:
        return None
    # Another axis that shards the tensor leaves this one less to send.
    others = math.prod(
        subject.sizes[other]
        for other, placement in zip(subject.axes, port.src, strict=True)
        if other != axis and isinstance(placement, Sharded)
    )
    return round(width * ITEM_BYTES[dtype_of(subject)] * passes * (ranks - 1) / ranks / others)


def setting(subject: Subject, *names: str) -> int | None:
    """The first of these numbers that the config has, or else one that is nested in it."""
    source = subject.plan.source
    text = source.config.get("text_config")
    configs = [source.structure, source.config, text, *source.config.values()]
    found = (config.get(name) for config in configs if isinstance(config, dict) for name in names)
    return next((value for value in found if type(value) is int and value > 0), None)


def stream_width(subject: Subject, site: Site) -> int | None:
    """The features of a token between a layer's blocks: those of the sums in the layer, or else the config's."""
    layer = next((each for each in (site, *subject.around(site.path)) if subject.inner.get(each.path)), site)
    sums = ((each, port) for each in subject.inner.get(layer.path, ()) for port in each.contract.outputs)
    widths = {_width(subject, each, port, False) for each, port in sums if P in port.src} - {None}
    return widths.pop() if len(widths) == 1 else setting(subject, "hidden_size", "d_model", "n_embd")


def _is_main(site: Site, port: Port, entering: bool) -> bool:
    """Whether it is a block's first output or only input."""
    ports = site.contract.inputs if entering else site.contract.outputs[:1]
    return port in ports and (len(ports) == 1 or port.name == "hidden_states")


def _width(subject: Subject, site: Site, port: Port, entering: bool) -> int | None:
    """The features per token of such a tensor, where the block's weights agree on them."""
    if not _is_main(site, port, entering):
        return None
    role = "column" if entering else "row"
    names = [paths.join(site.path, parameter.name) for parameter in site.parameters]
    weights = [name for name in names if any(subject.role(name, axis) == role for axis in subject.axes)]
    if is_layer := subject.class_of(site.path) in OUTPUT_DIM:
        weights = [paths.join(site.path, "weight")]
    widths = {
        subject.shapes[name][OUTPUT_DIM[layer] ^ entering]
        for name in weights
        if len(subject.shapes.get(name, ())) == 2
        and (layer := subject.class_of(name.rpartition(".")[0]) or "") in OUTPUT_DIM
    }
    if entering and subject.class_of(site.path) == "Embedding":
        return None
    if len(widths) == 1:
        return widths.pop()
    # A norm's weight is as long as its input and its output, and a lookup gives one row of its table.
    shape = subject.shapes.get(paths.join(site.path, "weight"), ())
    if len(shape) == 1 or (len(shape) == 2 and site.contract.lookup_axis and not entering):
        return shape[-1]
    # Stacked experts and hand-written plans have no such weights, but blocks of a transformer keep its width.
    source = subject.plan.source
    keeps_width = any(isinstance(placement, Partial) for placement in port.src) and not is_layer
    hidden = {**source.config, **source.structure}.get("hidden_size")
    return hidden if type(hidden) is int and (keeps_width or subject.class_of(site.path) == "Embedding") else None
