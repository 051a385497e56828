"""The attributes that install changes, such as head counts, need one sensible value on each rank."""

from collections.abc import Iterator
from typing import Any

from codegen.check.soundness.subject import Subject
from codegen.plan import paths
from codegen.plan.findings import Finding
from codegen.plan.paths import PathTable


def find(subject: Subject) -> Iterator[Finding]:
    if (ranks := subject.sizes.get("tp")) is None:
        return
    source = subject.plan.source
    recorded = PathTable[Any](dict(source.attributes.items()))
    structure = {"num_heads": source.structure.get("num_attention_heads"), **source.structure}
    for path, site in subject.sites.items():
        for name in site.entry.tp_divide_attrs:
            value = recorded.get(paths.join(path, name))
            if value is None:
                value = structure.get(name.rpartition(".")[2])
            if any(type(item) is int and item % ranks for item in _items(value)):
                cause = f"tp_divide_attrs names {name!r}, but {ranks} ranks do not divide {value}"
                yield Finding("attribute", path, cause, "use a tp_size that divides it, or tp_local_attrs")
            if name in site.entry.tp_local_attrs or site.entry.tp_divide_attrs.count(name) > 1:
                cause = f"attribute {name!r} is changed twice"
                yield Finding("conflict", path, cause, "name it once, in tp_divide_attrs or in tp_local_attrs")
        for name, values in site.entry.tp_local_attrs.items():
            if len(values) != ranks or any(type(item) is not int for value in values for item in _items(value)):
                cause = f"tp_local_attrs needs an integer or a list of integers for {name!r} on each of {ranks} ranks"
                yield Finding("attribute", path, cause, "list one value for each rank, or freeze again for this size")


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
