"""Offloaded experts on CPU meshes, where a fetch is a copy, against one process."""

import copy
import functools
import threading
import warnings
from unittest import mock

import expert_models as plain
import numpy as np
import pytest
import quantized_checkpoints
import torch
import torch.distributed as dist
import transformers
from equality import (
    CONFIGS,
    assert_same_generation,
    assert_same_gradients,
    assert_same_outputs,
    assert_same_step,
    on_first_rank,
    perturbed,
    tiny,
    tokens,
)
from expert_parallel import mesh_of
from offloading import count, fetches, frozen, offloaded, settings
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import codegen
from codegen.plan.errors import CodegenError, InstallError
from codegen.runtime.loading import weights
from codegen.runtime.parallel.experts import host, offload, writes

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
ALL, PART = 0.6, 0.4  # shares, of which the first has the verdict `offload`


def alone():
    """A mesh of this rank only."""
    return mesh_of(dp=dist.get_world_size(), tp=1)["tp"]


def equal(block, ranks, folder):
    model = plain.network(block)
    generated = frozen(model, folder, tp=ranks)
    for options in ({}, {"share": PART, "budget": 3000}, {"share": ALL, "budget": 0}):
        parallel, _ = offloaded(model, generated, alone() if ranks == 1 else None, **options)
        for shape in ((3, 7), (1, 1), (3, 7)):
            with torch.inference_mode():
                assert_same_outputs(parallel(plain.rows(*shape)), model(plain.rows(*shape)))
            assert_same_step(parallel, model, plain.rows(*shape))
    assert_same_outputs(codegen.full_state_dict(parallel), model.state_dict())
    assert count(fetches(parallel, plain.rows(3, 7))[1]) >= 4


@pytest.mark.parametrize("size", [slow(1), 2])
@pytest.mark.parametrize(
    "block", [plain.Routed, plain.Picked, plain.Sorted, plain.Dense, plain.Listed, slow(plain.BySlot), slow(plain.Soft)]
)
def test_each_kind_of_block_equals_one_process(ranks, tmp_path, block, size):
    ranks(2).run(equal, block, size, tmp_path)


def shares(folder):
    model, x = plain.network(plain.Picked, 15), plain.rows(9, 7)
    generated = frozen(model, folder, tp=2)
    cases = [
        ({}, lambda n: 1, "one expert a layer, and the CPU computes the rest (no profile)"),
        ({"share": ALL, "hardware": ("abacus",)}, lambda n: 1, "is of another machine"),
        ({"share": ALL}, lambda n: n, "fetch all needed experts (verdict offload, measured for float32"),
        ({"share": PART}, lambda n: round(PART * n), "fetch 40% of the needed experts"),
        ({"share": 0.01}, lambda n: 1, "verdict hybrid"),
        ({"share": [None, PART][dist.get_rank()]}, lambda n: round(PART * n), "profile-1.json"),
        ({"share": [PART, ALL][dist.get_rank()]}, lambda n: round(PART * n), "profile-0.json"),
    ]
    for options, wanted, text in cases:
        parallel, report = offloaded(model, generated, budget="1.5MiB", **options)
        assert text in str(report) and "cached within 1.5 MiB a rank (CODEGEN_EXPERT_CACHE)" in str(report)
        got, fetched, needed = fetches(parallel, x)
        assert_same_outputs(got, model(x))
        assert len(needed) == 2
        for layer, loads in needed.items():
            assert len(loads) >= 4 and len(fetched[layer]) == wanted(len(loads))
            assert sorted(loads[e] for e in fetched[layer]) == sorted(loads.values())[-len(fetched[layer]) :]

    with pytest.raises(InstallError, match=r"on rank 1: CODEGEN_EXPERT_CACHE must be a size .* not 'lots'"):
        offloaded(model, generated, budget=[0, "lots"][dist.get_rank()])


