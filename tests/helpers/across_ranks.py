"""Comparing the ranks with each other."""

import torch
import torch.distributed as dist


def from_each_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_equal_on_ranks(tensor):
    assert all(torch.equal(other, tensor) for other in from_each_rank(tensor.detach()))
