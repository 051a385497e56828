"""Finds the installed model behind a parameter, for code that is given only tensors."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from codegen.plan import paths
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.parameters import cuts_of
from codegen.runtime.sharding.spec import is_distributed
from codegen.runtime.sharding.split import Cuts

_MEMBER = "_parallel_member"
_FSDP = "_parallel_fsdp_parameters"


@attrs.frozen(eq=False)
class Installation:
    """`same_batch` are the axes whose ranks take the same inputs. An expert axis may span other ranks."""

    axes: tuple[Axis, ...]
    same_batch: tuple[Axis, ...]


@attrs.frozen(eq=False)
class Held:
    """This rank's piece of a parameter."""

    name: str
    parameter: Tensor
    cuts: Cuts
    installation: Installation

    @property
    def cut_axes(self) -> list[Axis]:
        return [on_axis.wire.axis for _, on_axis in self.cuts if on_axis.size > 1]


_installed: weakref.WeakKeyDictionary[nn.Module, Installation] = weakref.WeakKeyDictionary()


class _Member:
    """Lies in every installed module, so that a copy of it, or a part that outlives the model, is known too."""

    def __init__(self, module: nn.Module, installation: Installation) -> None:
        self._module = weakref.ref(module)
        _installed[module] = installation

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Member | None":
        module = self._module()
        return _Member(memo[id(module)], _installed[module]) if module is not None and id(module) in memo else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def register(model: nn.Module, installation: Installation) -> None:
    for module in model.modules():
        vars(module)[_MEMBER] = _Member(module, installation)


def installation_of(model: nn.Module) -> Installation | None:
    """Also for a wrapper around an installed model."""
    return next((_installed[module] for module in model.modules() if module in _installed), None)


def follow_fsdp(owner: nn.Module, attribute: str, fsdp_parameter: Any) -> None:
    """After a forward, a module may show FSDP's gathered copy in place of the parameter that has the gradient."""
    vars(owner).setdefault(_FSDP, {})[attribute] = fsdp_parameter


def trained_parameters(owner: nn.Module) -> Iterator[tuple[str, Tensor]]:
    managed = vars(owner).get(_FSDP, {})
    for attribute, parameter in owner._parameters.items():
        if parameter is not None:
            yield attribute, managed[attribute].sharded_param if attribute in managed else parameter


def held_parameters() -> dict[int, Held]:
    """By the parameter's id. Walks the modules anew, since adapters, casts and FSDP replace parameters."""
    found: dict[int, Held] = {}
    seen: set[nn.Module] = set()
    installed = list(_installed.items())
    inner = {child for module, _ in installed for child in module._modules.values()}
    for root, installation in (pair for pair in installed if pair[0] not in inner):
        for path, owner in root.named_modules(seen):
            for attribute, parameter in trained_parameters(owner):
                if id(parameter) not in found or not found[id(parameter)].cuts:
                    name = paths.join(path, attribute)
                    found[id(parameter)] = Held(name, parameter, cuts_of(owner, attribute), installation)
    return found


def axes_of(parameters: Iterable[Held]) -> list[Axis]:
    """The axes of these parameters' models, with one for each process group."""
    installations = dict.fromkeys(held.installation for held in parameters)
    axes = {axis.group: axis for installation in installations for axis in installation.axes if axis.size > 1}
    return list(axes.values())


def from_each_rank(axis: Axis, values: Tensor) -> Tensor:
    """Stacked in the order of the axis's process group."""
    sent = values[None].to(axis.device_type)
    return axis.transport.all_gather.run(sent, 0, [1] * axis.size).to(values.device)


@attrs.frozen
class Chunk:
    """FSDP's own cut of this rank's piece."""

    dim: int
    index: int
    group: ProcessGroup


def local_part(tensor: Any) -> tuple[Tensor, list[Chunk]]:
    """The plain tensor on this rank, and how a DTensor was chunked to give it."""
    if not is_distributed(tensor):
        return tensor, []
    from torch.distributed.tensor import Replicate, Shard

    if any(type(placement) not in (Shard, Replicate) for placement in tensor.placements):
        return tensor.full_tensor(), []
    mesh = tensor.device_mesh
    return tensor.to_local(), [
        Chunk(placement.dim, mesh.get_local_rank(at), mesh.get_group(at))
        for at, placement in enumerate(tensor.placements)
        if placement.is_shard()
    ]


def norms_of(tensors: list[Tensor], order: float, device: torch.device) -> Tensor:
    """The norm of each, taken in at least fp32 and returned in fp64."""
    places: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for at, tensor in enumerate(tensors):
        places.setdefault((tensor.device, tensor.dtype), []).append(at)
    norms = torch.zeros(len(tensors), dtype=torch.float64, device=device)
    for (_, dtype), alike in places.items():
        dense = [tensors[at].coalesce().values() if tensors[at].is_sparse else tensors[at] for at in alike]
        norms[alike] = torch.stack(torch._foreach_norm(dense, order, torch.promote_types(dtype, torch.float32))).to(
            norms
        )
    return norms
