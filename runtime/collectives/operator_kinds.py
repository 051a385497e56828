"""What a torch function does with a tensor, which decides what it gets of a sharded one."""

import enum
import functools
from typing import Any

import torch


class Kind(enum.Enum):
    STORAGE = enum.auto()  # asks about the tensor, or takes it as a template
    ELEMENTWISE = enum.auto()
    RANDOM = enum.auto()  # fills it at random
    RESHAPE = enum.auto()
    REDUCTION = enum.auto()  # gives the same when it is applied to the shards, and then to their results
    OTHER = enum.auto()


SIZES = frozenset("shape size numel nelement __len__".split())
MEMORY = frozenset(
    """data_ptr const_data_ptr storage untyped_storage _typed_storage numpy tolist __array__ __dlpack__
    __cuda_array_interface__ flatten_dense_tensors""".split()
)
_PROPERTIES = frozenset(
    """dim ndim ndimension stride storage_offset element_size itemsize nbytes dtype device layout get_device names name
    grad_fn grad_dtype requires_grad requires_grad_ retain_grad retains_grad output_nr _version _base _cdata
    _backward_hooks _post_accumulate_grad_hooks _is_view _is_zerotensor _has_symbolic_sizes_strides
    _has_compatible_shallow_copy_type result_type backward register_post_accumulate_grad_hook share_memory_
    record_stream __dlpack_device__ __repr__ __format__ __hash__ __dir__ unflatten_dense_tensors""".split()
)
_STORAGE = SIZES | MEMORY | _PROPERTIES
_TEMPLATES = frozenset("to type_as view_as reshape_as expand_as".split())
_ELEMENTWISE = frozenset(
    """data grad _grad detach clone contiguous to type type_as cpu cuda pin_memory float double half bfloat16 int long
    short char byte bool copy zero fill empty_like zeros_like ones_like full_like masked_fill where isclose isfinite
    truediv floordiv floor_divide mod invert and or xor divide multiply subtract negative absolute rdiv""".split()
)
_RANDOM = frozenset(
    """normal_ uniform_ bernoulli_ random_ exponential_ geometric_ log_normal_ cauchy_ kaiming_uniform_ rand_like
    randn_like randint_like""".split()
)
_RESHAPES = frozenset("view reshape flatten ravel view_as reshape_as unsqueeze".split())
_REDUCTIONS = frozenset("norm linalg_vector_norm linalg_norm sum max min amax amin any all".split())


@functools.cache
def name_of(function: Any) -> str:
    """A property goes by its own name, and an operator's overload by the operator's."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name in ("__get__", "__set__") else name.partition(".")[0]


@functools.cache
def kind_of(name: str, first_is_sharded: bool, has_other_tensor: bool) -> Kind:
    if name in _STORAGE or name.startswith(("is_", "new", "_fused_", "_amp_")) or name == "constant_":
        return Kind.STORAGE
    if name in _TEMPLATES and not first_is_sharded:
        return Kind.STORAGE
    if name in _RANDOM:
        return Kind.RANDOM
    if name in _RESHAPES:
        return Kind.RESHAPE
    if name in _REDUCTIONS and not has_other_tensor:
        return Kind.REDUCTION
    plain = name.removeprefix("_foreach_").strip("_") or name
    spellings = (plain, plain[1:]) if name.startswith(("__i", "__r")) else (plain,)
    if name in _ELEMENTWISE or any(map(_is_elementwise, spellings)):
        return Kind.ELEMENTWISE if has_other_tensor or plain not in ("where", "max", "min") else Kind.OTHER
    return Kind.OTHER


def is_in_place(name: str) -> bool:
    dunder = name.endswith("__")
    return name.startswith("__i") and name != "__invert__" if dunder else name.endswith("_")


def _is_elementwise(name: str) -> bool:
    packet = None if name in _ELEMENTWISE else getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return name in _ELEMENTWISE
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads())
