"""Attention mixes positions and is made of heads, so it cannot be sharded like any other block."""

import re
from collections.abc import Iterator

from codegen.check.soundness.subject import OUTPUT_DIM, Subject
from codegen.plan.context import NAMES, kind_of
from codegen.plan.contracts import Site
from codegen.plan.findings import Finding
from codegen.plan.placement import Shard, Sharded, Zigzag

_ATTENTION = re.compile("attention|attn", re.IGNORECASE)
_ADD_WRAPPER = f"add an inner_wrapper that exchanges keys and values over cp; Z shards need one of {', '.join(NAMES)}"


def find(subject: Subject) -> Iterator[Finding]:
    if subject.sizes.get("cp", 1) > 1:
        yield from _context(subject)
    # A frozen plan's units say exactly where a shard may end.
    if subject.is_transformer and not subject.plan.source.derived and "tp" in subject.axes:
        yield from _heads(subject)


def _is_attention(subject: Subject, site: Site) -> bool:
    class_name = subject.class_of(site.path)
    names = f"{class_name} {site.path.rpartition('.')[2]}"
    return bool(_ATTENTION.search(names)) and "norm" not in names.lower() and class_name not in OUTPUT_DIM


def _context(subject: Subject) -> Iterator[Finding]:
    attention = [site for site in subject.boundaries if _is_attention(subject, site)]
    bare = [site for site in attention if _sees_part_of_sequence(subject, site) and not _is_wrapped(subject, site)]
    for site in bare:
        cause = "attention gets only this rank's part of the sequence on cp, and has no wrapper"
        yield Finding("cp-without-wrapper", site.path, cause, _ADD_WRAPPER)
    wrapped = any(rule.inner_wrapper for rule in subject.plan.injections)
    # Freeze gives the full sequence to what it cannot wrap. Other plans count on the caller to shard it.
    foreign = subject.is_transformer and not subject.plan.source.derived
    if foreign and not (bare or wrapped or any(site.contract.injection for site in attention)):
        cause = f"cp_size is {subject.sizes['cp']}, but no attention has a wrapper"
        yield Finding("cp-without-wrapper", "$.injections", cause, _ADD_WRAPPER)


def _sees_part_of_sequence(subject: Subject, site: Site) -> bool:
    # Dimension 0 is the batch, which attention does not mix.
    return any(isinstance(p, Sharded) and p.dim != 0 for p in subject.targets(site.contract.inputs, "cp"))


def _is_wrapped(subject: Subject, site: Site) -> bool:
    inner = subject.inner[site.path]
    gathers = any(subject.sources(s.contract.inputs, "cp") > subject.targets(s.contract.inputs, "cp") for s in inner)
    if any(isinstance(placement, Zigzag) for placement in subject.targets(site.contract.inputs, "cp")):
        return gathers or any(kind_of(s.contract.injection) for s in (site, *inner))  # nothing else knows the order
    return gathers or subject.is_injected(site.path) or any(s.contract.injection for s in (site, *inner))


def _heads(subject: Subject) -> Iterator[Finding]:
    ranks, structure = subject.sizes["tp"], subject.plan.source.structure
    for name in subject.declared:
        module = name.rpartition(".")[0]
        if not isinstance(subject.placement(name, "tp"), Shard) or not _ATTENTION.search(module):
            continue
        key = "num_key_value_heads" if module.endswith(("k_proj", "v_proj")) else "num_attention_heads"
        heads = structure.get(key) or structure.get("num_attention_heads")
        exempt = subject.is_self_contained(f"{module}.weight", "tp") or subject.is_injected(name)
        if type(heads) is int and heads % ranks and not exempt and "norm" not in module.lower():
            cause = f"{ranks} equal shards split a head: {key} is {heads}"
            yield Finding("cut-head", name, cause, "use a tp_size that divides it, or uneven shards: C(...)")
