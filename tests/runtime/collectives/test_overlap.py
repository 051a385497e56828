"""The backward sum beside the weight gradients, with a profile that says it pays from 1 KiB on."""

import contextlib
import copy
import threading
from unittest import mock

import attrs
import pytest
import torch
from compiled import assert_compiles, language_step
from data_parallel_steps import take_steps
from equality import assert_same_gradients, assert_same_step, emit_on_first_rank, installed, perturbed, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint
from training_jobs import awkward, backward, loss_of, mesh_of, pair

import codegen
from codegen.runtime.collectives import overlap
from codegen.runtime.install import mesh
from codegen.runtime.kernels import matmul
from codegen.runtime.sharding.installation import record_of
from codegen.runtime.transport.profile.decisions import BySize, Overlap

PAYS = BySize((Overlap(False, 0.5), Overlap(True, 0.5)), (1023,))
BLOCKS = 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("plans")


def profiled(decision=PAYS):
    def opened(*args, real=mesh.open_transport, **kwargs):
        return attrs.evolve(real(*args, **kwargs), overlaps={"float32": decision})

    return mock.patch.object(mesh, "open_transport", opened)


def overlapped_pair(folder, **options):
    with profiled():
        return pair(folder, **options)


@contextlib.contextmanager
def overlapping(sums):
    """Gives the number of matmuls that ran beside each sum."""
    matmuls, real = [], overlap._sum

    def counted(tp, pending, gradient):
        waiting = [each for each in pending if each.operands]
        total = real(tp, pending, gradient)
        assert all(each.result is not None for each in waiting)
        matmuls.extend([len(waiting)] if waiting else [])
        return total

    with mock.patch.object(overlap, "_sum", counted):
        yield matmuls
    assert len(matmuls) == sums


def only_where_it_pays(folder):
    for context in (contextlib.nullcontext(), profiled(BySize((Overlap(False, 0.5),)))):
        with context:
            plain, _ = pair(folder)
        block = plain.model.layers[0].mlp
        assert not (record_of(block).usages or block._forward_hooks or block._forward_pre_hooks)
    parallel, model = overlapped_pair(folder)
    with overlapping(0):
        assert_same_step(parallel, model, input_ids=tokens(1, 2), use_cache=False)
    with overlapping(BLOCKS) as matmuls:
        assert_same_step(parallel, model, input_ids=tokens(2, 7), use_cache=False)
    assert matmuls == [3, 2] * 2  # the copied key and value weights are not deferred
    with codegen.record(plain) as want, codegen.record(parallel) as got, overlapping(BLOCKS):
        backward(plain, parallel)
    assert got == want
    assert not any(isinstance(layer, matmul.Linear) or "matmul" in vars(layer) for layer in parallel.modules())


def route_line(folder):
    model = awkward()
    emit_on_first_rank(model, folder / "line", tp=2)
    with profiled():
        report = codegen.install(model, folder / "line", mesh_of(2))
    said = [
        line for line in report.lines if "overlaps the weight gradients (measured for float32 above 1023 B)" in line
    ]
    assert sorted(line.partition(":")[0].rpartition(".")[2] for line in said) == ["mlp", "self_attn"]


def unusual_passes(folder):
    parallel, model = overlapped_pair(folder)
    parallel = copy.deepcopy(parallel)
    for side in (parallel, model):
        side.model.layers[0].mlp.up_proj.weight.requires_grad_(False)
        side.model.layers[1].mlp.up_proj.weight.register_hook(lambda gradient: 3 * gradient)

    def twice(side, loss):
        loss.backward(retain_graph=True)
        (2 * loss).backward()

    def functional(side, loss):
        torch.autograd.grad(loss, side.model.layers[0].input_layernorm.weight, retain_graph=True)
        weight = side.model.layers[0].mlp.gate_proj.weight
        (weight.grad,) = torch.autograd.grad(loss, weight)

    def second_order(side, loss):
        # Of a norm, which is replicated, so that every rank has the same penalty.
        (gradient,) = torch.autograd.grad(loss, side.model.layers[0].input_layernorm.weight, create_graph=True)
        gradient.square().sum().backward()

    for run, sums in ((twice, 2 * BLOCKS), (functional, 0), (second_order, BLOCKS)):
        with overlapping(sums):
            for side in (parallel, model):
                side.zero_grad()
                side.set_attn_implementation("eager")
                run(side, loss_of(side, tokens(2, 7)))
        assert_same_gradients(parallel, model)


