"""Whether the ranks' results equal those of one process. Freeze's proofs, the dry run and verify all ask here."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from codegen.plan.errors import PlanError
from codegen.plan.placement import Partial, Placement, R, Shard, Sharded
from codegen.runtime.collectives.containers import tensors_in
from codegen.runtime.sharding.modules import named_tensors
from codegen.runtime.sharding.parameters import spec_of

# Each axis's placement and size, outermost first.
Placed = Sequence[tuple[Placement, int]]
MISSING = "is missing"


@attrs.frozen
class Tolerance:
    """The difference allowed, as a share of the full tensor's largest magnitude or of `floor`, whichever is more."""

    relative: float
    floor: float = 0.0
    half: float = 0.0  # in place of `relative`, for a tensor in half precision


TENSOR_PROOF = Tolerance(1e-4, floor=1e-6, half=2e-2)
CONTEXT_PROOF = Tolerance(1e-4, floor=1e-6)
ATTENTION_PROOF = Tolerance(1e-4)
EXPERTS_PROOF = Tolerance(1e-3)
MODEL = Tolerance(2e-3)
UPCAST_MODEL = Tolerance(5e-2)  # the model's own casts to half precision still round


@attrs.frozen
class Results:
    """What one run gave, by name. For each gradient that is a shard, `shard` takes that part from the full one."""

    outputs: Mapping[str, Tensor]
    gradients: Mapping[str, Tensor | None] = attrs.field(factory=dict)
    shard: Mapping[str, Callable[[Tensor], Tensor]] = attrs.field(factory=dict)

    @classmethod
    def of(cls, value: Any, name: str = "output") -> "Results":
        return cls(dict(tensors_in(value, name)))


@attrs.frozen
class Difference:
    """`mismatch` is empty where the tensors agree. It holds no figure, so that a plan can quote it."""

    name: str
    error: float
    mismatch: str = ""

    def __str__(self) -> str:
        figure = f" (relative error {self.error:.2g})" if math.isfinite(self.error) else ""
        return f"{self.name} {self.mismatch or 'agrees'}{figure}"


def first_mismatch(
    full: Results, ranks: Sequence[Results], tolerance: Tolerance, placed: Mapping[str, Placed] = {}
) -> Difference | None:
    """Outputs come before gradients. An output that `placed` leaves out is replicated."""
    gradients = (found for rank in ranks for found in compare_gradients(full, rank, tolerance).values())
    differences = itertools.chain(compare_outputs(full, ranks, tolerance, placed).values(), gradients)
    return next((found for found in differences if found.mismatch), None)


def compare_outputs(
    full: Results, ranks: Sequence[Results], tolerance: Tolerance, placed: Mapping[str, Placed] = {}
) -> dict[str, Difference]:
    extra = (name for rank in ranks for name in rank.outputs if name not in full.outputs)
    return {
        name: compare(name, [rank.outputs.get(name) for rank in ranks], want, tolerance, placed.get(name, ()))
        for name, want in full.outputs.items()
    } | {name: Difference(name, math.inf, "exists only in the sharded run") for name in extra}


def compare_gradients(full: Results, rank: Results, tolerance: Tolerance) -> dict[str, Difference]:
    """One rank at a time, since gradients are large. Where one process has none, a rank may have zeros."""
    found, floor = {}, gradient_floor(full.gradients.values())
    for name, want in full.gradients.items():
        got, label = rank.gradients.get(name), f"the gradient of {name}"
        if want is not None:
            shard = rank.shard[name](want) if name in rank.shard else want
            found[name] = compare(label, [got], shard, attrs.evolve(tolerance, floor=max(floor, magnitude(want))))
        elif got is not None:
            found[name] = compare(label, [got], torch.zeros_like(got), tolerance)
    return found


