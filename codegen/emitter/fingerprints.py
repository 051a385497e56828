"""A digest of what some definitions do, blind to how they are written."""

import ast
import dataclasses
import functools
import symtable
from collections.abc import Iterable, Iterator

import libcst as cst

from codegen.emitter.scopes import Definition, Scope, dotted, is_near, lookup
from codegen.plan.files import digest

# Its models are self-contained files. Everything else in it changes with each release.
SHARED_PACKAGE = "transformers"
_LAYOUT_NODES = (
    cst.BaseParenthesizableWhitespace,
    cst.TrailingWhitespace,
    cst.EmptyLine,
    cst.LeftParen,
    cst.RightParen,
    cst.Comma,
)


def fingerprint(roots: Iterable[Definition]) -> str:
    """Covers the roots, and all that they reach in their own file or their own package."""
    facts: set[str] = set()
    pending, seen = list(roots), set()
    while pending:
        definition = pending.pop()
        if definition in seen:
            continue
        seen.add(definition)
        statements = definition.scope.statements[definition.name]
        facts.add(f"{definition.qualname} is {[_digest(statement) for statement in statements]}")
        for parts in {parts for statement in statements for parts in _references(statement)}:
            owner = definition.scope.binder(parts[0])
            if owner and parts[0] in owner.imports:
                facts.add(f"{parts[0]} comes from {sorted(set(owner.imports[parts[0]]))}")
            # `torch.backends.x = True` binds no torch of the file's own.
            if owner and parts[0] in owner.statements and parts[0] not in owner.imports:
                pending.append(Definition(owner, parts[0]))
            else:
                pending += _imported_helper(definition.scope, parts)
    return digest("\n".join(sorted(facts)))[:16]


def _imported_helper(scope: Scope, parts: tuple[str, ...]) -> list[Definition]:
    """The definition behind an imported name, if it is the user's own: in the same package, or a neighbouring file."""
    package = scope.module.partition(".")[0]
    owner = scope.binder(parts[0])
    origins = owner.imports[parts[0]] if owner else scope.top.star_imports
    own = owner and parts[0] in owner.statements
    if package == SHARED_PACKAGE and not own:
        return []
    if not own and not any(is_near(origin.partition(".")[0], package) for origin in origins):
        return []
    found = (lookup(scope, parts[:length]) for length in range(1, len(parts) + 1))
    return [definition for definition in found if isinstance(definition, Definition)][:1]


@functools.lru_cache(maxsize=4096)
def _references(statement: ast.stmt) -> set[tuple[str, ...]]:
    """The dotted names that a statement takes from the scopes around it."""
    chains = {tuple(dotted(node)) for node in ast.walk(statement)} - {()}
    try:
        outer = set(_global_names(symtable.symtable(ast.unparse(statement), "<source>", "exec")))
    except SyntaxError:  # `nonlocal`, apart from its function
        return chains
    return {chain for chain in chains if chain[0] in outer}


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    # A class body may read a global and bind the same name: `eps = eps`.
    in_function = isinstance(table, symtable.Function)
    yield from (s.get_name() for s in table.get_symbols() if s.is_referenced() and (s.is_global() or not in_function))
    for child in table.get_children():
        yield from _global_names(child)


@functools.lru_cache(maxsize=4096)
def _digest(statement: ast.stmt) -> str:
    # Unparsing takes the statement out of its file, whatever its indentation. Its text differs between
    # Python versions, so it is libcst's tree that is hashed.
    return digest("\0".join(_tokens(cst.parse_statement(ast.unparse(statement)))))


def _tokens(node: object) -> Iterator[str]:
    match node:
        case cst.SimpleString():
            yield ascii(node.evaluated_value)
        case cst.FormattedStringText():
            yield ascii(node.value.encode("ascii", "backslashreplace").decode("unicode_escape"))
        case cst.FormattedString():
            yield from ("f(", *_tokens(node.parts), ")")
        case cst.SimpleStatementLine(body=[cst.Expr(value=cst.SimpleString()) | cst.Pass()]):
            pass
        case cst.CSTNode() if not isinstance(node, _LAYOUT_NODES):
            yield f"{type(node).__name__}("
            for name in _field_names(type(node)):
                if inner := list(_tokens(getattr(node, name))):
                    yield from (f"{name}=", *inner)
            yield ")"
        case tuple() | list():
            for item in node:
                yield from _tokens(item)
        case str() if node.strip():
            yield node


@functools.cache
def _field_names(kind: type) -> list[str]:
    return sorted(field.name for field in dataclasses.fields(kind))
