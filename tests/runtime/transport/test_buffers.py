"""Recycled memory is never reused while something refers to it."""

import pickle
import weakref

import pytest
import torch

from codegen.runtime.transport import buffers, open_transport

LIKE, SHAPE = torch.empty(0), (1, 1025, 1027)
HOLDERS = {
    "view": (lambda x: x[0, 1:], lambda held: held),
    "detached": (lambda x: x.detach(), lambda held: held),
    "numpy": (lambda x: x.numpy(), torch.from_numpy),
    "storage": (lambda x: x.untyped_storage(), lambda held: torch.empty(0).set_(held)),
    "dlpack": (torch.to_dlpack, torch.from_dlpack),
    "graph": (lambda x: (x * torch.ones(1, requires_grad=True)).grad_fn, lambda held: held._saved_self),
    "shared": (lambda x: x.share_memory_(), lambda held: held),
    "pickled": (pickle.dumps, pickle.loads),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_what_is_still_held_keeps_its_values(holder):
    (hold, read), recycler = HOLDERS[holder], buffers.Recycler()
    held = hold(recycler.empty(LIKE, SHAPE).fill_(1))
    recycler.empty(LIKE, SHAPE).fill_(2)
    assert read(held).eq(1).all()


def test_a_free_block_of_a_fitting_size_is_reused_in_any_mode():
    recycler = buffers.Recycler()
    with torch.inference_mode():
        recycler.empty(LIKE, (5 << 20,)).fill_(7)
    block = weakref.ref(recycler._kept)
    again = recycler.empty(LIKE, (3, 1 << 20))
    assert again.eq(7).all() and again.untyped_storage().nbytes() == again.nbytes
    assert again.is_contiguous() and not again.is_inference() and not again._is_view()
    del again
    recycler.empty(LIKE, (16 << 20,))
    assert block() is recycler._kept, "what is too large to keep displaces nothing"
    recycler.empty(LIKE, SHAPE)
    assert block() is None, "a small result must not hold a large block"


def gathers(shared_memory):
    transport = open_transport(torch.distributed.group.WORLD, "cpu", shared_memory=shared_memory)
    kept = {}
    for step in range(6):
        full = torch.arange(1027.0).expand(SHAPE) + step
        result = transport.all_gather.run(full.split([514, 513], 2)[transport.rank], 2, [514, 513])
        assert result.data_ptr() == buffers._logits._kept.data_ptr() and torch.equal(result, full)
        if step % 2:
            kept[step] = result
        del result
    assert [result[0, 0, 0].item() for result in kept.values()] == list(kept)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_gathered_logits_outlive_later_gathers(ranks, shared_memory):
    ranks(2).run(gathers, shared_memory)
