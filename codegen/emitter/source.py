"""What the source of a model's classes says today: where each lives, its signature and its fingerprint."""

import ast
from collections.abc import Mapping

import attrs

from codegen.emitter import hints
from codegen.emitter.fingerprints import SHARED_PACKAGE, fingerprint
from codegen.emitter.scopes import Definition, Found, Outside, dotted, find, find_in_files, lookup, read_module
from codegen.emitter.signatures import signature_in
from codegen.plan.contracts import resolve
from codegen.plan.records import ClassRecord, Plan

SCRIPTS = ("__main__", "__mp_main__")
_COMPUTED = ClassRecord("", "", "?")  # stands for a forward that is made at run time

# These resolve where torch is not installed: class name -> its file in torch.nn.modules, and its signature.
TORCH_NN = {
    name: (file, signature)
    for file, signature, names in (
        ("activation", "input", "GELU ReLU SiLU Sigmoid Softmax Tanh"),
        ("container", "input", "Sequential"),
        ("container", "*input", "ModuleDict ModuleList"),
        ("conv", "input", "Conv1d Conv2d Conv3d"),
        ("dropout", "input", "Dropout"),
        ("linear", "input", "Identity Linear"),
        ("module", "*input", "Module"),
        ("normalization", "input", "GroupNorm LayerNorm"),
        ("normalization", "x", "RMSNorm"),
        ("sparse", "input", "Embedding"),
    )
    for name in names.split()
}


def describe(module: str, qualname: str) -> ClassRecord | None:
    """Read a class without importing it. None where its source, or that of a base, is not here."""
    return _record(_find_class(module, qualname))


def is_gone(record: ClassRecord) -> bool:
    """Whether a class that was once read is missing from a file that still can be."""
    if record.fingerprint is None or record.module in SCRIPTS or read_module(record.module) is None:
        return False
    return _find_class(record.module, record.qualname) is None


def resolve_classes(
    plan: Plan, fallback: Mapping[str, ClassRecord] | None = None
) -> tuple[dict[str, ClassRecord], list[str]]:
    """A record for each class that the plan names, and the names whose source could not be read.

    Those keep the plan's record, or else the fallback's, or else have none.
    """
    names = {*plan.boundary_classes.values(), *plan.source.classes}
    names.update(site.contract.class_name for site in resolve(plan).values() if site.contract.class_name)
    classes, unread = {}, []
    for name in sorted(names):
        current = _current(name, plan)
        if current is None:
            unread.append(name)
        if record := current or plan.source.classes.get(name) or (fallback or {}).get(name):
            classes[name] = record
    return classes, unread


def _current(name: str, plan: Plan) -> ClassRecord | None:
    if recorded := plan.source.classes.get(name):
        return describe(recorded.module, recorded.qualname)
    if "." in name and (record := _record(find(name))):
        return record
    if plan.source.module_name and (found := _find_class(plan.source.module_name, name)):
        return _record(found)
    return describe("torch.nn", name)


def _find_class(module: str, qualname: str) -> Found:
    if _in_torch(module):
        return Outside(f"{module}.{qualname}")
    scope = read_module(module)
    return lookup(scope, qualname.split(".")) if scope else None


def _record(found: Found) -> ClassRecord | None:
    if isinstance(found, Outside):
        return _torch_record(found.path) if _in_torch(found.path) else None
    if found is None or not isinstance(found.node, ast.ClassDef):
        return None
    lineage = _lineage(found, ())
    if any(isinstance(base, Outside) and base.missing for base in lineage):
        return None
    for owner in lineage:
        if owner is None:
            return None  # A base that is computed at run time may bring any forward.
        if (forward := _own_forward(owner)) is not None:
            bases = [base for base in lineage if isinstance(base, Definition)]
            covered = [base for base in bases if base in (found, owner) or not _is_shared(base)]
            digest = None if _in_torch(found.scope.module) else fingerprint(covered)
            record = attrs.evolve(forward, module=found.scope.module, qualname=found.qualname, fingerprint=digest)
            return None if forward is _COMPUTED else record
    return None


def _torch_record(path: str) -> ClassRecord | None:
    module, _, name = path.rpartition(".")
    if name in TORCH_NN:
        file, signature = TORCH_NN[name]
        home = f"torch.nn.modules.{file}"
        if module in ("torch.nn", "torch.nn.modules", home):
            return ClassRecord(home, name, signature, without_grad=("input",) * (name == "Embedding"))
    found = find_in_files(f"torch.nn.modules.{name}" if module == "torch.nn" else path)
    return None if found == Outside(path) else _record(found)


def _lineage(found: Found, below: tuple[Found, ...]) -> list[Found]:
    """A class and its bases in the order in which Python looks for a method: a shared base comes last."""
    if isinstance(found, Outside) and _in_torch(found.path) and (record := _torch_record(found.path)):
        own = Outside(f"{record.module}.{record.qualname}")
        return list(dict.fromkeys([own, Outside("torch.nn.modules.module.Module")]))
    if not isinstance(found, Definition):
        return [found]
    if found in below or not isinstance(found.node, ast.ClassDef):
        return [None]
    order: list[Found] = [found]
    for base in found.node.bases:
        parts = dotted(base.value if isinstance(base, ast.Subscript) else base)
        if parts == ["object"]:
            continue
        # `from torch.nn import Linear`, and then `class Linear(Linear)`
        shadowed = found.scope.imports.get(found.name) if parts == [found.name] else None
        order += _lineage(find(shadowed[0]) if shadowed else lookup(found.scope, parts), (*below, found))
    return list(dict.fromkeys(reversed(order)))[::-1]


def _own_forward(owner: Definition | Outside) -> ClassRecord | None:
    """A record of the forward that the class itself brings, if any."""
    if isinstance(owner, Outside):
        return _record(owner) or (_COMPUTED if owner.path.startswith("torch.nn.") else None)
    inside = owner.inside
    if inside is None or "forward" not in inside.statements:
        return None
    method = lookup(inside, ["forward"])
    if isinstance(method, Definition) and isinstance(method.node, ast.FunctionDef):
        node = method.node
        return ClassRecord("", "", signature_in(node), None, hints.without_grad(node), hints.takes_none(node, owner))
    return _COMPUTED


def _in_torch(path: str) -> bool:
    return path.partition(".")[0] == "torch"


def _is_shared(definition: Definition) -> bool:
    package, _, rest = definition.scope.module.partition(".")
    return package == SHARED_PACKAGE and not rest.startswith("models.")
