"""What freeze has decided so far. Each kind of parallelism adds to it."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

import attrs

from codegen.frontend.tracing.graph import Call
from codegen.plan import paths
from codegen.plan.records import Edge, Entry, Injection

OVERRIDDEN = "an override replicates it, or a part of its block"


@attrs.define
class Outcome:
    """Paths start from the module that was looked at."""

    entries: dict[str, Entry] = attrs.field(factory=dict)
    units: dict[str, tuple[int, ...]] = attrs.field(factory=dict)  # holds every tensor that tp shards
    attributes: dict[str, Any] = attrs.field(factory=dict)
    reasons: dict[str, str] = attrs.field(factory=dict)  # why tp failed, by parameter
    kept: set[str] = attrs.field(factory=set)  # parameters that tp must not shard
    barred: dict[str, str] = attrs.field(factory=dict)  # the same, with the flaw that a finished plan showed
    open: list[str] = attrs.field(factory=list)  # weights whose block may yet be a larger module
    injections: dict[str, Injection] = attrs.field(factory=dict)  # by module, with no `match`
    replicated: dict[str, str] = attrs.field(factory=dict)  # the reasons that the plan shows, by module
    edges: tuple[Edge, ...] = ()

    def absorb(self, other: "Outcome", path: str) -> None:
        for field in ("entries", "units", "attributes", "reasons", "injections"):
            getattr(self, field).update({paths.join(path, key): item for key, item in getattr(other, field).items()})
        for at, reason in other.replicated.items():
            self.explain(paths.join(path, at), reason)

    def explain(self, path: str, reason: str) -> None:
        self.replicated[path] = "; ".join(filter(None, (self.replicated.get(path), reason)))

    def entries_under(self, path: str) -> Mapping[str, Entry]:
        return {paths.relative(at, path): entry for at, entry in self.entries.items() if paths.is_under(at, path)}


def output_name(key: int | str) -> str:
    return key if isinstance(key, str) else f"output_{key}" if key else "output"


def returns(calls: Collection[Call]) -> Literal["tensor", "fields"]:
    return "tensor" if all(call.returns_tensor for call in calls) else "fields"
