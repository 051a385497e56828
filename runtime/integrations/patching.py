"""How an entry of the table in `patches.py` is checked, applied and undone."""

import functools
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any

import attrs
from torch import nn
from torch.utils.hooks import RemovableHandle

from codegen.plan.errors import InstallError

VERSIONS_TRIED = {
    "torch": "2.11, 2.13",
    "transformers": "5.17, 5.27",
    "accelerate": "1.16",
    "diffusers": "0.43, 0.44",
    "lightning": "2.6",
    "lightning_fabric": "2.6",
    "peft": "0.22",
    "trl": "1.20, 1.21",
}


@attrs.frozen(eq=False)
class Patch:
    """`signature` is `module:Class.name(its, leading, parameters)`.

    `replacement` is called with the original, and then its arguments. `relies_on` names other things, each with the
    attributes that it must have, or for a function the names that its code must use.
    """

    signature: str
    replacement: Callable[..., Any]
    why: str
    relies_on: Mapping[str, str] = attrs.field(factory=dict)

    @property
    def target(self) -> str:
        return self.signature.partition("(")[0]

    def check(self) -> None:
        if changed := next(self._changes(), None):
            library = re.split("[.:]", changed[0])[0]
            raise InstallError(
                f"cannot patch {self.target}: in {library} {sys.modules[library].__version__}, {' '.join(changed)}. "
                f"Without the patch, {self.why}. "
                f"Use a version that was tried ({VERSIONS_TRIED[library]}), or upgrade parallel-codegen"
            )

    def _changes(self) -> Iterator[tuple[str, str]]:
        yield from changes_in({self.target: "", **self.relies_on})
        expected = re.findall(r"\w+", self.signature.partition("(")[2])
        parameters = list(inspect.signature(resolve(self.target)).parameters) if expected else []
        if "args" in parameters:  # another library's wrapper hides the rest
            expected = expected[: parameters.index("args")]
        if parameters[: len(expected)] != expected:
            yield self.target, f"takes ({', '.join(parameters)})"

    @property
    def name(self) -> str:
        return self.target.replace(":", ".").rpartition(".")[2]

    def apply(self) -> Callable[[], None]:
        """For the whole process. Returns what undoes it."""
        self.check()
        owner = pkgutil.resolve_name(self.target.removesuffix(self.name).rstrip("."))
        stored, original = inspect.getattr_static(owner, self.name), resolve(self.target)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return self.replacement(original, *args, **kwargs)

        kind = {staticmethod: staticmethod, classmethod: staticmethod, property: property}.get(type(stored))
        setattr(owner, self.name, kind(patched) if kind else patched)
        return lambda: setattr(owner, self.name, stored)


@attrs.frozen(eq=False)
class Hook(Patch):
    """Needs no patching: `target` is torch's public function that registers `replacement` for all objects."""

    def apply(self) -> Callable[[], None]:
        self.check()
        handle: RemovableHandle = pkgutil.resolve_name(self.target)(self.replacement)
        return handle.remove


@attrs.frozen(eq=False)
class InheritedPatch(Patch):
    """For a class method that the class only inherits. The original and the replacement take the subclass first."""

    def apply(self) -> Callable[[], None]:
        self.check()
        owner = pkgutil.resolve_name(self.target.removesuffix(self.name).rstrip("."))
        inherited = inspect.getattr_static(owner, self.name)
        setattr(owner, self.name, classmethod(functools.partial(self.replacement, inherited)))
        return lambda: delattr(owner, self.name)


@attrs.frozen(eq=False)
class Override(Patch):
    """Set on the modules of an installed model for which `applies` holds, so it ends with them."""

    applies: Callable[[nn.Module], object] = attrs.field(kw_only=True)

    def set_on(self, module: nn.Module) -> None:
        own = vars(module).get(self.name)
        original = functools.partial(_without_self, own) if own else getattr(type(module), self.name)
        vars(module)[self.name] = functools.partial(self.replacement, original, module)


def changes_in(relies_on: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each target that is not as `Patch.relies_on` describes it, and how."""
    for target, names in relies_on.items():
        try:
            found = inspect.unwrap(resolve(target))
        except (ImportError, AttributeError):
            yield target, "is gone"
            return
        known = _names_in(found.__code__) if hasattr(found, "__code__") else dir(found)
        yield from ((target, f"no longer has {name}") for name in names.split() if name not in known)


def resolve(target: str) -> Any:
    """A property stands for its getter."""
    found = pkgutil.resolve_name(target)
    return found.fget if isinstance(found, property) else found


def _without_self(function: Callable[..., Any], _: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return {*code.co_names, *code.co_varnames}.union(*inner)
