"""State dicts of an installed model and its optimizer, and torch.distributed.checkpoint."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpoints import assert_bit_equal, check_saved, stored
from equality import assert_same_gradients, installed, on_first_rank, perturbed, tiny, tokens
from safetensors.torch import save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import codegen
from codegen.plan.errors import CodegenError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def _model():
    """Fused and tied weights, with KV heads that three ranks must copy."""
    return tiny("phi3", num_key_value_heads=2, tie_word_embeddings=True, vocab_size=251)


def _adam(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)


def _train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(tokens(2, 5 + step), labels=tokens(2, 5 + step), use_cache=False).loss.backward()
        optimizer.step()
    optimizer.zero_grad()


def _state(model, optimizer, **options):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, **options), strict=True))


def _set(model, optimizer, state, **options):
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"], **options)


def _resume(model, optimizer, folder):
    state = _state(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    _set(model, optimizer, state)


def _on_mesh(model, folder, dp):
    tp = dist.get_world_size() // dp
    if dp == 1:
        return installed(model, folder / f"tp{tp}")
    on_first_rank(lambda: codegen.emit(codegen.freeze(model, tp=tp), folder / f"tp{tp}"))
    mesh = init_device_mesh("cpu", (dp, tp), mesh_dim_names=("dp", "tp"))
    codegen.install(model, folder / f"tp{tp}", mesh["tp"])
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh["dp"])
    return model


def _leg(folder, step, dp=1):
    """One step, from the last leg's checkpoint."""
    model = _on_mesh(perturbed(_model()) if step else _model(), folder, dp)
    optimizer = _adam(model)
    if step:
        _resume(model, optimizer, folder / "state")
    _train(model, optimizer, [step])
    with torch.no_grad():
        model(tokens(1, 3))  # FSDP keeps the root's parameters gathered after this
    codegen.save_state(_state(model, optimizer), folder / "state")


def test_a_run_moves_from_tp_2_to_fsdp_to_tp_3_to_one_process(ranks, tmp_path):
    for step, (size, dp) in enumerate([(2, 1), (4, 2), (3, 1)]):
        ranks(size).run(_leg, tmp_path, step, dp)
    resumed, straight = perturbed(_model()), _model()
    optimizer = _adam(resumed)
    _resume(resumed, optimizer, tmp_path / "state")
    _train(resumed, optimizer, [3])
    _train(straight, _adam(straight), range(4))
    torch.testing.assert_close(resumed.state_dict(), straight.state_dict(), rtol=0, atol=1e-4)


def _under_fsdp(folder):
    model, parallel = _model(), _on_mesh(_model(), folder, dp=2)
    optimizer, full = _adam(parallel), {"options": StateDictOptions(full_state_dict=True)}
    for side in (model, parallel):
        side(tokens(2, 5), labels=tokens(2, 5)).loss.backward()
        side(tokens(1, 3))
    assert_same_gradients(parallel, model)
    assert_bit_equal(codegen.full_state_dict(parallel), model.state_dict())
    check_saved(folder, model, parallel)
    parallel.save_pretrained(folder / "habit")
    assert_bit_equal(stored(folder / "habit"), stored(folder / "saved"))

    _train(model, plain := _adam(model), [0])
    parallel.zero_grad()
    _set(parallel, optimizer, _state(model, plain), **full)
    got, want = _state(parallel, optimizer, **full), _state(model, plain)
    assert_bit_equal((got["model"], got["optimizer"]["state"]), (want["model"], want["optimizer"]["state"]))


def test_full_tensors_go_in_and_come_out_under_fsdp(ranks, tmp_path):
    ranks(4).run(_under_fsdp, tmp_path)


def _other_axes(folder, layout, sizes):
    model = tiny("mixtral")

    def publish():
        model.save_pretrained(folder / "plain")
        codegen.emit(codegen.freeze(model, **layout), folder / "generated")

    on_first_rank(publish)
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    parallel = codegen.from_pretrained(folder / "plain", folder / "generated", mesh)
    check_saved(folder, model, parallel)
    plain, optimizer = _adam(model), _adam(parallel)
    _train(model, plain, [3])
    _train(parallel, optimizer, [3])
    codegen.save_state(_state(parallel, optimizer), folder / "state")
    got, want = copy.deepcopy(_state(model, plain)), _state(model, plain)
    dcp.load(got, checkpoint_id=folder / "state")
    for state in (got, want):
        del state["optimizer"]["param_groups"]
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("layout", "sizes"), [({"tp": 2, "ep": 4}, {"dp": 2, "tp": 2}), ({"cp": 2, "tp": 2}, {"cp": 2, "tp": 2})]
)
def test_load_save_and_resume_with_experts_over_dp_and_with_cp(layout, sizes, ranks, tmp_path):
    ranks(4).run(_other_axes, tmp_path, layout, sizes)


