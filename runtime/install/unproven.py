"""Guards for what freeze could not prove: branches that no example took, and gradients that no sum covers."""

import functools
import inspect
import sys
import weakref
from collections.abc import Iterator, Mapping
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from codegen.plan import paths
from codegen.plan.paths import PathTable
from codegen.plan.records import ClassRecord
from codegen.plan.unproven import UnprovenError
from codegen.runtime.collectives.containers import tensors_in
from codegen.runtime.collectives.ports import by_key
from codegen.runtime.install.branches import functions_of, with_probes
from codegen.runtime.parallel.context.wrapper import is_cache
from codegen.runtime.sharding.installation import Installation, after_forward, before_forward, installed
from codegen.runtime.sharding.modules import is_transformer

_OWN = "made_by_an_installed_model"
_probed: "weakref.WeakKeyDictionary[FunctionType, set[int]]" = weakref.WeakKeyDictionary()
_tables: "weakref.WeakKeyDictionary[Installation, PathTable[Any]]" = weakref.WeakKeyDictionary()


def guard_unproven(model: nn.Module, installation: Installation, classes: Mapping[str, ClassRecord]) -> None:
    _guard_branches(installation)
    for site, record in installation.boundaries:
        contract, module = site.contract, record.module
        known = classes.get(contract.class_name or "")
        if (
            known
            and known.without_grad
            and contract.rank_local
            and not known.module.startswith(("torch.", "transformers."))
        ):
            names = list(inspect.signature(module.forward).parameters)
            keys = [key for name in known.without_grad if name in names for key in (name, names.index(name))]
            before_forward(module, functools.partial(_refuse_learned_flag, site.path, keys), with_kwargs=True)
    local = (record.module for site, record in installation.boundaries if site.contract.rank_local)
    forwards = {cls.forward for module in local for cls in type(module).__mro__[:2] if hasattr(cls, "forward")}
    if any("past" in name or "cache" in name for each in forwards for name in inspect.signature(each).parameters):
        for module in (module for module in model.modules() if module is model or is_transformer(module)):
            before_forward(module, _refuse_learned_cache, with_kwargs=True)
            after_forward(module, _note_own_cache, with_kwargs=True)


def _guard_branches(installation: Installation) -> None:
    """The probes are in the class's code, and do nothing for a module that is not installed."""
    for record in list(installation.modules.values()) if installation.plan.source.unreached else ():
        unreached = _table_of(installation).get(record.path) or {}
        for name, function in functions_of(record.module, libraries=True).items() if unreached else ():
            if not (numbers := _probed.setdefault(function, set())).issuperset(unreached.get(name, ())):
                numbers.update(unreached[name])
                function.__code__ = with_probes(function, numbers, _unreached)


def _table_of(installation: Installation) -> PathTable[Any]:
    """Without the modules whose entries were removed by hand."""
    if installation not in _tables:
        sites, recorded = installation.sites, installation.plan.source.unreached
        around = {outer for path in sites for outer in paths.ancestors(path)}
        found = {path: branches for pattern, branches in recorded.items() for path in paths.expand(pattern)}
        near = (path for path in found if path in around or not sites.keys().isdisjoint((path, *paths.ancestors(path))))
        _tables[installation] = PathTable({path: found[path] for path in near})
    return _tables[installation]


def _unreached(function: str, number: int) -> None:
    (torch.compiler.disable(_refuse_branch) if torch.compiler.is_compiling() else _refuse_branch)(function, number)


def _refuse_branch(function: str, number: int) -> None:
    frame: FrameType | None = sys._getframe()
    place = function
    while frame:
        code, module = frame.f_code, frame.f_locals.get("self")
        if place == function == code.co_qualname:
            place = f"line {frame.f_lineno} of {code.co_filename}"
        record = installed(module) if isinstance(module, nn.Module) else None
        if record and number in (_table_of(record.installation).get(record.path) or {}).get(function, ()):
            raise UnprovenError(
                f"{paths.shown(record.path)}: {place} would work on this rank's shard, and freeze has not checked it, "
                "because no example took that branch. Freeze again with the model's present settings and with "
                "more_examples that take it, or replicate the module with an override"
            )
        frame = None if code is nn.Module._call_impl.__code__ else frame.f_back


def _refuse_learned_flag(path: str, keys: list[Any], _: nn.Module, args: Any, kwargs: Any) -> None:
    """Generated code sums no gradient of an argument that the signature shows to be a flag or an id."""
    values = by_key(args, kwargs) if torch.is_grad_enabled() else {}
    for key in (key for key in keys if getattr(values.get(key), "requires_grad", False)):
        raise UnprovenError(
            f"{paths.shown(path)}: argument {key!r} requires a gradient, but the signature shows it as a flag or an "
            "id, whose gradient is not summed over the ranks; annotate it as a Tensor, then freeze and emit again"
        )


def _cached_nodes(values: Any) -> Iterator[Any]:
    """The autograd node of each tensor that needs a gradient, in the caches among these values. None for a leaf."""
    for cache in filter(is_cache, values):
        yield from _cached_nodes(vars(cache).values())
        for layer in getattr(cache, "layers", ()):
            yield from (tensor.grad_fn for _, tensor in tensors_in(vars(layer)) if tensor.requires_grad)


def _refuse_learned_cache(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """What the model itself has cached sends its gradient back through the sums. Nothing else would."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return
    pending, seen = list(_cached_nodes((*args, *kwargs.values()))), set()
    while pending:
        node = pending.pop()
        if node is None or isinstance(getattr(node, "variable", None), Tensor):
            raise UnprovenError(
                "the cache holds tensors that require a gradient, such as a learned prefix, and each rank would get "
                "only its share of that gradient; detach them, learn a prompt through inputs_embeds, or replicate the "
                "attention modules with an override"
            )
        if node not in seen and _OWN not in node.metadata:
            seen.add(node)
            pending += [source for source, _ in node.next_functions if source is not None]


def _note_own_cache(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        returned = result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else ()
        for node in filter(None, _cached_nodes(dict.fromkeys(filter(is_cache, (*args, *kwargs.values(), *returned))))):
            node.metadata[_OWN] = True
