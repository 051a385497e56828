"""A forward's parameters as one canonical string: `x, mask=None, *, scale=..., **kwargs`."""

import ast
import functools
import inspect
import math
import tokenize
import types
import warnings
from collections.abc import Callable, Iterable
from inspect import Parameter, Signature
from typing import Any

from codegen.plan.errors import PlanError

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_MAX_LENGTH = 10_000


def signature_in(method: ast.FunctionDef) -> str:
    return _without_self(_parameters(method))


def arguments_of(method: ast.FunctionDef) -> list[tuple[ast.arg, Any, ast.expr | None]]:
    """Each argument's node, with its kind and its default."""
    listed = method.args
    kinds = (
        (Parameter.POSITIONAL_ONLY, listed.posonlyargs),
        (Parameter.POSITIONAL_OR_KEYWORD, listed.args),
        (Parameter.VAR_POSITIONAL, [listed.vararg]),
        (Parameter.KEYWORD_ONLY, listed.kwonlyargs),
        (Parameter.VAR_KEYWORD, [listed.kwarg]),
    )
    defaults = dict(zip(listed.kwonlyargs, listed.kw_defaults, strict=True))
    defaults.update(zip(reversed([*listed.posonlyargs, *listed.args]), reversed(listed.defaults), strict=False))
    return [(node, kind, defaults.get(node)) for kind, nodes in kinds for node in nodes if node]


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


@functools.lru_cache(maxsize=256)
def parse_signature(text: str) -> tuple[Parameter, ...]:
    """Read a signature that came from a file. Only names and literals get through; `...` stays Ellipsis."""
    try:
        if len(text) > _MAX_LENGTH or text.count("(") > 100:
            raise ValueError(text)
        with warnings.catch_warnings(action="ignore"):
            function = ast.parse(f"def forward({text}): pass").body[0]
        parameters = _parameters(function) if isinstance(function, ast.FunctionDef) else []
        canonical = _text(parameters) == text
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        canonical = False
    if not canonical:
        raise PlanError(f"{text[:80]!r} is no signature; write it like 'x, mask=None, *, scale=..., **kwargs'")
    if taken := [p.name for p in parameters if p.name in ("self", "super", "__class__", "__debug__")]:
        raise PlanError(f"a forward with an argument named {taken[0]!r} cannot be subclassed")
    return tuple(parameters)


def _parameters(method: ast.FunctionDef) -> list[Parameter]:
    return [Parameter(node.arg, kind, default=_default(default)) for node, kind, default in arguments_of(method)]


def _default(node: ast.expr | None) -> Any:
    if node is None:
        return Parameter.empty
    try:
        value = ast.literal_eval(node)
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
    method = next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)
    return {p.name for p in _parameters(method) if p.default is ...} if method else set()


def _without_self(parameters: Iterable[Parameter]) -> str:
    return _text([p for at, p in enumerate(parameters) if at or p.kind not in POSITIONAL])


class _Dots:
    def __repr__(self) -> str:
        return "..."


def _text(parameters: Iterable[Parameter]) -> str:
    shown = [p.replace(annotation=p.empty, default=_Dots() if p.default is ... else p.default) for p in parameters]
    return str(Signature(shown))[1:-1]