def test_the_profile_gives_the_share_and_the_busiest_experts_are_fetched(ranks, tmp_path):
    ranks(2).run(shares, tmp_path)


def cached(folder):
    model, x = plain.network(plain.Picked), plain.rows(3, 7)
    generated, size = frozen(model, folder), sum(p[0].nbytes for p in model.layers[0].experts.parameters())
    parallel, _ = offloaded(model, generated, alone())
    assert [count(fetches(parallel, x)[1]) for _ in range(6)] == [2, 2, 2, 2, 2, 0], "the cache fills, one a layer"

    parallel, _ = offloaded(model, generated, alone(), share=ALL, budget=3 * size - 1)
    experts = parallel.layers[0].experts

    def misses(expert):
        with codegen.record(parallel) as log, torch.no_grad():
            experts(x[0, :1], torch.tensor([[expert, expert]]))
        assert experts.parallel_experts.offload.cache.nbytes <= 2 * size
        return [(op.expert, op.bytes) for op in log if op.name == "fetch"] == [(expert, size)]

    assert [misses(expert) for expert in (0, 1, 0, 2, 0, 1)] == [True, True, False, True, False, True]


def test_the_cache_keeps_its_budget_and_drops_the_least_recently_used(ranks, tmp_path):
    ranks(2).run(cached, tmp_path)


def changed(block, size, folder):
    model, x = plain.network(block), plain.rows(3, 7)
    parallel, _ = offloaded(model, frozen(model, folder, tp=size), alone() if size == 1 else None, share=ALL)

    def experts(side):
        return [p for name, p in side.named_parameters() if "experts" in name]

    aliases = {side: [codegen.local(p).data for p in experts(side)] for side in (model, parallel)}
    state = {name: 0.9 * value for name, value in model.state_dict().items()}

    def step(side):
        side(x).square().mean().backward()
        torch.optim.SGD(side.parameters(), lr=0.01, fused=True).step()
        side.zero_grad()

    def write_whole(side):
        for parameter in experts(side):
            with codegen.whole(parameter) as full:
                full.view(-1)[-1] += 1

    def replace(side):
        for parameter in experts(side):
            parameter.data = parameter.data * 0.8

    def free_and_restore(side):
        for local in map(codegen.local, experts(side)):
            values, storage = local * 1.2, local.untyped_storage()
            storage.resize_(0).resize_(values.nbytes)
            local.copy_(values)

    changes = [
        step,
        free_and_restore,
        lambda side: side.load_state_dict(state),
        lambda side: [p.data.mul_(1.1) for p in experts(side)],
        lambda side: [alias.add_(0.05) for alias in aliases[side]],
        write_whole,
        replace,
        lambda side: side.half().float(),
    ]
    for change in changes:
        fetches(parallel, x)
        assert count(fetches(parallel, x)[1]) == 0, "all experts are cached"
        change(model)
        change(parallel)
        got, fetched, needed = fetches(parallel, x)
        assert_same_outputs(got, model(x))
        assert count(fetched) == count(needed)

    twin, want = copy.deepcopy(parallel), model(x)
    share = np.from_dlpack if block is plain.Routed else torch.Tensor.numpy
    arrays = [share(codegen.local(p)) for p in experts(parallel)]
    for _ in range(2):
        for array in (*arrays, *(p.detach().numpy() for p in experts(model))):
            array *= 0.9
        assert_same_outputs(fetches(parallel, x)[0], model(x))
    assert_same_outputs(fetches(twin, x)[0], want)
    assert count(fetches(twin, x)[1]) == 0


@pytest.mark.parametrize(("block", "size"), [(plain.Routed, 2), (plain.Listed, 1)])
def test_the_cache_never_serves_stale_weights(ranks, tmp_path, block, size):
    ranks(2).run(changed, block, size, tmp_path)


