"""Before an optimizer steps, the ranks that hold the same shard of a parameter compare it."""

import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from codegen.plan.errors import RanksDiffer
from codegen.plan.placement import Spans, merged
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.parameters import InstalledParameter, axes_of
from codegen.runtime.sharding.spec import ShardSpec, local_part
from codegen.runtime.training.clipping import norms_of

_GRADIENT = "Compute the same loss, and change the gradients alike, on all of these ranks"
_MEASURES = (
    ("norm", "Create, load, change and step parameters alike on all ranks"),
    ("learning rate", "Step the scheduler alike on all ranks"),
    ("gradient norm", _GRADIENT),
)
_NO_GRADIENT, _NOT_FINITE = -1.0, -2.0


class Replicas:
    """Holds no module, so that an optimizer does not keep a model alive."""

    def __init__(self, parameters: Sequence[InstalledParameter]) -> None:
        self.axes = axes_of(parameters)
        self._names = [held.name for held in parameters]
        self._parameters = [held.parameter for held in parameters]
        self._shards = torch.tensor(
            [zlib.crc32(repr(_elements(held.spec)).encode()) for held in parameters], device="cpu"
        )
        self._twins: list[tuple[Axis, list[int], Tensor]] | None = None

    def compare(self, rates: dict[int, float]) -> None:
        """`rates` are the learning rates by parameter id. Raises on all ranks of an axis, or on none."""
        if self._twins is None:
            self._twins = [(axis, *self._find_twins(axis)) for axis in self.axes]
        for axis, shared, first_holder in self._twins:
            # Sent even when empty, so that a rank which skips a step is noticed.
            parameters = [self._parameters[at] for at in shared]
            measures = axis.from_each_rank(_measure(parameters, rates))
            first = measures.gather(0, first_holder[:, :, None].expand_as(measures))
            scale = first.abs() + first.abs().mean(1, keepdim=True)
            apart = (measures - first).abs() > _tolerance(axis, parameters) * scale
            if apart.any():
                kind, rank, at = apart.permute(2, 0, 1).nonzero()[0].tolist()
                what, advice = _MEASURES[kind]
                assert axis.group is not None
                ranks = dist.get_process_group_ranks(axis.group)
                raise RanksDiffer(
                    f"the replicas of {self._names[shared[at]]} have drifted apart on axis {axis.name}: its {what} is "
                    f"{_shown(first[rank, at, kind])} on rank {ranks[int(first_holder[rank, at])]} and "
                    f"{_shown(measures[rank, at, kind])} on rank {ranks[rank]}. {advice}"
                )

    def _find_twins(self, axis: Axis) -> tuple[list[int], Tensor]:
        """The parameters of which two ranks hold the same shard, and the first holder of each rank's shard."""
        shards = axis.from_each_rank(self._shards)
        same = shards[:, None] == shards[None]
        shared = (same.sum(1) > 1).any(0).nonzero().flatten()
        return shared.tolist(), same.int().argmax(1)[:, shared]


def _elements(spec: ShardSpec) -> list[Spans]:
    return [merged((start, stop) for start, stop, _ in ranges) for ranges in spec.ranges]


@torch.no_grad()
def _measure(parameters: list[Tensor], rates: dict[int, float]) -> Tensor:
    cpu = torch.device("cpu")
    gradients = {at: local_part(p.grad) for at, p in enumerate(parameters) if p.grad is not None}
    measures = torch.full((len(parameters), len(_MEASURES)), _NO_GRADIENT, dtype=torch.float64, device=cpu)
    measures[:, 0] = norms_of([local_part(p) for p in parameters], 2.0, cpu)
    measures[:, 1] = measures.new_tensor([rates[id(p)] for p in parameters])
    measures[list(gradients), 2] = norms_of(list(gradients.values()), 2.0, cpu)
    return measures.nan_to_num(_NOT_FINITE, _NOT_FINITE)


def _tolerance(axis: Axis, parameters: list[Tensor]) -> float:
    """Replicas need not be bit-equal: some kernels use atomics, and DDP's order of summing depends on the buckets."""
    precise = axis.device_type == "cpu" and all(parameter.itemsize >= 4 for parameter in parameters)
    return 1e-5 if precise else 1e-3


def _shown(measure: Tensor) -> str:
    return {_NO_GRADIENT: "missing", _NOT_FINITE: "not finite"}.get(float(measure), f"{float(measure):.6g}")
