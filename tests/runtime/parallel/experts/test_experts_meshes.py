"""Experts beside other axes, and folded over them: every gradient is that of one process on the global batch."""

import copy
import warnings

import expert_models as plain
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from equality import assert_same_gradients, assert_same_outputs, assert_same_step, share, tiny, tokens
from expert_parallel import emitted, mesh_of, spread
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import codegen
from codegen.plan.errors import InstallError
from codegen.runtime.sharding.installation import installation_of
from codegen.runtime.transport.process_group import timeout_of


def wrapped(parallel, layers, wrapper, line):
    if wrapper == "ddp":
        return DistributedDataParallel(parallel, process_group=line.get_group(), find_unused_parameters=True)
    for module in (*layers, parallel):
        fully_shard(module, mesh=line)
    return parallel


def data_parallel(block, wrapper, sizes, explicit, folder):
    warnings.simplefilter("ignore")
    model, mesh = plain.network(block, slots=1), mesh_of(**sizes)
    plain.crowd(model, 1) if explicit else None
    expert_mesh = mesh_of(ep=2, replicas=2) if explicit else None
    parallel, _ = spread(model, emitted(model, folder, ep=2), mesh, expert_mesh=expert_mesh)
    trained, mine = wrapped(parallel, parallel.layers, wrapper, mesh["dp"]), mesh["dp"].get_local_rank()
    for lengths in ((11, 2, 1, 5), (0, 3, 1, 1)):  # without zero_grad, so that gradients add up
        batches = [plain.rows(1, n, seed=at) for at, n in enumerate(lengths[: sizes["dp"]])]
        want = [model(batch) for batch in batches]
        (sum(each.square().sum() for each in want) / len(want)).backward()
        got = trained(batches[mine])
        got.square().sum().backward()
        assert_same_outputs(got, want[mine])
        assert_same_gradients(parallel, model)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    torch.testing.assert_close(codegen.clip_grad_norm_(trained, 0.5), norm)
    for side in (model, parallel):
        torch.optim.SGD(side.parameters(), lr=0.1).step()
    got = dict(codegen.full_state_dict(parallel))
    assert_same_outputs(*({n: state[n] for n, _ in model.named_parameters()} for state in (got, model.state_dict())))


@pytest.mark.parametrize(
    "block, wrapper, sizes, explicit",
    [
        (plain.Routed, "ddp", {"dp": 2}, False),
        (plain.Listed, "fsdp", {"dp": 2}, False),
        (plain.Dense, "fsdp", {"dp": 2}, False),
        (plain.Routed, "fsdp", {"dp": 4}, False),
        (plain.Listed, "ddp", {"dp": 4}, True),
        (plain.Routed, "fsdp", {"dp": 2, "ep": 2}, False),
        (plain.Listed, "fsdp", {"dp": 2, "ep": 2}, False),
        (plain.Listed, "ddp", {"dp": 2, "ep": 2}, False),
    ],
)
def test_data_parallel_ranks_with_uneven_batches(ranks, tmp_path, block, wrapper, sizes, explicit):
    ranks(sizes["dp"] * sizes.get("ep", 1)).run(data_parallel, block, wrapper, sizes, explicit, tmp_path)


def after_a_group_of_some_ranks(folder):
    dist.new_group([0, 3])
    model = plain.network(plain.Routed, slots=1)
    generated, job = emitted(model, folder, ep=2), timeout_of(dist.group.WORLD)
    for _ in range(2):
        parallel, _ = spread(model, generated, mesh_of(dp=4))
        assert_same_outputs(parallel(plain.rows(1, 5)), model(plain.rows(1, 5)))
        assert [timeout_of(axis.group) for axis in installation_of(parallel).all_axes] == [job, job]
    assert job != dist.default_pg_timeout.total_seconds()


def test_folding_meets_after_uneven_groups_and_keeps_the_jobs_timeout(ranks, tmp_path):
    ranks(4).run(after_a_group_of_some_ranks, tmp_path)


def composed(sizes, layout, folder):
    warnings.simplefilter("ignore")
    model, mesh = tiny("qwen2_moe", num_hidden_layers=2), mesh_of(**sizes)
    parallel, _ = spread(model, emitted(model, folder, **layout), mesh)
    assert share(parallel, model) < (0.7 if "tp" in layout else 0.95)
    if "dp" not in sizes:
        for ids in (tokens(2, 11), tokens(1, 2)):
            assert_same_step(parallel, model, input_ids=ids, labels=ids, use_cache=False, output_router_logits=True)
        return
    trained, ids = wrapped(parallel, parallel.model.layers, "fsdp", mesh["dp"]), tokens(4, 7)
    mine = ids.chunk(2)[mesh["dp"].get_local_rank()]
    model(input_ids=ids, labels=ids).loss.backward()
    trained(input_ids=mine, labels=mine).loss.backward()
    assert_same_gradients(parallel, model)


SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "sizes, layout",
    [
        ({"tp": 2}, {"tp": 2, "ep": 2, "sequence_parallel": True}),
        pytest.param({"tp": 2}, {"tp": 2, "ep": 2}, marks=SLOW),
        pytest.param({"ep": 2, "tp": 2}, {"tp": 2, "ep": 2}, marks=SLOW),
        pytest.param({"ep": 2, "tp": 2}, {"tp": 2, "ep": 2, "sequence_parallel": True}, marks=SLOW),
        pytest.param({"dp": 2, "tp": 2}, {"tp": 2, "ep": 4}, marks=SLOW),
        pytest.param({"dp": 2, "tp": 2}, {"tp": 2, "ep": 2}, marks=SLOW),
        pytest.param({"cp": 2}, {"cp": 2, "ep": 2}, marks=SLOW),
        pytest.param({"cp": 2, "ep": 2}, {"cp": 2, "ep": 2}, marks=SLOW),
        pytest.param({"cp": 2, "tp": 2}, {"cp": 2, "tp": 2, "ep": 2}, marks=SLOW),
    ],
    ids=str,
)
def test_with_the_other_axes_of_a_plan(ranks, tmp_path, sizes, layout):
    ranks(2 ** len(sizes)).run(composed, sizes, layout, tmp_path)


def across_tp(block, folder):
    """The expert mesh runs over dp alone, so the tp ranks do the same work."""
    model, mesh = plain.network(block), mesh_of(dp=2, tp=2)
    parallel, _ = spread(model, emitted(model, folder, ep=2, tp=2), mesh, expert_mesh=mesh["dp"])
    trained, x = wrapped(parallel, (), "ddp", mesh["dp"]), plain.rows(4, 7)
    model(x).square().mean().backward()
    trained(x.chunk(2)[mesh["dp"].get_local_rank()]).square().mean().backward()
    assert_same_gradients(parallel, model)


@pytest.mark.parametrize("block", [plain.Routed, plain.Listed])
def test_an_expert_mesh_that_leaves_out_tp(ranks, tmp_path, block):
    ranks(4).run(across_tp, block, tmp_path)


def refusals(folder):
    model, rank, mesh = plain.network(plain.Routed), dist.get_rank(), mesh_of(dp=4)
    emitted(model, folder / "two", ep=2), emitted(model, folder / "three", ep=3)
    pairs, crossed = mesh_of(replicas=2, ep=2), mesh_of(ep=2, replicas=2)
    diagonal = DeviceMesh("cpu", [[0, 3], [1, 2]], mesh_dim_names=("replicas", "ep"))
    other = copy.deepcopy(model)
    other.first.bias.data += rank
    for cause, subject, name, on, expert_mesh in [
        ("that 3 divides", model, "three", mesh, None),
        ("expert_mesh has 4 ranks", model, "two", mesh, mesh),
        ("has an axis 'ep' already", model, "two", pairs, pairs["ep"]),
        ("must be a DeviceMesh", model, "two", mesh, [0, 1]),
        ("the expert mesh of rank", model, "two", mesh, pairs if rank else crossed),
        ("only some ranks", model, "two", mesh, pairs if rank else None),
        ("in all their combinations", model, "two", mesh_of(dp_replicate=2, dp_shard=2), diagonal),
        ("different values of first.bias", other, "two", mesh, None),
    ]:
        with pytest.raises(InstallError, match=cause):
            codegen.install(subject, folder / name, on, expert_mesh=expert_mesh)
    assert model.layers[0].experts.up.shape[0] == 5


def test_an_expert_mesh_is_validated_on_every_rank(ranks, tmp_path):
    ranks(4).run(refusals, tmp_path)


def saved_and_loaded(folder):
    warnings.simplefilter("ignore")
    model = tiny("qwen3_moe", num_hidden_layers=2, num_experts=5)
    parallel, _ = spread(model, emitted(model, folder / "two", ep=2), mesh_of(dp=4))
    codegen.save_pretrained(parallel, folder / "saved")
    loaded = codegen.from_pretrained(folder / "saved", emitted(model, folder / "four", ep=4), mesh_of(ep=4))
    assert_same_outputs(codegen.full_state_dict(loaded), model.state_dict())
    assert_same_step(loaded, model, input_ids=tokens(2, 11), use_cache=False)


@SLOW
def test_saving_folded_and_loading_at_another_size(ranks, tmp_path):
    ranks(4).run(saved_and_loaded, tmp_path)


def resumed(block, folder):
    """Adam's moments go from folded experts under FSDP to an ep axis of another size."""
    warnings.simplefilter("ignore")
    model, x = plain.network(block), plain.rows(4, 9)
    first, _ = spread(model, emitted(model, folder / "two", ep=2), mesh_of(dp=4))
    second, _ = spread(model, emitted(model, folder / "four", ep=4), mesh_of(ep=4))
    wrapped(first, first.layers, "fsdp", mesh_of(dp=4))
    optimizers = {side: torch.optim.Adam(side.parameters(), lr=0.01, eps=1e-3) for side in (model, first, second)}

    def step(side, batch):
        side(batch).square().mean().backward()
        optimizers[side].step()
        optimizers[side].zero_grad()

    def state(side):
        return dict(zip(("model", "optimizer"), get_state_dict(side, optimizers[side]), strict=True))

    step(model, x), step(first, x[dist.get_rank()][None])
    codegen.save_state(state(first), folder / "state")
    dcp.load(loaded := state(second), checkpoint_id=folder / "state")
    set_state_dict(second, optimizers[second], model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    step(model, x), step(second, x)
    assert_same_outputs(codegen.full_state_dict(second), model.state_dict())


@SLOW
@pytest.mark.parametrize("block", [plain.Routed, plain.Soft])
def test_resuming_at_another_size(ranks, tmp_path, block):
    ranks(4).run(resumed, block, tmp_path)
