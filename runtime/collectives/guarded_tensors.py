"""What code outside a boundary gets when it reaches for a sharded parameter, or for its gradient.

Outside its boundary such a tensor has a subclass of its own class. Work on single elements stays on the shard, and
gives guarded results. Anything else gets what one process would. Inside the boundary the tensor has its own class
again, so a forward pays nothing for this. See docs/parameters.md.
"""

import copy
import functools
import itertools
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from codegen.plan.errors import ShardError
from codegen.plan.records import PP
from codegen.runtime.collectives import full_tensors
from codegen.runtime.collectives.containers import map_tensors, tensors_in
from codegen.runtime.collectives.full_tensors import ADVICE, Flattened, Loan
from codegen.runtime.collectives.operator_kinds import MEMORY, SIZES, Kind, is_in_place, kind_of, name_of
from codegen.runtime.collectives.positions import require_one_meaning
from codegen.runtime.collectives.script_collectives import BLENDING, require_same_shards
from codegen.runtime.sharding.lockstep import call_on
from codegen.runtime.sharding.modules import setting
from codegen.runtime.sharding.spec import ShardSpec, is_distributed, local_part

Spec = ShardSpec | Flattened
F = TypeVar("F", bound=Callable[..., Any])

# Code in these modules reads a weight's shape in order to fill all of it.
_SIZE_FULL_TENSORS = ("torch.nn.init", "peft.utils.hotswap", "diffusers.loaders.lora_pipeline")
_CONSTRUCTOR_DEPTH = 12  # frames
# Code in these modules manages shards, and gets them as they are.
_TORCH_MANAGERS = "distributed nn.parallel _dynamo _inductor _subclasses _functorch._aot_autograd fx".split()
_MANAGERS = ("codegen.runtime.", *(f"torch.{name}." for name in _TORCH_MANAGERS))
_DISPATCHERS = frozenset(
    f"torch.{name}" for name in "overrides _tensor functional nn.functional _ops _jit_internal".split()
)
_PROPERTIES: Any = Tensor.dtype, Tensor.device, Tensor.shape, Tensor.requires_grad
_TRACED = frozenset((*(each.__get__ for each in _PROPERTIES), Tensor.size, Tensor.is_floating_point))
# On a module's tensor: whether code outside its boundary has used it in a place that the backward pass runs again.
REACHED = "_reached_from_outside"
# Set where a backward pass starts with the guards switched off. It has to switch them on again.
starts_backward = ContextVar("starts_backward", default=False)


