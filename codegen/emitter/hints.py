"""What a forward's source shows about its arguments. Where it shows nothing, generated code assumes the worst."""

import ast
import re

from codegen.emitter.scopes import Definition, Outside, dotted, lookup
from codegen.emitter.signatures import VARIADIC, arguments_of

_SCALARS = {"bool", "int", "str"}
_INTEGER_TENSORS = {"LongTensor", "IntTensor"}
_NEUTRAL = {"None", "Optional", "Union", "typing", "torch"}


def without_grad(forward: ast.FunctionDef) -> tuple[str, ...]:
    """The arguments that hold flags, counts or ids."""
    names = []
    for argument, kind, default in arguments_of(forward):
        if argument.annotation and kind not in VARIADIC:
            types = set(re.findall(r"\w+", ast.unparse(argument.annotation))) - _NEUTRAL
            # Masks are often annotated as integer tensors, and are given learned biases all the same.
            allowed = _SCALARS | _INTEGER_TENSORS if argument.arg.endswith("_ids") else _SCALARS
            names += [argument.arg] * bool(types and types <= allowed)
        elif isinstance(default, ast.Constant) and isinstance(default.value, bool | str):
            names.append(argument.arg)  # not a number: `bias=0` may be given a tensor
    return tuple(names)


def takes_none(forward: ast.FunctionDef, owner: Definition) -> tuple[str, ...]:
    """The arguments for which passing None is the same as passing nothing: no decorator fills them from **kwargs."""
    if not forward.args.kwarg or _may_wrap_forward(owner):
        return ()
    arguments = arguments_of(forward)
    names = [a.arg for a, _, default in arguments if isinstance(default, ast.Constant) and default.value is None]
    for decorator in forward.decorator_list:
        # One that names arguments, as in `@rename("old", "new")`, is about those. Any other may touch them all.
        named = {node.value for node in ast.walk(decorator) if isinstance(node, ast.Constant)}
        named &= {argument.arg for argument, _, _ in arguments}
        names = [name for name in names if named and name not in named]
    return tuple(names)


def _may_wrap_forward(owner: Definition) -> bool:
    """Through a decorator of the class, or an assignment after it."""
    for decorator in owner.node.decorator_list if owner.node else ():
        found = lookup(owner.scope, dotted(decorator.func if isinstance(decorator, ast.Call) else decorator))
        if isinstance(found, Definition) and found.node:
            if re.search(r"\.forward = |'forward'", ast.unparse(found.node)):
                return True
        elif not isinstance(found, Outside) or found.missing:
            return True
    return len(owner.scope.statements[owner.name]) > 1
