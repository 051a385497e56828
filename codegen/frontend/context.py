"""Context parallelism: where the sequence is sharded, and how each mixer sees all of it."""

from torch import nn

from codegen.frontend.blocks import Outcome
from codegen.plan.errors import PlanError
from codegen.plan.records import Edge, ParallelDims
from codegen.runtime import examples


def shard_context(
    model: nn.Module,
    inputs: examples.Inputs,
    dims: ParallelDims,
    outcome: Outcome,
    edges: tuple[Edge, ...],
    attention: str | None,
    decode_merge: str | None,
) -> tuple[Edge, ...]:
    """Lays `cp` over what the other axes have decided, in `outcome`. Returns the edges that then hold."""
    raise PlanError("freeze cannot derive context parallelism yet")
