"""Numbers the branches of a model's code, and puts a probe at the start of some. Other branches cost nothing."""

import __future__

import ast
import functools
import inspect
import itertools
import linecache
import sys
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FunctionType
from typing import Any

import attrs
from torch import nn

_LIBRARIES = frozenset({"torch", "transformers", "numpy", "einops", "peft", "codegen", *sys.stdlib_module_names})


@attrs.frozen(eq=False)
class Branch:
    """A statement with those after it, or an arm of a conditional expression. `after` is the branch that leads here."""

    code: list[Any]
    after: int | None
    choice: ast.If | ast.IfExp | None = None  # of which it is the start of one side


def functions_of(module: nn.Module, libraries: bool) -> dict[str, FunctionType]:
    """A module's forward and the functions that it names. Of a library's code, at most the forward."""
    found: dict[str, FunctionType] = {}

    def visit(item: Any, owner: Any) -> None:
        function = inspect.unwrap(getattr(item, "__func__", item)) if inspect.isroutine(item) else item
        if not isinstance(function, FunctionType):
            if callable(item) and not isinstance(item, nn.Module | type) and not inspect.isroutine(item):
                visit(inspect.getattr_static(item, "__call__", None), item)  # such as an attention processor
            return
        code, is_forward = function.__code__, function.__name__ == "forward"
        if code.co_qualname in found or (_is_library(function) and not (libraries and is_forward)):
            return
        found[code.co_qualname] = function
        for name in (name for inner in _nested(code) for name in inner.co_names if not _is_library(function)):
            for scope in (function.__globals__, getattr(owner, "__dict__", {}), *map(vars, type(owner).__mro__)):
                visit(scope.get(name), owner)

    for cls in type(module).__mro__:
        visit(vars(cls).get("forward"), module)
    return found


def branches_of(function: FunctionType) -> list[Branch]:
    """Empty for a function without source."""
    found = _parsed(function)
    return _walk(found[1], lambda _: None) if found else []


def with_probes(function: FunctionType, numbers: Collection[int], probe: Callable[[str, int], None]) -> CodeType:
    """The function's code, which calls `probe(its name, the number)` on entering each of these branches."""
    code, found = function.__code__, _parsed(function)
    if found is None:
        return code
    statement, definition = found
    name = f"_codegen_{probe.__name__.lstrip('_')}"
    function.__globals__[name] = probe

    def call(number: int) -> ast.expr | None:
        arguments: list[ast.expr] = [ast.Constant(code.co_qualname), ast.Constant(number)]
        return ast.Call(ast.Name(name, ast.Load()), arguments, []) if number in numbers else None

    _walk(definition, call)
    # With all that lies around it, so that it gets the same closure.
    tree, flags = ast.fix_missing_locations(ast.Module([statement], [])), __future__.annotations.compiler_flag
    compiled = compile(tree, code.co_filename, "exec", code.co_flags & flags, dont_inherit=True)
    place = code.co_qualname, code.co_firstlineno, code.co_freevars
    return next(
        (new for new in _nested(compiled) if (new.co_qualname, new.co_firstlineno, new.co_freevars) == place), code
    )


def _is_library(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).partition(".")[0] in _LIBRARIES


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.lru_cache(maxsize=16)
def _last_lines(source: str) -> list[int]:
    """Of each outermost statement."""
    try:
        return [statement.end_lineno or 0 for statement in ast.parse(source).body]
    except SyntaxError:  # the file has changed since it was imported
        return []


def _parsed(function: FunctionType) -> tuple[ast.stmt, ast.FunctionDef] | None:
    """A new tree of the outermost statement around the function, and its definition in that tree."""
    code = function.__code__
    lines = linecache.getlines(code.co_filename, function.__globals__)
    for start, stop in itertools.pairwise([0, *_last_lines("".join(lines))]):
        if start < code.co_firstlineno <= stop:
            statement = ast.parse("\n" * start + "".join(lines[start:stop])).body[0]
            for node in (node for node in ast.walk(statement) if isinstance(node, ast.FunctionDef)):
                first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                if (node.name, first) == (code.co_name, code.co_firstlineno):
                    return statement, node
    return None


def _walk(definition: ast.FunctionDef, probe: Callable[[int], ast.expr | None]) -> list[Branch]:
    """Lists the branches, and inserts the probes. Comments and layout do not change the numbers."""
    branches: list[Branch] = []

    def add(code: list[Any], after: int | None, choice: ast.If | ast.IfExp | None) -> tuple[int, ast.expr | None]:
        branches.append(Branch(code, after, choice))
        call = probe(len(branches) - 1)
        return len(branches) - 1, call and ast.copy_location(call, code[0])

    def block(statements: list[ast.stmt], after: int | None, choice: ast.If | None) -> list[ast.stmt]:
        changed: list[ast.stmt] = []
        for at, statement in enumerate(statements):
            after, call = add(statements[at:], after, None if at else choice)
            inside(statement, after)
            changed += [ast.copy_location(ast.Expr(call), call), statement] if call else [statement]
        return changed

    def inside(node: ast.AST, after: int) -> None:
        if isinstance(node, ast.If) and not node.orelse:
            node.orelse = [ast.copy_location(ast.Pass(), node.test)]
        for field, value in ast.iter_fields(node):
            children = value if isinstance(value, list) else [value]
            if children and isinstance(children[0], ast.stmt):
                setattr(node, field, block(children, after, node if isinstance(node, ast.If) else None))
            elif isinstance(node, ast.IfExp) and field != "test":
                _, call = add(children, after, node)
                inside(value, after)
                if call:
                    setattr(node, field, ast.copy_location(ast.BoolOp(ast.Or(), [call, value]), value))
            else:
                for child in children:
                    if isinstance(child, ast.AST):
                        inside(child, after)

    definition.body = block(definition.body, None, None)
    return branches
