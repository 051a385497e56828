"""Whatever freeze makes of a random module, emit accepts it, and the ranks get every gradient of one process."""

import collections
import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from equality import assert_same_step, perturbed
from hand_written import mesh_of
from random_models import WIDTH, Stack

import codegen
from codegen.harness.comparison import relative_error

LAYOUTS = {"tp": {"tp": 2}, "sequence": {"tp": 2, "sequence_parallel": True}, "cp": {"cp": 2}}


def _runs_in_one_process(seed):
    try:
        Stack(seed)(torch.randn(2, 5, WIDTH)).sum().backward()
    except RuntimeError:  # an in-place operator has overwritten what backward needs
        return False
    return True


def _compare(seed, layout, folder):
    model = perturbed(Stack(seed))
    parallel, axis = copy.deepcopy(model), next(iter(layout))
    codegen.install(parallel, folder, mesh_of(**{axis: 2}))
    x = torch.randn(3, 9, WIDTH)
    assert_same_step(parallel, model, x)
    gradients = [torch.autograd.grad(side(x.requires_grad_()).square().sum(), x)[0] for side in (parallel, model)]
    assert relative_error(*gradients, 1e-4) < 2e-3, "the gradient of the input differs"


def _sweep(seeds, layout, folder):
    warnings.simplefilter("ignore")
    seeds, tally = list(filter(_runs_in_one_process, seeds)), collections.Counter()
    for seed in seeds[dist.get_rank() :: 2]:
        codegen.emit(codegen.freeze(Stack(seed), example_inputs=torch.randn(2, 5, WIDTH), **layout), folder / str(seed))
    dist.barrier()
    for seed in seeds:
        try:
            _compare(seed, layout, folder / str(seed))
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error}") from error
        tally.update(modules=1, sharded=bool(codegen.plan.load(folder / str(seed) / "plan.json").param_plan))
    return tally


@pytest.mark.parametrize(
    "seeds",
    [range(12), *(pytest.param(range(at, at + 25), marks=pytest.mark.slow) for at in range(12, 312, 25))],
    ids=str,
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_random_module_equals_one_process(ranks, tmp_path, layout, seeds):
    tally, _ = ranks(2).run(_sweep, seeds, LAYOUTS[layout], tmp_path)
    assert tally["modules"] > len(seeds) / 2 and tally["sharded"] > tally["modules"] / 4, tally
