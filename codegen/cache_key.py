"""A digest of all that freeze goes by, under which a generated folder is cached."""

import enum
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor, nn

from codegen.emitter.source import describe
from codegen.plan.versions import versions
from codegen.runtime.collectives.containers import named_leaves
from codegen.runtime.install.changes import has_own_code
from codegen.runtime.install.model_checks import config_settings
from codegen.runtime.sharding.modules import named_tensors

# Freeze tries both modes, and the others say where a model came from.
_IGNORED_ATTRIBUTES = {*vars(nn.Module()), "name_or_path", "_internal_dict"}
# The code of these is known by its version, and takes its settings from the model.
_LIBRARIES = {*sys.stdlib_module_names, "codegen", "diffusers", "numpy", "peft", "torch", "transformers"}
_PLAIN = int | float | str | bytes | range | slice | EllipsisType | enum.Enum | torch.dtype | Path | None
_MOST_OBJECTS = 100_000


def cache_key(model: nn.Module, options: Mapping[str, Any]) -> tuple[str, bool]:
    """And whether it tells all. A hook, or a class from a notebook, may change without a trace in it."""
    classes, values = sorted(_classes(model), key=_name), _Values()
    first_names: dict[Tensor, str] = {}
    facts = [
        _own_source(),
        sorted(versions("torch", *{cls.__module__.partition(".")[0] for cls in classes}).items()),
        [(values.of(cls), _source_of(cls)) for cls in classes],
        config_settings(model),
        [(path, _name(type(module)), values.of_members(vars(module))) for path, module in model.named_modules()],
        [(name, t.shape, t.dtype, first_names.setdefault(t, name)) for name, _, _, t in named_tensors(model)],
        values.of_members(options),
    ]
    is_readable = all(_is_of_a_file(cls) or _is_of_a_library(cls) for cls in classes)
    tells_all = is_readable and values.are_complete and not has_own_code(model) and "forward" not in vars(model)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16], tells_all


class _Values:
    """The settings that code can reach: attributes, closures, and the script's globals that it names."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, object]] = {}  # holding an object keeps its id from being reused
        self.are_complete = True

    def of_members(self, members: Mapping[str, Any]) -> list[object]:
        kept = {name: members[name] for name in sorted(members) if name not in _IGNORED_ATTRIBUTES}
        return [(name, self.of(leaf)) for name, leaf in named_leaves(kept, "")]

    def of(self, value: Any) -> object:
        if isinstance(value, Tensor):  # an example's values are often drawn anew at each start
            return value.shape, value.dtype
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, set | frozenset):
            return sorted(repr(self.of(item)) for item in value)
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        self.are_complete &= len(self._seen) < _MOST_OBJECTS
        name = _name(value if hasattr(value, "__qualname__") else type(value))
        return name, self.of_members(dict(self._members(value))) if self.are_complete else []

    def _members(self, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, functools.partial):
            yield "call", (value.func, value.args, value.keywords)
        elif isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
            yield "function", (value.__func__, getattr(value, "__self__", None))
        elif isinstance(value, property):
            yield "function", value.fget
        elif inspect.isfunction(value):
            yield from _variables(value)
        elif inspect.isclass(value):
            own = (cls for cls in reversed(value.__mro__) if not _is_of_a_library(cls))
            members = (item for cls in own for item in vars(cls).items())
            yield from ((name, member) for name, member in members if name == "__call__" or name[:2] != "__")
        elif isinstance(value, nn.Module) or inspect.ismodule(value) or inspect.isroutine(value):
            return
        elif hasattr(value, "__dict__"):
            # transformers' configs keep hashes and paths to themselves.
            is_config = hasattr(value, "to_json_string")
            yield "__class__", type(value)
            yield from ((name, each) for name, each in vars(value).items() if not (is_config and name[0] == "_"))
        elif not isinstance(value, torch.device | torch.Generator) and not inspect.isdatadescriptor(value):
            self.are_complete = False


def _variables(function: Any) -> Iterator[tuple[str, Any]]:
    codes = [function.__code__]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    is_own = function.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES
    if is_own or "<" in function.__qualname__:
        yield "closure", [cell.cell_contents for cell in function.__closure__ or ()]
    if is_own:
        names = {name for code in codes for name in code.co_names}
        yield "code", [(c.co_code, c.co_names, [v for v in c.co_consts if not inspect.iscode(v)]) for c in codes]
        yield "defaults", (function.__defaults__, function.__kwdefaults__)
        yield "globals", {name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())}


def _classes(model: nn.Module) -> set[type]:
    """Those of the modules, and of the objects that they call, such as an attention processor."""
    helpers = (value for module in model.modules() for value in vars(module).values() if callable(value))
    return {type(each) for each in (*model.modules(), *helpers) if type(each).__module__ != "builtins"}


def _is_of_a_library(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _LIBRARIES


def _is_of_a_file(cls: type) -> bool:
    return Path(getattr(sys.modules.get(cls.__module__), "__file__", None) or "").is_file()


def _source_of(cls: type) -> object:
    """A fingerprint follows the class into other files, and takes long for a library's."""
    if not _is_of_a_library(cls) and (record := describe(cls.__module__, cls.__qualname__)):
        return record
    return hashlib.sha256(Path(inspect.getfile(cls)).read_bytes()).hexdigest() if _is_of_a_file(cls) else ""


def _name(item: Any) -> str:
    return f"{getattr(item, '__module__', '')}.{item.__qualname__}"


@functools.cache
def _own_source() -> str:
    """A clone changes without a new version number."""
    folders = [path for path in sorted(Path(__file__).parent.iterdir()) if path.is_dir()]
    files = (file for folder in folders for file in sorted(folder.rglob("*")) if file.suffix in (".py", ".jinja"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