def to_int8(module, name, dequantized):
    """Narrow values as a parameter, and scales as a buffer. The attribute multiplies them."""
    weight = codegen.local(module._parameters.pop(name))
    scale = weight.abs().amax(-1, keepdim=True) / 127
    module._parameters[f"{name}_narrow"] = nn.Parameter((weight / scale).round().to(torch.int8), False)
    module.register_buffer(f"{name}_scale", scale)

    def read(self):
        dequantized.append(len(narrow := self._parameters[f"{name}_narrow"]))
        return narrow * getattr(self, f"{name}_scale")

    setattr(type(module), name, property(read))


def narrow(folder):
    model, x, dequantized = plain.network(plain.Routed, 15), plain.rows(9, 7), []
    parallel, _ = offloaded(model, frozen(model, folder, tp=2), share=0.2)
    fetches(parallel, x)
    for full, shard in zip(model.layers[::2], parallel.layers[::2], strict=True):
        full.experts.__class__ = type("Narrow", (plain.RoutedStack,), {})
        to_int8(full.experts, "up", [])
        to_int8(shard.experts, "up", dequantized)
    with codegen.record(parallel) as log:
        assert_same_outputs(fetches(parallel, x)[0], model(x))
    tensors = model.layers[0].experts.state_dict()
    size = sum(tensor.nbytes // (1 if name.startswith("norm") else 15) for name, tensor in tensors.items())
    assert {op.bytes for op in log if op.name == "fetch"} == {size}
    assert 0 < max(dequantized) <= 2, "only the experts that run are dequantized"


def test_tensors_of_any_dtype_may_be_swapped_in_after_install(ranks, tmp_path):
    ranks(2).run(narrow, tmp_path)


def pruned(folder):
    model, x = plain.network(plain.Picked), plain.rows(3, 7)
    parallel, _ = offloaded(model, frozen(model, folder), alone(), share=PART)
    for side in (model, parallel):
        for block in side.layers[::2]:
            prune.custom_from_mask(block.experts, "up", torch.arange(1200).view(5, 12, 20) % 7 > 1)
    for _ in range(2):
        assert_same_outputs(fetches(parallel, x)[0], model(x))


def test_a_weight_that_a_hook_computes_is_fetched_too(ranks, tmp_path):
    ranks(2).run(pruned, tmp_path)


def quantized(size, folder):
    warnings.simplefilter("ignore")
    with settings(folder / "generated", share=PART):
        mesh = alone() if size == 1 else mesh_of(tp=2)
        parallel = codegen.from_pretrained(folder / "quantized", mesh=mesh, offload_experts=True)
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(folder / "floats"), tokens(2, 9)
    for name, parameter in parallel.named_parameters():
        model.get_parameter(name).requires_grad_(parameter.requires_grad)
    stacks = [stack for stack in model.model.layers[0].mlp.experts.parameters() if stack.dim() == 3]
    with codegen.record(parallel) as log:
        assert_same_generation(parallel, model)
    sizes = {op.bytes for op in log if op.name == "fetch"}
    assert sizes and max(sizes) < 0.6 * sum(stack[0].nbytes for stack in stacks)
    assert_same_step(parallel, model, input_ids=ids, use_cache=False)
    assert [count(fetches(parallel, ids)[1]) for _ in range(8)][-1] == 0
    assert_same_outputs(fetches(parallel.double().float(), ids)[0].logits, model(ids).logits)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "scheme", "size"), [("qwen3_moe", "int4", 1), ("gpt_oss", "fp8", 2)])
def test_quantized_experts_stay_narrow(ranks, tmp_path, name, scheme, size):
    quantized_checkpoints.write(tiny(name), tmp_path, scheme)
    ranks(2).run(quantized, size, tmp_path)


