"""Whether a plan can equal the single-process model, decided without running anything."""

from collections import defaultdict
from collections.abc import Mapping

from codegen.check.soundness import (
    attention,
    attributes,
    biases,
    blocks,
    context,
    experts,
    flow,
    layers,
    names,
    shards,
    stages,
    support,
)
from codegen.check.soundness.subject import Subject
from codegen.plan import paths
from codegen.plan.contracts import Inventory
from codegen.plan.findings import Finding
from codegen.plan.records import Plan

__all__ = ["find_unsound"]

_RULES = (support, names, shards, attributes, attention, biases, layers, blocks, flow, experts, context, stages)


def find_unsound(plan: Plan, inventory: Inventory | None = None, signatures: Mapping[str, str] = {}) -> list[Finding]:
    """Every reason to refuse the plan. `signatures` holds the arguments of each class's forward, by class name."""
    subject = Subject(plan, inventory, signatures)
    places: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for rule in _RULES:
        for finding in rule.find(subject):
            places[finding.kind, finding.cause, finding.fix].append(finding.where)
    return [
        Finding(kind, paths.shown(pattern), cause, fix)
        for (kind, cause, fix), wheres in places.items()
        for pattern in paths.compress(wheres)
    ]
