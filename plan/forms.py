"""The transition table and the classifier. Emit, check and install all decide here."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from codegen.plan.convert import structure
from codegen.plan.placement import P, R, Shard
from codegen.plan.records import Entry, Injection, Layout, placement_on


class Form(enum.StrEnum):
    REGION = "region"
    GENERIC = "generic"
    IDENTITY = "identity"
    TP_COLLECTIVE = "tp_collective"


@attrs.frozen
class Collective:
    kind: str
    tensor_dim: int | None = None


@attrs.frozen
class BoundaryForm:
    """`in_ops` and `out_ops` hold the lowerable transitions, by tensor name."""

    form: Form
    in_ops: dict[str, Collective] = attrs.field(factory=dict)
    out_ops: dict[str, Collective] = attrs.field(factory=dict)


def classify_boundary_form(
    entry: Entry | Mapping[str, Any],
    mesh_dim_names: Sequence[str] | None,
    injection: Injection | Mapping[str, Any] | None = None,
) -> BoundaryForm:
    """The form of one entry, given the active axes. Records and their JSON spellings are both taken."""
    if not isinstance(entry, Entry):
        entry = structure(dict(entry), Entry)
    if not isinstance(injection, Injection):
        injection = structure(dict(injection or {}), Injection)
    # With no active axis an expert plan still moves tensors, over a mesh that only install knows.
    axes = tuple(mesh_dim_names or ("ep",))
    inputs = _changes(entry.input_names, entry.in_src, entry.in_dst, axes)
    outputs = _changes(entry.output_names, entry.out_src, entry.out_dst, axes)

    if injection.local_compute_fn:
        form = Form.REGION
    elif injection.inner_wrapper or None in [*inputs.values(), *outputs.values()]:
        form = Form.GENERIC
    else:
        form = Form.TP_COLLECTIVE if inputs or outputs else Form.IDENTITY
    in_ops, out_ops = ({name: op for name, op in side.items() if op} for side in (inputs, outputs))
    return BoundaryForm(form, in_ops, out_ops)


def _changes(
    names: Sequence[str], sources: Mapping[str, Layout], targets: Mapping[str, Layout], axes: Sequence[str]
) -> dict[str, Collective | None]:
    """Each transition that is no identity: its collective, or None where it is not lowerable."""
    changes: dict[str, Collective | None] = {}
    for name in names:
        pairs = {axis: (placement_on(sources.get(name), axis), placement_on(targets.get(name), axis)) for axis in axes}
        changed = [axis for axis, (src, dst) in pairs.items() if src != dst]
        if changed:
            changes[name] = _lower(*pairs["tp"]) if changed == ["tp"] else None
    return changes


def _lower(src: object, dst: object) -> Collective | None:
    if isinstance(src, Shard) and dst == R:
        return Collective("all_gather", src.dim)
    if src == P and dst == R:
        return Collective("all_reduce")
    if src == P and isinstance(dst, Shard):
        return Collective("reduce_scatter", dst.dim)
    return None