def overlapped(folder):
    model, x = plain.network(plain.Picked), plain.rows(3, 7)
    parallel, _ = offloaded(model, frozen(model, folder), alone(), budget=0)
    meeting, on_host, start_copies = threading.Barrier(2, timeout=20), offload._run_on_host, offload.fetch.start_copies

    def after_meeting(function):
        return lambda *args: (meeting.wait(), function(*args))[1]

    with (
        mock.patch.object(offload, "_run_on_host", after_meeting(on_host)),
        mock.patch.object(offload.fetch, "start_copies", after_meeting(start_copies)),
    ):
        assert_same_outputs(fetches(parallel, x)[0], model(x))
    with mock.patch.object(offload, "_run_on_host", side_effect=MemoryError), pytest.raises(MemoryError):
        fetches(parallel, x)
    with mock.patch.object(offload, "_STACKED_BYTES", 4500):  # two experts in a call
        assert_same_step(offloaded(model, folder / "generated", alone(), share=ALL)[0], model, x)
    assert_same_outputs(fetches(parallel, x)[0], model(x))


def test_the_cpu_computes_while_the_fetch_runs(ranks, tmp_path):
    ranks(2).run(overlapped, tmp_path)


class OnDevice(torch.Tensor):
    device = torch.device("cuda", 0)


def moved(block, folder):
    model, sent = plain.network(block), []
    parallel, _ = offloaded(model, frozen(model, folder, tp=2))

    def to_device(tensor):
        """As `to("cuda", torch.float64)` would."""
        sent.append(tensor.numel())
        return tensor.double() if tensor.numel() else tensor.double().as_subclass(OnDevice)

    for side in (copy.deepcopy(parallel), parallel):
        sent.clear()
        side._apply(to_device)
        assert sum(sent) == sum(
            t.numel() for name, t in side.state_dict(keep_vars=True).items() if "experts" not in name
        )
        assert_same_step(side, model.double(), plain.rows(3, 7).double())

    parallel.to("meta")
    with mock.patch.object(parallel, "to"):
        weights.allocate(parallel, dict(parallel.state_dict(keep_vars=True)), torch.device("meta"))
    assert all(p.is_cpu == ("experts" in name) for name, p in parallel.named_parameters())


@pytest.mark.parametrize("block", [plain.Routed, plain.Listed])
def test_moving_and_allocating_leave_the_experts_on_the_host(ranks, tmp_path, block):
    ranks(2).run(moved, block, tmp_path)


def test_memory_is_pinned_where_it_lies_until_it_is_freed():
    layer, registered = nn.Linear(5, 3), {}
    calls = mock.Mock(pin_memory=registered.__setitem__, unpin_memory=registered.pop)
    with mock.patch.object(host, "_pin_memory_utils", calls):
        host.move_to_host(layer, "cuda")
    with writes.reading([layer.weight, layer.bias]):
        pass
    layer.weight.data.mul_(2)
    assert registered == {layer.weight.data_ptr(): 60, layer.bias.data_ptr(): 12}
    layer.double()
    assert not registered


def modes(block, folder):
    model, x = plain.network(block), plain.rows(3, 7)
    parallel, _ = offloaded(model, frozen(model, folder, tp=2), budget=0)
    with codegen.record(parallel) as log:
        loss = parallel(x).sum()
        ahead = sum(op.name == "fetch" for op in log)
        loss.backward()
    assert sum(op.name == "fetch" for op in log) == 2 * ahead > 0, "no copy is kept for the backward pass"

    parallel, _ = offloaded(model, folder / "generated")  # whose cache changes between a pass and its repeat
    for reentrant in (False, True):
        for side in (model, parallel):
            side.forward = functools.partial(checkpoint, type(side).forward, side, use_reentrant=reentrant)
        assert_same_step(parallel, model, x.clone().requires_grad_())
        del model.forward, parallel.forward
    for tracks in (False, True):
        with torch.autocast("cpu", torch.bfloat16), torch.set_grad_enabled(tracks):
            torch.testing.assert_close(parallel(x), model(x), atol=0.1, rtol=0.05)


@pytest.mark.parametrize("block", [plain.Routed, slow(plain.Listed)])
def test_checkpointing_and_autocast(ranks, tmp_path, block):
    ranks(2).run(modes, block, tmp_path)