def _through_dcp(state, into, folder):
    dcp.save(state, checkpoint_id=folder)
    dcp.load(into, checkpoint_id=folder)
    return into


def _through_async_dcp(state, into, folder):
    dcp.async_save(state, checkpoint_id=folder).result()
    dcp.load(into, checkpoint_id=folder)
    return into


def _through_a_file_per_rank(state, into, folder):
    torch.save(state, file := folder.with_suffix(f".{dist.get_rank()}.pt"))
    return torch.load(file)


def _through_memory(state, into, folder):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def _through_a_copy(state, into, folder):
    return copy.deepcopy(state)


def _resumes_exactly(folder):
    start = installed(_model(), folder / "generated")
    routes = (_through_dcp, _through_async_dcp, _through_a_file_per_rank, _through_memory, _through_a_copy)
    for route, kind in [*((route, "AdamW") for route in routes), (_through_dcp, "Adagrad")]:
        straight, resumed = copy.deepcopy(start), copy.deepcopy(start)
        first, second = (getattr(torch.optim, kind)(side.parameters()) for side in (straight, resumed))
        _train(straight, first, [0, 1])
        _train(resumed, second, [5])
        first.state[straight.lm_head.weight]["row_scales"] = torch.full((2,), float(dist.get_rank()))
        second.state[resumed.lm_head.weight]["row_scales"] = torch.full((2,), -1.0)
        state = route(
            {"model": straight.state_dict(), "optimizer": first.state_dict()},
            {"model": resumed.state_dict(), "optimizer": second.state_dict()},
            folder / f"{route.__name__}{kind}",
        )
        resumed.load_state_dict(state["model"])
        second.load_state_dict(state["optimizer"])
        assert second.state[resumed.lm_head.weight]["row_scales"].tolist() == [dist.get_rank()] * 2
        _train(straight, first, [2])
        _train(resumed, second, [2])
        assert_bit_equal(list(resumed.parameters()), list(straight.parameters()))


def test_a_resumed_run_equals_an_uninterrupted_one(ranks, tmp_path):
    ranks(3).run(_resumes_exactly, tmp_path)


def _state_dict_habits(folder):
    model = _model()
    parallel = installed(model, folder)
    state, name = parallel.state_dict(), "model.layers.0.mlp.gate_up_proj.weight"
    assert {k: v.shape for k, v in state.items()} == {k: v.shape for k, v in model.state_dict().items()}
    with torch.inference_mode():
        assert torch.equal(state[name].to("cpu", torch.float64).float(), state[name])
    doubled = {key: 2 * value.detach().cpu().clone() for key, value in state.items()}
    assert not torch.equal(doubled[name], state[name])
    parallel.load_state_dict(doubled)
    assert_bit_equal(parallel.state_dict(), doubled)
    assert_bit_equal(codegen.full_state_dict(parallel), {k: 2 * v for k, v in model.state_dict().items()})
    parallel.load_state_dict(model.state_dict())
    assert_bit_equal(codegen.full_state_dict(parallel), model.state_dict())

    for takes_it_for_full in (
        torch.sum,
        lambda shard: shard[0],
        lambda shard: save({"x": shard}),
        lambda s: s.numpy(),
    ):
        with pytest.raises(CodegenError, match="one rank's shard"):
            takes_it_for_full(state[name])
    with pytest.raises(RuntimeError, match="one rank's shard"):
        model.load_state_dict(state)
    torch.save(state, folder / f"{dist.get_rank()}.pt")
    dist.barrier()
    with pytest.raises(CodegenError, match="shard of another rank"):
        parallel.load_state_dict(torch.load(folder / f"{1 - dist.get_rank()}.pt"))


def test_a_state_dict_never_passes_a_shard_for_the_full(ranks, tmp_path):
    ranks(2).run(_state_dict_habits, tmp_path)
