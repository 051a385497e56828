"""A cache holds one rank's heads under tp, and its tokens under cp. It is marked with whose they are.

The mark is a plain string, which copies and pickles keep. A filled cache without one is judged by its values.
"""

import functools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from codegen.plan.context import CP
from codegen.plan.errors import ShardedCacheError
from codegen.runtime.collectives.containers import named_leaves
from codegen.runtime.parallel.context.decode.layers import ShardedLayer
from codegen.runtime.parallel.context.wrapper import is_cache
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.installation import Installation, after_forward, before_forward
from codegen.runtime.sharding.modules import is_transformer

_MARK = "_filled_by"
_ALIKE = "one process, or by one rank for all"  # which is right only if the plan does not shard what is cached
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WITHOUT_TP = "a model without tp"
_REMEDY = "fill it with this model, and have each rank save and load a file of its own"


def mark_caches(model: nn.Module, installation: Installation) -> None:
    tp, cp = (axis if (axis := installation.axes.get(name)) and axis.size > 1 else None for name in ("tp", CP))
    specs = [spec for record in installation.modules.values() for spec in record.specs.values()]
    layout = sorted({repr((spec.shape, split)) for spec in specs if (split := spec.on("tp"))})
    name = f"rank {tp.rank} of tp={tp.size} (layout {zlib.crc32(repr(layout).encode()):08x})" if tp else _WITHOUT_TP
    if pp := installation.pipeline:
        stages = f"rank {pp.rank} of pp={pp.size} (stages {zlib.crc32(repr(installation.plan.stages).encode()):08x})"
        name = f"{name} and {stages}" if tp else stages
    owner = _Owner(name, tp, cp)
    for module in list(filter(is_transformer, model.modules())) or [model]:
        before_forward(module, functools.partial(_before, owner), with_kwargs=True)
        after_forward(module, functools.partial(_after, owner), with_kwargs=True)


@attrs.frozen(eq=False)
class _Owner:
    name: str
    tp: Axis | None
    cp: Axis | None


def _before(owner: _Owner, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for value in (*args, *kwargs.values()):
        if is_cache(value) and (mark := getattr(value, _MARK, None)) != owner.name:
            if not torch.compiler.is_compiling():
                _admit(owner, value)
            elif mark is not None or owner.cp:  # under cp, attention leaves the graph anyway
                torch.compiler.disable(_admit)(owner, value)


def _after(owner: _Owner, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    results = result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else ()
    for value in (*args, *kwargs.values(), *results):
        if is_cache(value) and (mark := getattr(value, _MARK, None)) != owner.name:
            if mark == _ALIKE:
                (torch.compiler.disable(_confirm) if torch.compiler.is_compiling() else _confirm)(owner, value)
            elif mark is None:
                setattr(value, _MARK, owner.name)


def _admit(owner: _Owner, cache: Any) -> None:
    mark, is_filled = getattr(cache, _MARK, None), any(tensor.any() for tensor in _states(_parts(cache)))
    if is_filled and mark not in (None, _ALIKE):
        raise _foreign(owner, mark)
    if owner.cp and not _are_alike(owner.cp, (part for part in _parts(cache) if not isinstance(part, ShardedLayer))):
        raise ShardedCacheError(
            "this cache differs between the cp ranks, as when it is built from the tensors of a sharded one, which are "
            "only one rank's tokens; copy a cache with copy.deepcopy, and shorten it with crop"
        )
    if is_filled and owner.tp and (mark == _ALIKE or _are_alike(owner.tp, _parts(cache))):
        setattr(cache, _MARK, _ALIKE)
        for part in _parts(cache):
            if hasattr(part, "layers"):
                vars(part)["update"] = functools.partial(_update, owner, cache, part)
    else:
        setattr(cache, _MARK, owner.name)


def _update(owner: _Owner, cache: Any, part: Any, *args: Any, **kwargs: Any) -> Any:
    """Names the cause where torch would only find that two shapes differ."""
    given = dict(zip(("key_states", "value_states", "layer_idx"), args, strict=False)) | kwargs
    new, index = given.get("key_states"), given.get("layer_idx", len(part.layers))
    held = getattr(part.layers[index], "keys", None) if index < len(part.layers) else None
    if isinstance(held, Tensor) and isinstance(new, Tensor) and held.dim() == 4 and held.shape[1::2] != new.shape[1::2]:
        _stop_watching(cache)
        delattr(cache, _MARK)
        raise _foreign(owner, "one process, or under another plan")
    return type(part).update(part, *args, **kwargs)


def _confirm(owner: _Owner, cache: Any) -> None:
    """If the ranks have added different values, they needed different ones to begin with."""
    _stop_watching(cache)
    if owner.tp and not _are_alike(owner.tp, _parts(cache)):
        raise _foreign(owner, _ALIKE)
    setattr(cache, _MARK, owner.name)


def _stop_watching(cache: Any) -> None:
    for part in _parts(cache):
        vars(part).pop("update", None)


def _foreign(owner: _Owner, filler: str) -> ShardedCacheError:
    return ShardedCacheError(
        f"this cache was filled by {filler}, so it does not hold the heads of {owner.name}; {_REMEDY}"
    )


def _parts(cache: Any) -> Iterator[Any]:
    """The cache, its layers, and the caches inside it."""
    yield cache
    for value in list(vars(cache).values()):
        for each in value if isinstance(value, list) else [value]:
            if is_cache(each):
                yield from _parts(each)


def _states(parts: Iterable[Any]) -> Iterator[Tensor]:
    """Keys, values and recurrent states. Counters have fewer dimensions."""
    leaves = (leaf for part in parts for _, leaf in named_leaves(vars(part), ""))
    return (leaf for leaf in leaves if type(leaf) is Tensor and leaf.dim() > 2)


def _are_alike(axis: Axis, parts: Iterable[Any]) -> bool:
    # Integers give the same sum in any order. A static cache that holds only zeros counts as empty.
    bits = (state.detach().view(_INTEGERS[state.itemsize]) for state in _states(parts))
    sums = [(each.shape, total) for each in bits if (total := int(each.sum()))]
    checksums = axis.from_each_rank(torch.tensor([zlib.crc32(repr(sums).encode())], device="cpu"))
    return bool((checksums == checksums[0]).all())