def dropout(folder):
    model, x = plain.network(plain.Listed, dropout=0.5).train(), plain.rows(3, 7)
    generated, gradients = frozen(model, folder, tp=2), []
    for _ in range(2):
        parallel, _ = offloaded(model, generated, share=ALL)
        with mock.patch.object(offload, "checkpoint", (lambda f, *a, **_: f(*a)) if gradients else checkpoint):
            torch.manual_seed(0)
            (got := parallel(x)).square().sum().backward()
        gradients.append({name: codegen.local(p.grad) for name, p in parallel.named_parameters() if p.numel()})
    assert_same_outputs(*gradients)
    assert not torch.allclose(got, model.eval()(x))


@pytest.mark.slow
def test_the_backward_pass_drops_out_what_the_forward_did(ranks, tmp_path):
    ranks(2).run(dropout, tmp_path)


def copies(folder):
    model, x = plain.network(plain.Picked, 15), plain.rows(9, 7)
    mesh = mesh_of(ep=2, tp=2)
    twin = mesh["tp"].get_local_rank()
    options = {"share": [PART, ALL][twin], "budget": ["1MiB", 0][twin]}
    parallel, _ = offloaded(model, frozen(model, folder, ep=2, tp=2), mesh, **options)
    on_host = offload._run_on_host
    with mock.patch.object(offload, "_run_on_host", lambda *args: [each * (1 + 1e-6) for each in on_host(*args)]):
        for _ in range(3):  # as on CUDA, the two sides now round differently
            got, seen = fetches(parallel, x)[0], [None] * 4
            dist.all_gather_object(seen, got)
            assert all(torch.equal(got, other) for other in seen)
    assert_same_step(parallel, model, x)


@pytest.mark.slow
def test_ranks_with_copies_stay_equal_whatever_their_caches_and_profiles(ranks, tmp_path):
    ranks(4).run(copies, tmp_path)


def meshes(folder):
    model, x = plain.network(plain.Routed), plain.rows(3, 7)
    for layout, mesh in (({"tp": 2}, mesh_of(ep=1, tp=2)), ({}, init_device_mesh("cpu", (2,))), ({}, mesh_of(dp=2))):
        assert_same_step(offloaded(model, frozen(model, folder, **layout), mesh)[0], model, x)
    codegen.install(parallel := copy.deepcopy(model), mesh=mesh_of(dp=2), offload_experts=True)
    assert count(fetches(parallel, x)[1]) == 2
    fully_shard(parallel, mesh=mesh_of(dp=2))
    with pytest.raises(CodegenError, match="holds offloaded experts, which fully_shard would keep on the device"):
        parallel(x)


def data_parallel(wrapper, folder):
    model, mesh = plain.network(plain.Routed), mesh_of(dp=2)
    parallel, _ = offloaded(model, frozen(model, folder, ep=2), mesh)
    trained = fully_shard(parallel, mesh=mesh) if wrapper == "fsdp" else DistributedDataParallel(parallel)
    batches = [plain.rows(2, 3 + rank, seed=rank) for rank in range(2)]
    (sum(model(batch).square().sum() for batch in batches) / 2).backward()
    trained(batches[dist.get_rank()]).square().sum().backward()
    assert_same_gradients(parallel, model)


@pytest.mark.slow
def test_meshes_without_the_axis_and_data_parallelism(ranks, tmp_path):
    ranks(2).run(meshes, tmp_path)
    for wrapper in ("fsdp", "ddp"):
        ranks(2).run(data_parallel, wrapper, tmp_path)


