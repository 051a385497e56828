"""A forward's parameters as one canonical string: `x, mask=None, *, scale=..., **kwargs`."""

import ast
import inspect
import math
import tokenize
import types
from collections.abc import Callable, Iterable
from inspect import Parameter, Signature
from typing import Any

import libcst as cst

from codegen.plan.errors import PlanError

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_MAX_LENGTH = 10_000
_EMPTY_MODULE = cst.Module([])


def signature_in(definition: str) -> str:
    """The signature of the method that this source text defines."""
    return _without_self(_parameters(definition))


def signature_of(function: Callable[..., Any]) -> str:
    """The signature of a live method, bound or not, exactly as `signature_in` reads it from source."""
    plain = _undecorated(getattr(function, "__func__", function))
    if not isinstance(plain, types.FunctionType):
        return "*args, **kwargs"
    # A copy, because a decorator may have left a `__signature__` on the original.
    bare = types.FunctionType(plain.__code__, {}, None, plain.__defaults__, plain.__closure__)
    bare.__kwdefaults__ = plain.__kwdefaults__
    computed = _computed_defaults(bare)
    return _without_self(
        p if p.default is p.empty or (_is_literal(p.default) and p.name not in computed) else p.replace(default=...)
        for p in inspect.signature(bare).parameters.values()
    )


def parse_signature(text: str) -> list[Parameter]:
    """Read a signature that came from a file. Only names and literals get through; `...` stays Ellipsis."""
    try:
        if len(text) > _MAX_LENGTH or text.count("(") > 100:
            raise ValueError(text)
        parameters = _parameters(f"def forward({text}): pass")
        canonical = _text(parameters) == text
    except (cst.ParserSyntaxError, cst.CSTValidationError, SyntaxError, ValueError, RecursionError, MemoryError):
        canonical = False
    if not canonical:
        raise PlanError(f"{text[:80]!r} is no signature; write it like 'x, mask=None, *, scale=..., **kwargs'")
    if taken := [p.name for p in parameters if p.name in ("self", "super", "__class__", "__debug__")]:
        raise PlanError(f"a forward with an argument named {taken[0]!r} cannot be subclassed")
    return parameters


def _parameters(definition: str) -> list[Parameter]:
    ast.parse(definition)  # Its nesting is bounded; libcst's native parser would overflow the stack.
    function = cst.parse_statement(definition)
    if not isinstance(function, cst.FunctionDef):
        raise ValueError(definition)
    listed = function.params
    kinds = (
        (Parameter.POSITIONAL_ONLY, listed.posonly_params),
        (Parameter.POSITIONAL_OR_KEYWORD, listed.params),
        (Parameter.VAR_POSITIONAL, [listed.star_arg]),
        (Parameter.KEYWORD_ONLY, listed.kwonly_params),
        (Parameter.VAR_KEYWORD, [listed.star_kwarg]),
    )
    return [
        Parameter(node.name.value, kind, default=_default(node.default))
        for kind, nodes in kinds
        for node in nodes
        if isinstance(node, cst.Param)
    ]


def _default(node: cst.BaseExpression | None) -> Any:
    if node is None:
        return Parameter.empty
    try:
        value = ast.literal_eval(f"({_EMPTY_MODULE.code_for_node(node)})")
    except (ValueError, TypeError, SyntaxError):
        return ...
    return value if _is_literal(value) else ...


def _is_literal(value: object) -> bool:
    """Immutable values only: a copy of a list would not be the parent's list."""
    if type(value) is tuple:
        return all(map(_is_literal, value))
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


def _undecorated(function: Any) -> Any:
    function = inspect.unwrap(function)
    # A decorator without functools.wraps keeps the method in its closure.
    if isinstance(function, types.FunctionType) and function.__code__.co_name != "forward":
        for inner in inspect.getclosurevars(function).nonlocals.values():
            if isinstance(inner, types.FunctionType) and inner.__name__ == "forward":
                return _undecorated(inner)
    return function


def _computed_defaults(function: types.FunctionType) -> set[str]:
    """`eps=EPS` looks like a literal once it has run. Only the source can tell."""
    try:
        text = inspect.getsource(function.__code__)
        tree = ast.parse(f"if 1:\n{text}" if text[0].isspace() else text)
    except (OSError, SyntaxError, tokenize.TokenError):
        return set()
    headers = (node.args for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    header = ast.unparse(next(headers, ast.Name("")))
    return {p.name for p in _parameters(f"def forward({header}): pass") if p.default is ...}


def _without_self(parameters: Iterable[Parameter]) -> str:
    return _text([p for at, p in enumerate(parameters) if at or p.kind not in POSITIONAL])


class _Dots:
    def __repr__(self) -> str:
        return "..."


def _text(parameters: Iterable[Parameter]) -> str:
    shown = [p.replace(annotation=p.empty, default=_Dots() if p.default is ... else p.default) for p in parameters]
    return str(Signature(shown))[1:-1]
