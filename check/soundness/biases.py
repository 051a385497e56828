"""A bias is added exactly once: sharded like its weight's outputs, or kept out of a partial sum."""

from collections.abc import Iterator

from codegen.check.soundness.shards import alike
from codegen.check.soundness.subject import Subject
from codegen.plan import paths
from codegen.plan.contracts import Site
from codegen.plan.findings import Finding
from codegen.plan.forms import Form
from codegen.plan.placement import P, R, Sharded

_DEFER = "keep it R, and list it in deferred_bias_params or split_bias_params of the boundary that reduces"


def find(subject: Subject) -> Iterator[Finding]:
    handled: set[str] = set()
    for site in subject.sites.values():
        for name in (*site.entry.deferred_bias_params, *site.entry.split_bias_params):
            bias = paths.join(site.path, name)
            deferred = name in site.entry.deferred_bias_params
            if bias in handled:
                yield Finding("conflict", bias, "it is deferred or split twice", "list it once")
            elif problem := _why_not_deferred(subject, site) if deferred else _why_not_split(subject, site):
                cause = f"it is {'deferred' if deferred else 'split'}, but {problem}"
                yield Finding("misplaced-bias", bias, cause, "take it off the list, or correct the boundary's output")
            elif _is_sharded(subject, site, bias):
                yield Finding("misplaced-bias", bias, "it is sharded, but is added to a reduced sum", "make it R")
            handled.add(bias)
    for bias in {**subject.declared, **subject.shapes}:
        if bias.endswith("bias") and (weight := _weight_of(bias)) and not subject.is_injected(bias):
            for axis in subject.axes:
                yield from _beside_weight(subject, weight, bias, axis, bias in handled)


def _weight_of(bias: str) -> str | None:
    module, _, name = bias.rpartition(".")
    # Stacked experts keep `down_proj` beside `down_proj_bias`.
    return paths.join(module, "weight") if name == "bias" else bias[:-5] if name.endswith("_bias") else None


def _is_sharded(subject: Subject, site: Site, bias: str) -> bool:
    """A split bias is shared out over tp alone, so another axis may still shard it."""
    deferred = paths.relative(bias, site.path) in site.entry.deferred_bias_params
    return any(subject.placement(bias, axis) != R for axis in subject.axes if deferred or axis == "tp")


def _why_not_deferred(subject: Subject, site: Site) -> str | None:
    first = site.contract.outputs[0] if site.contract.outputs else None
    # The declared layout, since deferring is harmless while the reducing axis is inactive.
    if first is None or P not in site.entry.out_src.get(first.name, {}).values():
        return "the boundary's first output is not P(sum)"
    if P in first.dst:
        return "the boundary does not reduce its first output"
    last = (-1, 2) if subject.is_transformer else (-1,)
    if any(isinstance(placement, Sharded) and placement.dim in last for placement in first.dst):
        return "the exit shards the last dimension, along which the bias lies"
    return None


def _why_not_split(subject: Subject, site: Site) -> str | None:
    if "tp" not in subject.axes or subject.is_injected(site.path):
        return None
    sites = (site, *subject.around(site.path))
    summed = any(P in subject.sources(outer.contract.outputs, "tp") for outer in sites)
    summed = summed or any(P in subject.sources(inner.contract.inputs, "tp") for inner in subject.inner[site.path])
    if summed and subject.sizes["tp"] > 1 and site.contract.form == Form.IDENTITY:
        return "nothing moves at this boundary, so it gets no forward that could split it"
    return None if summed else "no output around it is P(sum) on tp"


def _beside_weight(subject: Subject, weight: str, bias: str, axis: str, handled: bool) -> Iterator[Finding]:
    of_weight, of_bias = subject.placement(weight, axis), subject.placement(bias, axis)
    if of_weight == R and of_bias == R:
        return
    role, shape = subject.role(weight, axis), subject.shapes.get(bias)
    linear = subject.class_of(weight.rpartition(".")[0]) in ("Linear", "Conv1D")
    if role == "row":
        if of_bias != R or not handled:
            cause = f"it is added on every rank of {axis} before the reduction, since its weight is {of_weight}"
            yield Finding("row-bias", bias, cause, _DEFER)
    elif linear:
        if not alike(of_weight, of_bias, shape[0] if shape else None, subject.sizes[axis]):
            cause = f"it is {of_bias} on {axis}, but its weight is {of_weight}"
            yield Finding("column-bias", bias, cause, "shard it on dimension 0, like the weight's outputs")
    elif of_bias == R and not handled and shape not in ((), (1,)):
        # Whichever way a layer of unknown class uses its sharded weight, a replicated bias does not fit.
        cause = f"it is replicated on {axis} and neither deferred nor split, but its weight is {of_weight}"
        yield Finding("row-bias", bias, cause, f"shard it like the weight's outputs; or {_DEFER}")