def language_model(name, layout, folder):
    warnings.simplefilter("ignore")
    model = tiny(name)
    sizes = {axis: layout[axis] for axis in ("cp", "ep", "tp") if axis in layout}
    parallel, _ = offloaded(model, frozen(model, folder, **layout), mesh_of(**sizes) if sizes else alone(), share=PART)
    with codegen.record(parallel) as log:
        assert_same_generation(parallel, model)
        assert_same_step(parallel, model, input_ids=tokens(2, 13), use_cache=False)
    return sum(op.name == "fetch" for op in log)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gpt_oss", {"tp": 2}),
        slow("qwen3_moe", {}),
        slow("qwen3_moe", {"ep": 2}),
        slow("qwen3_moe", {"cp": 2}),
        slow("qwen2_moe", {"tp": 2, "sequence_parallel": True, "loss_parallel": True}),
        slow("qwen3_moe", {"ep": 2, "tp": 2}),
        slow("qwen3_moe", {"cp": 2, "tp": 2}),
        slow("qwen3_moe", {"cp": 2, "ep": 2}),
        slow("mixtral", {"tp": 3}),
    ],
    ids=str,
)
def test_language_models_under_each_layout(ranks, tmp_path, name, layout):
    size = max(2, layout.get("tp", 1) * layout.get("ep", 1) * layout.get("cp", 1))
    assert all(ranks(size).run(language_model, name, layout, tmp_path))


def is_mixture(folder):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    return any("expert" in name or "input_linear" in name for name, p in model.named_parameters() if p.dim() > 1)


