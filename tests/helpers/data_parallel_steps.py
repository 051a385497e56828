"""Training steps under DDP and FSDP2, beside one process."""

import contextlib

import torch
from equality import assert_same_gradients
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from training_jobs import assert_same_norm, assert_same_weights, fully_sharded, loss_of, tokens

import codegen


class Around(torch.nn.Module):
    """Changes the parameters' names, as peft does."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **inputs):
        return self.inner(**inputs)


def take_steps(parallel, model, mesh, wrapper):
    """Steps of two micro-batches, with an evaluation before the clip, against one process on the global batch."""
    if wrapper == "ddp":
        wrapped = DistributedDataParallel(Around(parallel), process_group=mesh.get_group("dp"))
    else:
        wrapped = fully_sharded(parallel, mesh["dp"])
    parameters = list(wrapped.parameters())
    optimizers = [torch.optim.SGD(side, lr=0.3, momentum=0.9) for side in (parameters, model.parameters())]
    for step in range(3):
        for last in (False, True):
            batch = tokens(4, 5 + 2 * step + last)
            loss_of(model, batch).backward()
            if wrapper == "fsdp":
                wrapped.set_requires_gradient_sync(last or step == 0)
            with wrapped.no_sync() if wrapper == "ddp" and not last else contextlib.nullcontext():
                loss_of(wrapped, batch.chunk(2)[mesh["dp"].get_local_rank()]).backward()
        assert_same_gradients(parallel, model)
        with torch.no_grad():
            torch.testing.assert_close(loss_of(wrapped, batch), loss_of(model, batch))
        order = (2, float("inf"), 2)[step]
        if step < 2:
            norm = codegen.clip_grad_norm_(wrapped, 0.2, order)
        else:
            norm = torch.nn.utils.clip_grad_norm_(parameters, 0.2)
            norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        assert_same_norm(norm, torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2, order))
        if wrapper == "fsdp":
            wrapped.reshard()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(parallel, model)