class Guarded(Tensor):
    """`_shard_spec` is None for a replicated parameter whose gradient is summed over the ranks."""

    unguarded: ClassVar[type[Tensor]]
    _shard_spec: Any = None
    step: ClassVar[Any] = None  # that of an optimizer, while it runs
    # While a model with stages runs: whether one stage is at work, or else what has a stage apply an operator.
    is_in_stage: ClassVar[bool] = False
    between_layers: ClassVar[Any] = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_compiling():
            if func not in _TRACED:
                return _call_eagerly(func, args, kwargs or {}, "")
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        frame: Any = sys._getframe(1)
        while (caller := frame.f_globals.get("__name__", "")) in _DISPATCHERS:
            frame = frame.f_back
        if any(other not in UNGUARDED and hasattr(other, "stands_in") for other in types):
            return NotImplemented  # it comes back with its real tensor
        if _gets_shard(caller, frame, args, kwargs):
            with torch._C.DisableTorchFunctionSubclass():
                if func in BLENDING and not _caller_of_collective(frame).startswith(_MANAGERS):
                    require_same_shards(func, args[0], spec_on(args[0]), kwargs.get("group"))
                return func(*args, **kwargs or {})
        require_one_meaning(name_of(func), args, spec_on(args[0]) if args else None, frame)
        return _call_eagerly(func, args, kwargs or {}, caller)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        spec = self._shard_spec
        try:
            twin = guard(copy.deepcopy(unguard(self), memo), spec)
            vars(twin).update({REACHED: False} if REACHED in vars(self) else {})
            return twin
        finally:
            guard(self, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file gets the full tensor, as in one process."""
        with torch._C.DisableTorchFunctionSubclass():
            values = self.detach()
        full = full_tensors.gathered(values, self._shard_spec) if self._shard_spec else values
        is_parameter = isinstance(self, nn.Parameter)
        return (nn.Parameter(full, self.requires_grad) if is_parameter else full).__reduce_ex__(protocol)


UNGUARDED: dict[type, type[Tensor]] = {}  # by guarded class


@functools.cache
def _guarded_class(cls: type[Tensor]) -> type:
    guarded = type(f"Sharded{cls.__name__}", (Guarded, cls), {"unguarded": cls, "__module__": __name__})
    UNGUARDED[guarded] = cls
    return guarded


def guard(tensor: Any, spec: Spec | None) -> Any:
    """In place."""
    if type(tensor) not in UNGUARDED:
        tensor.__class__ = _guarded_class(tensor.__class__)
    if not (Guarded.is_in_stage and is_on_stages(tensor._shard_spec)):
        tensor._shard_spec = spec
    return tensor


def unguard(tensor: Any) -> Any:
    """In place. `guard(tensor, tensor._shard_spec)` undoes it."""
    if cls := UNGUARDED.get(type(tensor)):
        tensor.__class__ = cls
    return tensor


def spec_on(tensor: Any) -> Any:
    spec = tensor._shard_spec if type(tensor) in UNGUARDED else None
    return spec.within_stage if Guarded.is_in_stage and isinstance(spec, ShardSpec) else spec


def is_on_stages(spec: Spec | None) -> bool:
    return isinstance(spec, ShardSpec) and spec.on(PP) is not None


def in_full_on_stage(tensor: Tensor) -> Tensor:
    """A parameter for the code between layers, on a stage that holds it."""
    with torch._C.DisableTorchFunctionSubclass():
        shared = _with_shared_gradient(tensor) if torch.is_grad_enabled() and tensor.requires_grad else tensor
        full = full_tensors.gathered(shared, spec_on(tensor) or ShardSpec.of(tensor))
        return full.view_as(full)


def on_shards(function: F) -> F:
    """For the runtime's loops over all parameters. They get the shards anyway, and this saves asking for each."""

    @functools.wraps(function)
    def unguarded(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    return cast(F, unguarded)


def _caller_of_collective(frame: FrameType) -> str:
    modules = (outer.f_globals.get("__name__", "") for outer, _ in traceback.walk_stack(frame.f_back))
    return next((module for module in modules if module != "torch.distributed.c10d_logger"), "")


def _gets_shard(caller: str, frame: FrameType, args: Any, kwargs: Any) -> bool:
    if frame.f_code.co_filename.startswith("<eval_with_key>"):  # a graph holds only what was let through
        return True
    if caller.startswith(_MANAGERS):  # but a layer's own matmul may be called from anywhere
        return not caller.startswith("codegen.runtime.kernels.") or frame.f_code.co_name == "backward"
    # Code that runs again in the backward pass finds its boundary's tensors guarded, and must get what it got before.
    if torch._C._current_graph_task_id() == -1 or not _runs_again(frame):
        return False
    guarded = (tensor for _, tensor in tensors_in((args, kwargs)) if type(tensor) in UNGUARDED)
    return all(vars(tensor).get(REACHED) is False for tensor in guarded)


def _runs_again(frame: FrameType | None) -> bool:
    """Whether this is code of an autograd function or of an activation checkpoint."""
    for outer, _ in traceback.walk_stack(frame):
        if (module := outer.f_globals.get("__name__")) in ("torch.utils.checkpoint", "torch.autograd.function"):
            return True
        if module == "torch.autograd.graph":  # a hook, which the engine calls
            break
    return False


def _call(func: Any, args: Any, kwargs: dict[str, Any], caller: str) -> Any:
    name = name_of(func)
    if Guarded.between_layers and _needs_its_stage(func, name, args, kwargs):
        return Guarded.between_layers(func, args, kwargs)
    with torch._C.DisableTorchFunctionSubclass():
        if getattr(func, "__name__", "") == "__set__":
            return _set(func, name, *args)
        if name == "grad" and func is not torch.autograd.grad:  # read several times a step
            gradient, spec = func(*args), spec_on(args[0])
            return guard(gradient, spec) if spec and gradient is not None else gradient
        if name in SIZES:
            return _size(func, args, kwargs, caller)
        if func is torch.autograd.grad or name == "backward":
            with setting(starts_backward, True):
                result = func(*args, **kwargs)
            return result and _with_specs_of(args[1], result)
        if name == "register_hook":
            return func(args[0], functools.partial(_guarding_hook, spec_on(args[0]), args[1]))
        if name.startswith("_foreach_"):
            return _for_each(func, name, args, kwargs, caller)

        tensors = [tensor for _, tensor in tensors_in((args, kwargs))]
        kind = kind_of(name, type(tensors[0]) in UNGUARDED, len(tensors) > 1)
        if kind == Kind.STORAGE:
            return func(*(_in_step(name, args) if Guarded.step else args), **kwargs)
        for tensor in tensors:
            if vars(tensor).get(REACHED) is False and _runs_again(sys._getframe()):
                vars(tensor)[REACHED] = True
        recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if recorded and name not in ("data", "grad", "_grad", "detach") and not name.endswith("_like"):
            args, kwargs = map_tensors(_with_shared_gradient, (args, kwargs))
            tensors = [tensor for _, tensor in tensors_in((args, kwargs))]
        if not any(map(spec_on, tensors)):
            return full_tensors.with_loans(func, args, kwargs, [])
        if is_in_place(name) or "out" in kwargs:
            Loan.writes += 1
        result = _ON_SHARDS[kind](func, name, args, kwargs, tensors)
        return _on_full_tensors(func, args, kwargs) if result is NotImplemented else result


_call_eagerly = torch._disable_dynamo(_call)


def _needs_its_stage(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """What only describes a tensor or writes to it is done by each rank, to what it holds."""
    tensors = [tensor for _, tensor in tensors_in((args, kwargs))]
    writes = is_in_place(name) or name in ("data", "detach", "grad", "register_hook") or "__set" in func.__name__
    computes = not writes and kind_of(name, type(tensors[0]) in UNGUARDED, len(tensors) > 1) != Kind.STORAGE
    return computes and any(is_on_stages(spec_on(tensor)) for tensor in tensors)


def for_autograd_function(args: tuple[Any, ...], frame: FrameType) -> tuple[Any, ...]:
    """What a custom function, applied in this frame, is given. It records as one operator, so it gets full tensors."""
    caller = frame.f_globals.get("__name__", "")
    if caller.startswith("torch.") or _gets_shard(caller, frame, args, None):
        return args

    def full(tensor: Tensor) -> Tensor:
        if Guarded.between_layers and is_on_stages(spec_on(tensor)):
            return tensor  # the function will run on its stage
        if vars(tensor).get(REACHED) is False and _runs_again(frame):
            vars(tensor)[REACHED] = True
        shared = _with_shared_gradient(tensor) if torch.is_grad_enabled() and tensor.requires_grad else tensor
        return (loan := Loan(shared, spec)).lend(loan.full) if (spec := spec_on(tensor)) else shared

    with torch._C.DisableTorchFunctionSubclass():
        return tuple(full(each) if type(each) in UNGUARDED else each for each in args)


def _on_full_tensors(func: Any, args: Any, kwargs: Any) -> Any:
    loans: dict[int, Loan] = {}

    def full(tensor: Tensor) -> Tensor:
        if (spec := spec_on(tensor)) and id(tensor) not in loans:
            loans[id(tensor)] = Loan(tensor, spec)
        return loans[id(tensor)].full if spec else tensor

    target = kwargs.get("out", args[0] if args else None)
    args, kwargs = map_tensors(full, (args, kwargs))
    result = full_tensors.with_loans(func, args, kwargs, list(loans.values()))
    in_place = id(target) in loans and (is_in_place(name_of(func)) or "out" in kwargs)
    return target if in_place else result


def _with_shared_gradient(tensor: Any) -> Tensor:
    """A hook sums this parameter's gradient over ranks, which here all compute the same."""
    spec, result = spec_on(tensor), tensor
    for on_axis in getattr(tensor, "_summed_over", ()) if type(tensor) in UNGUARDED else ():
        if not (spec and spec.on(on_axis.axis.name)):
            result = on_axis.share_grad(result)
    return guard(result, spec) if spec else result


def _elementwise(func: Any, name: str, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    """An operand may have the shard's extents or, where only the shard is written, the full tensor's."""
    target = kwargs.get("out", tensors[0] if is_in_place(name) else None)
    lead = target if spec_on(target) else next(filter(spec_on, tensors))
    spec = spec_on(lead)
    if name not in ("to", "type_as"):  # whose other tensor is only a template
        others = [tensor for tensor in tensors if spec_on(tensor) != spec]
        fits = {id(tensor): _fit(tensor, lead, spec) for tensor in others}
        if target is not lead and is_on_stages(spec) and spec.within_stage is None and not is_distributed(lead):
            fits = _as_on_all_stages(fits, spec)
        if None in fits.values() or ("full" in fits.values() and target is not lead):
            return NotImplemented
        if any(fits[id(t)] != "shard" and t.requires_grad for t in others) and torch.is_grad_enabled():
            return NotImplemented

        def own(tensor: Tensor) -> Tensor:
            return _shard_of(tensor.expand(spec.shape), lead) if fits.get(id(tensor)) == "full" else tensor

        args, kwargs = map_tensors(own, (args, kwargs))
    result = func(*args, **kwargs)
    return guard(result, spec) if isinstance(result, Tensor) else result


def _fit(operand: Tensor, lead: Tensor, spec: Spec) -> str | None:
    """Whether an operand runs over the shard or the full tensor, or is broadcast along what is sharded."""
    if spec_on(operand) or operand.dim() > lead.dim():
        return None
    shape = (1,) * (lead.dim() - operand.dim()) + tuple(operand.shape)
    if isinstance(spec, Flattened):
        return "shard" if shape == lead.shape else "broadcast" if shape == (1,) else None
    if is_distributed(lead) and operand.dim() and not is_distributed(operand):
        return "full" if all(extent in (1, full) for extent, full in zip(shape, spec.shape, strict=True)) else None
    if is_distributed(operand) and shape == lead.shape:
        return "shard"
    dims = {split.dim for _, split in spec.splits}
    if all(shape[dim] == 1 for dim in dims):
        return "broadcast"
    if all(shape[dim] in (1, spec.shape[dim]) for dim in dims):
        return "full"
    if isinstance(operand, full_tensors.FullView):
        return None
    return "shard" if all(shape[dim] in (1, lead.shape[dim]) for dim in dims) else None


def _as_on_all_stages(fits: dict[int, str | None], spec: ShardSpec) -> dict[int, str | None]:
    """On a tensor's stage, the shard and the full tensor have one shape. Only the other ranks can tell them apart."""
    axis, split = spec.splits[-1]
    if 0 not in split.sizes or split.extent == 1 or set(fits.values()) <= {"broadcast"}:
        return fits
    with call_on([axis], f"computes with {spec.name}", ADVICE):
        is_shard = axis.from_each_rank(torch.tensor([fit == "shard" for fit in fits.values()], device="cpu")).any(0)
    return {key: "shard" if is_shard[at] else fit for at, (key, fit) in enumerate(fits.items())}


def _shard_of(full: Tensor, held: Tensor) -> Tensor:
    spec = spec_on(held).like(held)
    return spec.as_held(spec.shard(full))


def _random(func: Any, name: str, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    """Each rank draws the full tensor, and keeps its shard."""
    held, spec = tensors[0], spec_on(tensors[0])
    if len(tensors) > 1 or not isinstance(spec, ShardSpec):
        return NotImplemented
    blank = torch.empty(spec.shape, dtype=held.dtype, device=held.device)
    args, kwargs = map_tensors(lambda _: blank, (args, kwargs))
    shard = _shard_of(func(*args, **kwargs), held)
    if not is_in_place(name):
        return guard(shard, spec)
    held.detach().copy_(shard)
    return held


def _reshape(func: Any, name: str, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    """Code takes a new shape from the shard's, so the result stays a shard wherever it can."""
    held, spec = tensors[0], spec_on(tensors[0])
    if _sees_full_shape(spec) or (is_on_stages(spec) and not _keeps_rows_apart(name, args, held)):
        return NotImplemented
    try:
        result = func(*args, **kwargs) if spec else None
    except RuntimeError:  # the shape is meant for the full tensor
        result = None
    if result is None or is_distributed(held):
        return NotImplemented
    if result.shape == held.shape:
        return guard(result, spec)
    if isinstance(spec, Flattened):
        if len(spec.parts) > 1 or result.shape != spec.parts[0][0]:
            raise ShardError(f"cannot reshape a flattened shard of {spec.name} to {list(result.shape)}. {ADVICE}")
        return guard(result, spec.parts[0][1])
    if result.dim() == 1:
        return guard(result, Flattened(((held.shape, spec),)))
    places = {(math.prod(result.shape[:dim]), extent): dim for dim, extent in enumerate(result.shape)}
    kept = [places.get((math.prod(held.shape[: split.dim]), held.shape[split.dim])) for _, split in spec.splits]
    if None in kept or not held.numel():
        return NotImplemented
    splits = tuple((axis, split.along(dim or 0)) for (axis, split), dim in zip(spec.splits, kept, strict=True))
    return guard(result, ShardSpec.of(result, splits, spec.name))


def _keeps_rows_apart(name: str, args: Any, held: Tensor) -> bool:
    """Whether it is a reshape that means the same on a rank that holds no rows."""
    shape = tuple(args[1]) if len(args) == 2 and isinstance(args[1], Sequence) else args[1:]
    is_flat = name in ("flatten", "ravel") and not shape
    return is_flat or name.endswith("_as") or (name != "unsqueeze" and shape in ((-1,), held.shape))


def _reduction(func: Any, name: str, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    held, spec = tensors[0], spec_on(tensors[0])
    given = {key: value for key, value in kwargs.items() if value is not None and value is not False}
    orders = [given.pop(key) for key in ("p", "ord") if key in given] + list(args[1:] if "norm" in name else ())
    given.pop("dtype", None)
    to_one_number = not given and len(args) <= 1 + ("norm" in name) and args and args[0] is held
    usual_order = all(order == "fro" or (isinstance(order, int | float) and order > 0) for order in orders)
    if not (to_one_number and usual_order) or (name == "linalg_norm" and orders) or isinstance(spec, Flattened):
        return NotImplemented
    if is_distributed(held) or any(split.has_copies or 0 in split.sizes for _, split in spec.splits):
        return NotImplemented
    return full_tensors.reduced(held, spec, lambda tensor: func(tensor, *args[1:], **kwargs))


def _other(func: Any, name: str, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    """Scripts join flattened shards into one buffer, and take it apart again by the shards' sizes."""
    spec = spec_on(tensors[0])
    if name in ("cat", "concat") and any(isinstance(spec_on(tensor), Flattened) for tensor in tensors):
        specs = [(tensor.shape, spec_on(tensor)) for tensor in args[0]]
        parts = [own.parts if isinstance(own, Flattened) else [(shape, own)] for shape, own in specs]
        return guard(func(*args, **kwargs), Flattened(tuple(itertools.chain(*parts))))
    if name in ("__getitem__", "narrow", "split", "split_with_sizes") and isinstance(spec, Flattened):
        return map_tensors(functools.partial(_part_of, tensors[0]), func(*args, **kwargs))
    return NotImplemented


def _part_of(joined: Tensor, view: Tensor) -> Tensor:
    spec, start = spec_on(joined), int(view.storage_offset() - joined.storage_offset())
    ends = list(itertools.accumulate(spec.sizes, initial=0))
    is_range = full_tensors.shares_memory(view, joined) and view.stride() == (1,)
    if not (is_range and start in ends and start + len(view) in ends):
        raise ShardError(f"these positions of a flattened shard of {spec.name} are not those of one process. {ADVICE}")
    parts = spec.parts[ends.index(start) : ends.index(start + len(view))]
    return guard(view, Flattened(parts)) if any(own for _, own in parts) else view


_ON_SHARDS = {
    Kind.ELEMENTWISE: _elementwise,
    Kind.RANDOM: _random,
    Kind.RESHAPE: _reshape,
    Kind.REDUCTION: _reduction,
    Kind.OTHER: _other,
}


def _for_each(func: Any, name: str, args: Any, kwargs: Any, caller: str) -> Any:
    lists = [each for each in args if isinstance(each, list | tuple)]
    columns = (
        [item for item in column if isinstance(item, Tensor) and item.dim()] for column in zip(*lists, strict=True)
    )
    is_alike = all(len({tensor.shape for tensor in column}) < 2 for column in columns)
    if kind_of(name, True, len(lists) > 1) != Kind.ELEMENTWISE or not is_alike:
        return [_call(*_one_of(name, at, args, kwargs), caller) for at in range(len(args[0]))]
    specs = [next(filter(None, map(spec_on, column)), None) for column in zip(*lists, strict=True)]
    Loan.writes += is_in_place(name)
    if torch.is_grad_enabled():
        args = map_tensors(_with_shared_gradient, args)
    result = func(*args, **kwargs)
    for tensor, spec in zip(args[0] if is_in_place(name) else result, specs, strict=True):
        if spec:
            guard(tensor, spec)
    return result


def _one_of(name: str, at: int, args: Any, kwargs: Any) -> tuple[Any, Any, dict[str, Any]]:
    """What a foreach function does with the tensors at one position of its lists."""
    single = name.removeprefix("_foreach_")
    own = [each[at] if isinstance(each, list | tuple) else each for each in args]
    if single.startswith("addc") and len(own) == 4:
        value = own.pop()
        kwargs = {**kwargs, "value": value[at] if isinstance(value, Tensor) else value}
    return torch.linalg.vector_norm if single == "norm" else getattr(Tensor, single), own, kwargs


def _size(func: Any, args: Any, kwargs: Any, caller: str) -> Any:
    spec = spec_on(args[0])
    if Guarded.between_layers and is_on_stages(spec):  # as on its stage, since all ranks run this code
        return func(torch.empty(spec.on(PP).extent, *args[0].shape[1:], device="meta"), *args[1:], **kwargs)
    if (caller in _SIZE_FULL_TENSORS and isinstance(spec, ShardSpec)) or _sees_full_shape(spec):
        return func(torch.empty(spec.shape, device="meta"), *args[1:], **kwargs)
    return func(*args, **kwargs)


def _set(func: Any, name: str, held: Tensor, value: Any) -> None:
    spec = spec_on(held)
    if isinstance(spec, ShardSpec) and isinstance(value, Tensor) and name in ("data", "grad", "_grad"):
        Loan.writes += 1
        if value.shape == spec.shape != held.shape:
            value = _shard_of(value.detach(), held)
        elif value.shape != held.shape and value.numel():
            shapes = f"{list(spec.shape)}, or {list(held.shape)} for this rank's shard"
            raise ShardError(f"the {name} of {spec.name} must have the shape {shapes}, not {list(value.shape)}")
    func(held, value)


def _with_specs_of(sources: Sequence[Any], gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    pairs = zip(map(spec_on, sources), gradients, strict=True)
    return tuple(guard(gradient, spec) if spec and gradient is not None else gradient for spec, gradient in pairs)


def _guarding_hook(spec: Spec | None, hook: Callable[[Any], Any], gradient: Tensor | None) -> Any:
    return hook(guard(gradient.view_as(gradient), spec) if spec and gradient is not None else gradient)


def _in_step(name: str, args: Any) -> Any:
    """The arguments of a function that asks about storage, inside an optimizer's step."""
    first, last = (spec_on(args[at] if args else None) for at in (0, -1))
    if first and name in MEMORY:
        Guarded.step.takes_memory(first.name)
    if first and name.startswith("new"):  # under FSDP it would be a DTensor, and meet full tensors
        return local_part(args[0]), *args[1:]
    if name in ("view_as", "reshape_as", "expand_as") and _sees_full_shape(last):
        return args[0], torch.empty(last.shape, device="meta")
    return args


def _sees_full_shape(spec: Any) -> bool:
    """An optimizer does, in its step and in its constructor."""
    if not isinstance(spec, ShardSpec):
        return False
    if Guarded.step:
        return bool(Guarded.step.shows_full_shape(spec.name))
    frames = (frame for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), _CONSTRUCTOR_DEPTH))
    constructors = (frame for frame in frames if frame.f_code.co_name == "__init__" and frame.f_code.co_argcount)
    return any(isinstance(f.f_locals.get(f.f_code.co_varnames[0]), torch.optim.Optimizer) for f in constructors)
