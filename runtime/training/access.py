"""`codegen.whole` and `codegen.local`: a script says which it means, the full tensor or this rank's shard."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from codegen.runtime.collectives.full_tensors import Loan
from codegen.runtime.collectives.generators import share_generator
from codegen.runtime.collectives.guarded_tensors import Guarded, spec_on
from codegen.runtime.collectives.sketches import Sketch, settle
from codegen.runtime.sharding.lockstep import call_on
from codegen.runtime.sharding.parameters import installed_parameters
from codegen.runtime.sharding.spec import ShardSpec, local_part

_ADVICE = "every rank must enter and leave `codegen.whole`"


@contextlib.contextmanager
def whole(parameter: Tensor) -> Iterator[Tensor]:
    """If the block raises, the parameter stays as it was."""
    if not isinstance(parameter, Tensor):
        raise TypeError(f"codegen.whole takes a parameter, not a {type(parameter).__name__}")
    known, own = installed_parameters().get(id(parameter)), spec_on(parameter)
    spec = known.spec if known else own.like(parameter) if isinstance(own, ShardSpec) else ShardSpec.of(parameter)
    name, axes = (known.name, known.installation.own_axes) if known else (spec.name, spec.axes)
    alike = [axis for axis in axes if axis.size > 1 and (not axis.folded or axis in spec.axes)]
    with call_on(alike, f"enters codegen.whole({name})", _ADVICE):
        share_generator([axis for axis in alike if not axis.folded], parameter.device)
        full = spec.gather(parameter.detach(), name)
        full = full if spec.splits else full.clone()
    yield full
    with call_on(alike, f"leaves codegen.whole({name})", _ADVICE):
        Sketch({name: full}).expect_same_values(alike, "the ranks wrote different values into {}")
        for axis in alike[:1]:
            assert axis.lockstep is not None
            settle(axis.lockstep)
    with torch.no_grad():
        local_part(parameter).copy_(spec.shard(full, view=True))
    Loan.writes += 1


def local(tensor: Any) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"codegen.local takes a tensor, not a {type(tensor).__name__}")
    if Guarded.step:
        Guarded.step.takes_shard()
    shard: Tensor = vars(tensor)["local"] if "local" in vars(tensor) else local_part(tensor)
    return shard
