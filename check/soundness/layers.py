"""A Linear, Conv1D or Embedding that is a boundary itself: its input and its weight fix its output."""

from collections.abc import Iterator

from codegen.check.soundness.shards import alike
from codegen.check.soundness.subject import OUTPUT_DIM, Subject
from codegen.plan import paths
from codegen.plan.contracts import Site
from codegen.plan.findings import Finding
from codegen.plan.forms import Form
from codegen.plan.placement import P, Placement, R, Sharded


def find(subject: Subject) -> Iterator[Finding]:
    for site in subject.boundaries:
        if site.contract.lookup_axis and site.contract.form == Form.IDENTITY:
            why = "its table is sharded by rows, but nothing moves here, so it gets no forward that could look them up"
            yield Finding("impossible-output", site.path, why, "reduce its output at this boundary")
        for axis in subject.axes if is_layer(subject, site) else ():
            if cause := _problem(subject, site, axis):
                fix = "make the weight, in_dst and out_src agree"
                yield Finding("impossible-output", site.path, f"on {axis}, {cause}", fix)


def is_layer(subject: Subject, site: Site) -> bool:
    # An injection around it may call it in any way, or not at all.
    injected = site.contract.injection or subject.is_injected(site.path)
    return subject.class_of(site.path) in OUTPUT_DIM and not injected


def _problem(subject: Subject, site: Site, axis: str) -> str | None:
    layer, name = subject.class_of(site.path) or "", paths.join(site.path, "weight")
    weight, ranks = subject.placement(name, axis), subject.sizes[axis]
    (in_src, given), *_ = *subject.moves(site.contract.inputs, axis), (R, R)
    (result, out_dst), *_ = *subject.moves(site.contract.outputs, axis), (R, R)
    nested = subject.is_nested_in_local_work(site, axis)
    wrong = f"a {layer} whose weight is {weight} cannot turn {given} into {result}"

    if not isinstance(weight, Sharded):
        if layer != "Embedding" and isinstance(given, Sharded) and given.dim == -1:
            return wrong
        if given == P and (layer == "Embedding" or _adds_bias(subject, site)):
            return f"{wrong}: it is not linear in its input"
        # An embedding adds a dimension, and a negative index may name the same one as a positive.
        signs_differ = isinstance(given, Sharded) and isinstance(result, Sharded) and min(given.dim, result.dim) < 0
        return None if given == result or signs_differ or (nested and given == R) else wrong

    shape = subject.shapes.get(name, ())
    extent = shape[weight.dim % 2] if len(shape) == 2 else None
    if weight.dim % 2 == OUTPUT_DIM[layer]:
        if nested and given == result == out_dst == R:
            return None
        # While a shard is only passed on, its exact ranges do not matter.
        exact = result == out_dst or alike(weight, result, extent, ranks)
        return None if given == R and _is_on_features(subject, site, result) and exact else wrong
    if nested and given == result == out_dst == R and layer != "Embedding":
        return None
    if layer == "Embedding" or (nested and in_src == given == R):
        return None if given == R and result == P else wrong
    exact = in_src == given or alike(weight, given, extent, ranks)
    return None if _is_on_features(subject, site, given) and exact and result == P else wrong


def _is_on_features(subject: Subject, site: Site, placement: Placement) -> bool:
    """Whether it may lie on the last dimension. Only logits are known to have three."""
    if not isinstance(placement, Sharded):
        return False
    if subject.is_transformer and site.path == "lm_head":
        return placement.dim in (-1, 2)
    return placement.dim == -1 or placement.dim > 0


def _adds_bias(subject: Subject, site: Site) -> bool:
    bias = paths.join(site.path, "bias")
    handled = (
        paths.join(outer.path, name)
        for outer in subject.around(bias)
        for name in (*outer.entry.deferred_bias_params, *outer.entry.split_bias_params)
    )
    return (bias in subject.shapes or bias in subject.declared) and bias not in handled
