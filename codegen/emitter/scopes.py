"""Finding a definition by name, in source files that are read and never imported."""

import ast
import functools
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import attrs

_MAX_HOPS = 20  # imports and aliases may form a cycle


class Scope:
    """The names that a module, a class or a function binds, each with the statements that bind it."""

    def __init__(self, module: str, package: str, body: Sequence[ast.stmt], qualname: str, outer: "Scope | None"):
        self.module, self.package, self.qualname, self.outer = module, package, qualname, outer
        self.statements: dict[str, list[ast.stmt]] = defaultdict(list)
        self.imports: dict[str, list[str]] = defaultdict(list)
        self.star_imports: list[str] = []
        for statement in _flattened(body):
            self._bind(statement)

    def _bind(self, statement: ast.stmt) -> None:
        match statement:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                self.statements[name].append(statement)
            case ast.Import():
                for alias in statement.names:
                    top = alias.name.partition(".")[0]
                    self.imports[alias.asname or top].append(alias.name if alias.asname else top)
            case ast.ImportFrom():
                start = self.package.rsplit(".", statement.level - 1)[:1] if statement.level else []
                origin = ".".join(filter(None, [*start, statement.module]))
                for alias in statement.names:
                    if alias.name == "*":
                        self.star_imports.append(origin)
                    else:
                        self.imports[alias.asname or alias.name].append(f"{origin}.{alias.name}")
            case ast.Assign(targets=targets):
                for name in {name for target in targets for name in _assigned(target)}:
                    self.statements[name].append(statement)
            case ast.AnnAssign(target=target, value=ast.expr()) | ast.AugAssign(target=target):
                for name in _assigned(target):
                    self.statements[name].append(statement)

    def binder(self, name: str) -> "Scope | None":
        """The nearest scope that binds `name`."""
        if name in self.statements or name in self.imports:
            return self
        return self.outer.binder(name) if self.outer else None

    @property
    def top(self) -> "Scope":
        return self.outer.top if self.outer else self


@attrs.frozen
class Definition:
    """A name, and the scope in which statements bind it."""

    scope: Scope
    name: str

    @property
    def qualname(self) -> str:
        return self.scope.qualname + self.name

    @property
    def node(self) -> ast.ClassDef | ast.FunctionDef | None:
        nodes = reversed(self.scope.statements[self.name])
        return next((node for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef)), None)

    @property
    def alias_of(self) -> list[str]:
        """The parts of `a.b` where the last binding is `name = a.b`."""
        last = self.scope.statements[self.name][-1]
        match last:
            case ast.Assign(targets=[ast.Name()], value=value) | ast.AnnAssign(target=ast.Name(), value=value):
                return dotted(value)
        return []

    @property
    def inside(self) -> Scope | None:
        return _inside(self)


@attrs.frozen
class Outside:
    """A name that is not followed: it lies in torch, in the standard library or in a package that is not here."""

    path: str

    @property
    def missing(self) -> bool:
        return not _is_opaque(self.path)


Found = Definition | Outside | None


def find(path: str, hops: int = 0) -> Found:
    """What a dotted path names. The longest prefix that is a file is the module."""
    parts = path.split(".")
    if _is_opaque(path) or not _locate(parts[0]):
        return Outside(path)
    return find_in_files(path, hops)


def find_in_files(path: str, hops: int = 0) -> Found:
    parts = path.split(".")
    for end in range(min(len(parts) - 1, _MAX_HOPS), 0, -1):
        if scope := read_module(".".join(parts[:end])):
            return lookup(scope, parts[end:], hops)
    return None