def switch(folder):
    """Its experts are a list of modules."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 23, "num_heads": 4, "num_experts": 5, "vocab_size": 256}
    layers = {"num_layers": 2, "num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    config = transformers.AutoConfig.for_model("switch_transformers", **sizes, **layers, decoder_start_token_id=0)
    model = perturbed(transformers.AutoModelForSeq2SeqLM.from_config(config))
    parallel, _ = offloaded(model, frozen(model, folder, tp=2))
    with codegen.record(parallel) as log:
        assert assert_same_generation(parallel, model)
        assert_same_step(parallel, model, input_ids=tokens(2, 11), decoder_input_ids=tokens(2, 5), use_cache=False)
    return sum(op.name == "fetch" for op in log)


@pytest.mark.slow
def test_an_encoder_and_decoder_with_listed_experts(ranks, tmp_path):
    assert all(ranks(2).run(switch, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in CONFIGS.iterdir()))
def test_every_mixture(ranks, tmp_path, name):
    if not is_mixture(CONFIGS / name):
        pytest.skip("it has no experts")
    assert any(ranks(2).run(language_model, name, {"tp": 2}, tmp_path))
    replicated = codegen.plan.load(tmp_path / "generated/plan.json").replicated
    assert [path for path, reason in replicated.items() if "not offloaded" in reason and "attn" not in path] == []


def with_a_hook(block, folder):
    model, x = plain.network(block), plain.rows(3, 7)
    generated = frozen(model, folder, tp=2)
    model.first.register_forward_hook(lambda module, args, result: 2 * result)
    parallel, report = offloaded(model, generated)
    assert "a dry run equalled the single-process model" in str(report)
    assert_same_step(parallel, model, x)


@pytest.mark.slow
@pytest.mark.parametrize("block", [plain.Routed, plain.Listed])
def test_the_dry_run_simulates_offloaded_experts(ranks, tmp_path, block):
    ranks(2).run(with_a_hook, block, tmp_path)


def batched(folder):
    model, prompts = tiny("qwen3_moe"), [tokens(1, length)[0].tolist() for length in (3, 9, 14)]
    parallel, _ = offloaded(model, frozen(model, folder, tp=2), share=PART)
    config = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    sizes = transformers.ContinuousBatchingConfig(page_size=16, num_blocks=16, max_batch_tokens=32)
    with codegen.record(parallel) as log:
        results = parallel.generate_batch(prompts, config, continuous_batching_config=sizes, progress_bar=False)
    wanted = [model.generate(torch.tensor([ids]), config)[0, len(ids) :].tolist() for ids in prompts]
    assert [result.generated_tokens for result in results.values()] == wanted
    assert any(op.name == "fetch" for op in log)


@pytest.mark.slow
def test_continuous_batching(ranks, tmp_path):
    ranks(2).run(batched, tmp_path)


def loaded_and_saved(size, folder):
    model, mesh = tiny("qwen3_moe"), alone() if size == 1 else mesh_of(tp=2)
    on_first_rank(lambda: copy.deepcopy(model).save_pretrained(folder / "source"))
    with settings(folder / "generated", share=ALL):
        parallel = codegen.from_pretrained(folder / "source", mesh=mesh, offload_experts=True)
    assert_same_generation(parallel, model)
    codegen.save_pretrained(parallel, saved := folder / f"saved-{dist.get_rank() // size}")
    assert_same_outputs(transformers.AutoModelForCausalLM.from_pretrained(saved).state_dict(), model.state_dict())
    assert_same_outputs(codegen.full_state_dict(parallel), model.state_dict())
    fetches(parallel, tokens(2, 9))
    assert count(fetches(parallel, tokens(2, 9))[1]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_from_pretrained_and_save_pretrained(ranks, tmp_path, size):
    ranks(2).run(loaded_and_saved, size, tmp_path)


def lora(size, folder):
    import peft

    warnings.simplefilter("ignore")
    model, ids = tiny("gpt_oss"), tokens(2, 9)
    parallel, _ = offloaded(model, frozen(model, folder, tp=size), alone() if size == 1 else None, share=ALL)
    base, _, _ = fetches(parallel, ids)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    sides = []
    for side in (parallel, model):
        torch.manual_seed(0)
        sides.append(peft.get_peft_model(side, peft.LoraConfig(r=3, init_lora_weights=False, **targets)))
    assert_same_step(*sides, input_ids=ids, use_cache=False)
    assert_same_outputs(fetches(sides[0], ids)[0].logits, want := sides[1](ids).logits)
    with sides[0].disable_adapter():
        assert_same_outputs(fetches(sides[0], ids)[0].logits, base.logits)
    assert_same_outputs(fetches(merged := sides[0].merge_and_unload(), ids)[0].logits, want)
    assert count(fetches(merged, ids)[1]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_lora_trains_and_merges(ranks, tmp_path, size):
    ranks(2).run(lora, size, tmp_path)


def compiled(block, folder):
    model = plain.network(block)
    parallel, _ = offloaded(model, frozen(model, folder, tp=2), share=PART)
    torch.compiler.reset()
    parallel.compile(backend="aot_eager", fullgraph=block is not plain.Listed)
    for seed in range(2):
        assert_same_step(parallel, model, plain.rows(3, 7, seed=seed))
    assert_same_outputs(fetches(parallel, plain.rows(3, 7))[0], model(plain.rows(3, 7)))


def compiled_decode(size, folder):
    model = tiny("qwen3_moe", num_hidden_layers=2)
    parallel, _ = offloaded(model, frozen(model, folder, tp=size), alone() if size == 1 else None, share=ALL)
    torch.compiler.reset()
    compilations, options = codegen.compile_decode(parallel), {"max_new_tokens": 12, "min_new_tokens": 12}
    for _ in range(2):
        for fetches_some in (True, False):
            with codegen.record(parallel) as log:
                got = parallel.generate(tokens(2, 5), **options)
            assert torch.equal(got, model.generate(tokens(2, 5), **options))
            assert any(op.name == "fetch" for op in log) == fetches_some
        for side in (model, parallel):
            for layer in side.model.layers:
                layer.mlp.experts.down_proj.data.mul_(-3)
    assert compilations


@pytest.mark.slow
@pytest.mark.parametrize("block", [plain.Routed, plain.Listed])
def test_torch_compile(ranks, tmp_path, block):
    ranks(2).run(compiled, block, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_compile_decode(ranks, tmp_path, size):
    ranks(2).run(compiled_decode, size, tmp_path)