def compare(
    name: str, parts: Sequence[Tensor | None], full: Tensor, tolerance: Tolerance, placed: Placed = ()
) -> Difference:
    """`parts` are in rank order. A `full` tensor on the meta device has only a shape to compare."""
    present = [part for part in parts if part is not None]
    if len(present) < len(parts):
        return Difference(name, math.inf, MISSING)
    try:
        pairs = list(_pairs(present, full, placed or [(R, len(parts))]))
    except (PlanError, IndexError, RuntimeError):
        return Difference(name, math.inf, "does not fit its placement")
    for got, want in pairs:
        if got.shape != want.shape:
            return Difference(name, math.inf, f"has shape {list(got.shape)}, not {list(want.shape)}")
    if full.is_meta:
        return Difference(name, 0.0)
    floor = max(tolerance.floor, magnitude(full)) if placed else tolerance.floor
    error = max(relative_error(got, want, floor) for got, want in pairs)
    limit = tolerance.half if tolerance.half and is_half(present[0]) else tolerance.relative
    return Difference(name, error, "differs" if error > limit else "")


def shards_of(model: nn.Module) -> dict[str, Callable[[Tensor], Tensor]]:
    """The `shard` of an installed model's results."""
    return {name: spec.shard for name, owner, key, _ in named_tensors(model) if (spec := spec_of(owner, key))}


def gradient_floor(gradients: Iterable[Tensor | None]) -> float:
    """Rounding is all there is to a gradient that is zero in theory, so each counts as a share of the largest."""
    return 1e-3 * max((magnitude(gradient) for gradient in gradients if gradient is not None), default=0.0)


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def magnitude(tensor: Tensor) -> float:
    """The largest finite one."""
    return float(tensor.detach().float().nan_to_num(0.0, 0.0, 0.0).abs().max()) if tensor.numel() else 0.0


def relative_error(got: Tensor, want: Tensor, floor: float = 0.0) -> float:
    """The largest difference over the largest wanted magnitude, or `floor` if that is more. NaN never agrees."""
    if got.shape != want.shape:
        return math.inf
    got, want = got.detach().float(), want.detach().float()
    if got.equal(want):
        return 0.0
    difference = float(torch.where(got == want, 0.0, got - want).abs().max())
    scale = max(magnitude(want), floor)
    return difference / scale if scale and math.isfinite(difference) else math.inf


def probe_loss(result: Any) -> Tensor | None:
    """A scalar that weighs every element of every output differently, the same way on every rank."""
    generator = torch.Generator("cpu").manual_seed(1)
    terms = [
        (tensor.float() * torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor.device)).sum()
        for _, tensor in tensors_in(result)
        if tensor.requires_grad
    ]
    return torch.stack(terms).sum() if terms else None


def _pairs(parts: Sequence[Tensor], full: Tensor, placed: Placed) -> Iterator[tuple[Tensor, Tensor]]:
    """Each rank's tensor, or each sum of partial ones, with the part of the full tensor that it should equal."""
    if not placed:
        yield parts[0], full
        return
    (placement, ranks), *inner = placed
    count = len(parts) // ranks
    groups = [parts[rank * count : (rank + 1) * count] for rank in range(ranks)]
    if isinstance(placement, Partial):
        yield from _pairs([torch.stack(terms).sum(0) for terms in zip(*groups, strict=True)], full, inner)
        return
    shards: Sequence[Tensor] = [full] * ranks
    if isinstance(placement, Sharded):
        dim = placement.dim
        extent, widths = full.shape[dim], [group[0].shape[dim] for group in groups]
        if isinstance(placement, Shard) and sum(widths) == extent:
            shards = full.split(widths, dim)  # activations follow their weights' uneven shards
        else:
            held = ([at for span in spans for at in range(*span)] for spans in placement.spans(extent, ranks))
            shards = [full.index_select(dim, full.new_tensor(indices, dtype=torch.long)) for indices in held]
    for group, shard in zip(groups, shards, strict=True):
        yield from _pairs(group, shard, inner)
