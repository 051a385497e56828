"""Finds which results of a forward keep the rows of a batch apart, by running two micro-batches alone and together.

Real values could hide the mixing, as when a policy still equals its reference, or a head starts at zero. So each result
is sampled and then replaced by noise, and nothing else is left random.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from codegen.runtime.parallel.pipeline import links
from codegen.runtime.parallel.pipeline.forward import Event
from codegen.runtime.parallel.pipeline.rehearsal import Rehearsal, Transcript
from codegen.runtime.parallel.pipeline.staged import Form, Staged
from codegen.runtime.sharding.installation import Installation

_SAMPLED = 4096  # elements of a result
_NOISE = 1 / 16  # positive, to suit any operator, and small, so that a residual does not drown its layer
# Of a sample's norm. In 16 bits, the rounding of another batch size sends some tokens to other experts.
_PRECISE, _OF_OPERATOR, _OF_LAYER = 1e-3, 0.02, 0.1


@attrs.define
class Rows:
    """By the number of a result: the dimension that grows with the batch, and whether it depends on other rows."""

    dims: dict[int, int] = attrs.field(factory=dict)
    mixed: set[int] = attrs.field(factory=set)
    is_one_path: bool = True
    replaced: set[int] = attrs.field(factory=set)  # by noise, on this rank

    def __or__(self, other: "Rows") -> "Rows":
        disputed = {number for number, _ in self.dims.items() ^ other.dims.items()}
        return Rows(self.dims | other.dims, self.mixed | other.mixed | disputed, self.is_one_path and other.is_one_path)


class _Sample(NamedTuple):
    values: Tensor
    tolerance: float


def probed(
    installation: Installation, module: nn.Module, pair: Sequence[Transcript], losses: Sequence[Callable[[], Any]]
) -> Rows:
    """`losses` run the union of the pair of micro-batches, and then each of them."""
    rows = Rows()
    probes = []
    for parts, loss_of in zip(((0, 1), (0,), (1,)), losses, strict=True):
        probes.append(probe := _Probe(installation, module, pair, parts, rows))
        with torch.compiler.set_stance("force_eager"):
            rows.is_one_path &= probe.rehearse(loss_of).structure == pair[0].structure
    together, alone = probes[0].samples, probes[1].samples | probes[2].samples
    found = {
        key[0]
        for key, (values, tolerance) in alone.items()
        if key not in together or not is_close(values, together[key].values, tolerance)
    }
    is_mixed = links.anywhere(installation.batch_axes, [number in found for number in range(len(pair[0].forms))])
    rows.mixed.update(number for number, is_so in enumerate(is_mixed) if is_so)
    return rows


def is_close(tensor: Tensor, other: Tensor, tolerance: float) -> bool:
    if tensor.equal(other):
        return True
    if other.shape != tensor.shape or not tensor.is_floating_point():
        return False
    first, second = (each.detach().double().nan_to_num(0, 0, 0) for each in (tensor, other))
    return bool((first - second).norm() <= tolerance * first.norm())


class _Probe(Rehearsal):
    """Of the micro-batches in `parts`. The probe of both finds the dimensions for `rows`."""

    def __init__(
        self, installation: Installation, module: nn.Module, pair: Sequence[Transcript], parts: Any, rows: Rows
    ) -> None:
        super().__init__(installation, module, 0)
        self._pair, self._parts, self._rows = pair, parts, rows
        self.samples: dict[tuple[int, int], _Sample] = {}  # by number and part

    def begins(self, event: Event, function: Callable[..., Any]) -> Callable[..., Any]:
        function = super().begins(event, function)
        return functools.partial(_without_randomness, function) if self._pair[0].is_random else function

    def make(self, event: Event, form: Form, value: Tensor | None) -> Staged:
        staged = super().make(event, form, value)
        if (number := staged.number) >= len(self._pair[0].forms):
            return staged
        shapes = [self._pair[part].forms[number].shape for part in self._parts]
        if len(shapes) > 1:
            self._find_dim(number, *shapes, form.shape)
        elif shapes[0] != form.shape:
            self._rows.mixed.add(number)
        if value is None or number in self._rows.mixed:
            return staged
        plain, dim = self.plain_value(staged).detach(), self._rows.dims.get(number)
        is_precise = form.dtype.itemsize >= 4 and not torch.is_autocast_enabled(form.device.type)
        tolerance = _PRECISE if is_precise else _OF_OPERATOR if event.call else _OF_LAYER
        pieces = [plain] * len(shapes) if dim is None else plain.split([shape[dim] for shape in shapes], dim)
        for part, piece in zip(self._parts, pieces, strict=True):
            self.samples[number, part] = _Sample(_sampled(piece), tolerance)
        if len(shapes) > 1 and dim is not None and _can_be_replaced(value) and not form.is_marked:
            self._rows.replaced.add(number)
        if dim is not None and number in self._rows.replaced:
            with torch.set_grad_enabled(form.requires_grad):
                staged.value = value.clone()  # it may be a view of a weight
            for part, piece in zip(self._parts, staged.value.data.split([s[dim] for s in shapes], dim), strict=True):
                generator = torch.Generator(form.device).manual_seed(2 * number + part)
                piece.copy_(torch.rand(piece.shape, generator=generator, device=form.device).mul_(_NOISE))
        return staged

    def _find_dim(self, number: int, *shapes: tuple[int, ...]) -> None:
        grown = [(dim, sizes) for dim, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1]
        if len(set(map(len, shapes))) > 1 or len(grown) > 1 or any(a + b != both for _, (a, b, both) in grown):
            self._rows.mixed.add(number)
        elif grown:
            self._rows.dims[number] = grown[0][0]


def _can_be_replaced(value: Tensor) -> bool:
    """A copy of a slice would have other strides, and `contiguous` would then return it as it is."""
    is_float = type(value) is Tensor and value.is_floating_point()
    return is_float and torch.empty_like(value, device="meta").stride() == value.stride()


def _sampled(tensor: Tensor) -> Tensor:
    if tensor.numel() > _SAMPLED:
        places = torch.randint(tensor.numel(), (_SAMPLED,), generator=torch.Generator().manual_seed(0), device="cpu")
        tensor = tensor.take(places.to(tensor.device))
    return (tensor.abs() if tensor.is_complex() else tensor).flatten().to("cpu", copy=True)


def _without_randomness(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _Constants():
        return function(*args, **kwargs)


class _Constants(TorchDispatchMode):
    """Dropout keeps everything, and random floats are a half. Random integers, as of a permutation, stay random."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs or {})
        names = [argument.name for argument in func._schema.arguments]
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        if rates := {"dropout", "dropout_p", *["p"] * ("dropout" in func.__name__)}.intersection(names):
            return func(**given | dict.fromkeys(rates, 0.0))
        result = func(**given)
        if "bernoulli" in func.__name__:
            return result.fill_(1)
        return result.fill_(0.5) if isinstance(result, Tensor) and result.is_floating_point() else result