def checkpointing(folder):
    for reentrant in (False, True):
        parallel, model = overlapped_pair(folder)
        parallel.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with overlapping(BLOCKS):
            backward(parallel, model)
        assert_same_gradients(parallel, model)


def autocast(folder):
    sides = overlapped_pair(folder)[0], pair(folder)[0]
    with overlapping(BLOCKS):
        for side in sides:
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(side, tokens(2, 7))
            loss.backward()
    for got, want in zip(*(side.parameters() for side in sides), strict=True):
        torch.testing.assert_close(got.grad, want.grad, rtol=0, atol=0.02 * float(want.grad.abs().max()))


def debug_mode(folder):
    with mock.patch.dict("os.environ", CODEGEN_DEBUG="1"):
        parallel, model = overlapped_pair(folder)
    with overlapping(BLOCKS):
        backward(parallel, model)
    assert_same_gradients(parallel, model)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(32, 37), nn.Linear(32, 37), nn.Linear(37, 32)
        self.reentrant = None

    def forward(self, x):
        gate = self.gate(x) if self.reentrant is None else checkpoint(self.gate, x, use_reentrant=self.reentrant)
        return self.down(self.up(x).relu_() * gate + self.up(2 * x))


def odd_block(folder):
    """A layer that runs twice, a result that is changed in place, and a checkpoint inside the block."""
    torch.manual_seed(0)
    model, x = perturbed(nn.Sequential(nn.Linear(32, 32), Block())), torch.randn(3, 5, 32)
    with profiled():
        parallel = installed(model, folder / "odd", example_inputs=(x,))
    for reentrant, count in ((None, 3), (False, 2), (True, 2)):
        parallel[1].reentrant = reentrant
        with overlapping(1) as matmuls:
            assert_same_step(parallel, model, x)
        assert matmuls == [count]


def lora(folder):
    import peft

    sides = []
    for side in overlapped_pair(folder):
        torch.manual_seed(1)
        sides.append(peft.get_peft_model(side, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)))
    with overlapping(BLOCKS - 1):  # the first block's input needs no gradient
        backward(*sides)
    assert_same_gradients(*sides)


def compiled(folder):
    parallel, model = overlapped_pair(folder)
    with overlapping(0):
        assert_compiles(parallel, model, language_step)


def data_parallel(folder):
    from torch.distributed.fsdp import fully_shard

    for wrapper, inner in (("ddp", ()), ("fsdp", ()), ("fsdp", ("mlp.up_proj", "self_attn"))):
        parallel, model = overlapped_pair(folder)
        for name in inner:
            fully_shard(parallel.model.layers[0].get_submodule(name), mesh=mesh_of(2)["dp"])
        with overlapping(6 * BLOCKS):
            take_steps(parallel, model, mesh_of(2), wrapper)


@pytest.mark.parametrize(
    "job", [only_where_it_pays, route_line, unusual_passes, checkpointing, autocast, debug_mode, odd_block]
)
def test_gradients_equal_one_process(ranks, folder, job):
    ranks(2).run(job, folder)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "job"), [(2, lora), (2, compiled), (4, data_parallel)])
def test_with_other_tools(ranks, folder, size, job):
    ranks(size).run(job, folder)


def test_both_sides_run_at_once_and_a_failed_sum_is_raised():
    meeting, cpu = threading.Barrier(2, timeout=30), torch.device("cpu")
    assert overlap.alongside(meeting.wait, meeting.wait, cpu) in (0, 1)
    with pytest.raises(ZeroDivisionError):
        overlap.alongside(lambda: 1 / 0, list, cpu)