def lookup(scope: Scope, parts: Sequence[str], hops: int = 0) -> Found:
    """What `a.b.c` means in a scope, through imports, aliases and nested definitions."""
    if not parts or hops > _MAX_HOPS:
        return None
    name, rest = parts[0], [part for part in parts[1:] if part != "<locals>"]
    owner = scope.binder(name)
    if owner is None:
        starred = (find(".".join([origin, *parts]), hops + 5) for origin in reversed(scope.top.star_imports))
        return max(starred, key=lambda found: (isinstance(found, Definition), found is not None), default=None)
    definition = Definition(owner, name)
    if name in owner.imports and not (name in owner.statements and definition.node):
        return find(".".join([owner.imports[name][0], *rest]), hops + 1)
    if definition.alias_of:
        return lookup(owner, [*definition.alias_of, *rest], hops + 1)
    if not rest:
        return definition
    inside = definition.inside
    return lookup(inside, rest, hops + 1) if inside and inside.binder(rest[0]) is inside else None


def read_module(module: str) -> Scope | None:
    place = _locate(module)
    if place is None or place[0] is None or place[0].suffix != ".py":
        return None
    try:
        return _parsed(module, place[0].name == "__init__.py", place[0].read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None


def is_near(other: str, package: str) -> bool:
    """Whether two top-level names are one package, or loose files in one folder."""
    if other == package:
        return True
    files = [place[0] for place in map(_locate, (other, package)) if place and place[0] and not place[1]]
    return len(files) == 2 and files[0].parent == files[1].parent


def dotted(node: ast.AST | None) -> list[str]:
    """The parts of `a.b.c`, or none for any other expression."""
    if isinstance(node, ast.Attribute):
        return [*start, node.attr] if (start := dotted(node.value)) else []
    return [node.id] if isinstance(node, ast.Name) else []


def _is_opaque(path: str) -> bool:
    top = path.partition(".")[0]
    if top not in sys.stdlib_module_names:
        return top == "torch"
    # A user's `profile.py` or `code.py` may shadow the standard library's.
    file = (_locate(top) or (None,))[0]
    return file is None or file.is_relative_to(Path(ast.__file__).parent)


def _locate(module: str) -> tuple[Path | None, list[Path]] | None:
    """A module's file and a package's folders. `find_spec` of a dotted name would import its parents."""
    loaded = getattr(sys.modules.get(module), "__dict__", {})
    if loaded.get("__file__"):
        return Path(loaded["__file__"]), [Path(folder) for folder in loaded.get("__path__", ())]
    parent, _, name = module.rpartition(".")
    if not name.replace("-", "_").isidentifier() or len(module) > 250:
        return None
    folders = [str(folder) for folder in (_locate(parent) or (None, []))[1]] if parent else []
    try:
        spec = PathFinder.find_spec(name, folders) if parent else find_spec(name)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    file = Path(spec.origin) if spec.origin and spec.has_location else None
    return file, [Path(folder) for folder in spec.submodule_search_locations or ()]


@functools.lru_cache(maxsize=128)
def _parsed(module: str, is_package: bool, content: bytes) -> Scope:
    with warnings.catch_warnings(action="ignore"):
        body = ast.parse(content).body
    return Scope(module, module if is_package else module.rpartition(".")[0], body, "", None)


@functools.lru_cache(maxsize=1024)
def _inside(definition: Definition) -> Scope | None:
    node, outer = definition.node, definition.scope
    if node is None:
        return None
    prefix = definition.qualname + ("." if isinstance(node, ast.ClassDef) else ".<locals>.")
    return Scope(outer.module, outer.package, node.body, prefix, outer)


def _flattened(body: Sequence[ast.AST]) -> Iterator[ast.stmt]:
    """The statements of one scope, also those under `if`, `try` and `with`."""
    for node in body:
        if isinstance(node, ast.If | ast.Try | ast.ExceptHandler | ast.With | ast.For | ast.While):
            yield from _flattened(list(ast.iter_child_nodes(node)))
        elif isinstance(node, ast.stmt):
            yield node


def _assigned(target: ast.expr) -> list[str]:
    """`TABLE[key] = ...` is part of what TABLE is."""
    if isinstance(target, ast.Tuple | ast.List):
        return [name for item in target.elts for name in _assigned(item)]
    if isinstance(target, ast.Attribute | ast.Subscript | ast.Starred):
        return _assigned(target.value)
    return dotted(target)
