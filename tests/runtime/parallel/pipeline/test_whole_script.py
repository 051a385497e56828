"""Loading, training and saving a model with stages, inside the libraries that users have."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from checkpoints import assert_bit_equal, check_saved, ties
from context_parallel import mesh_of
from equality import assert_same_outputs, assert_same_step, on_first_rank, tiny, tokens
from pipelines import AWKWARD, assert_same_scheduled_step, check_data_parallel, labelled, staged, warnings_logged
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from training_jobs import assert_same_norm, assert_same_weights, launched

import codegen


def _loads_and_saves(folder):
    transformers.logging.disable_progress_bar()
    model, mesh = tiny("llama", **AWKWARD), mesh_of(("pp", 2))
    on_first_rank(lambda: model.save_pretrained(folder / "plain"))
    parallel = codegen.from_pretrained(folder / "plain", mesh=mesh)
    held = {name for name, each in parallel.named_parameters() if each.numel()}
    assert ("model.layers.0.mlp.up_proj.weight" in held) != ("model.norm.weight" in held)
    assert_bit_equal(codegen.full_state_dict(parallel), model.state_dict())
    assert ties(parallel) == ties(model) and parallel.num_parameters() == model.num_parameters()
    check_saved(folder, model, parallel)

    for side in (model, parallel):
        torch.manual_seed(3)
        torch.nn.init.normal_(side.model.layers[3].mlp.up_proj.weight, std=0.1)
        side.lm_head.weight.data[-2:] = 0.25
    with codegen.whole(parallel.model.norm.weight) as weight, torch.no_grad():
        weight[0] = model.model.norm.weight[0] = 2
    assert_same_weights(parallel, model)
    weights = [side.model.layers[0].mlp.up_proj.weight for side in (parallel, model)]
    own, full = codegen.local(weights[0]).detach(), weights[1].detach()
    assert torch.empty(own.shape).copy_(weights[0].detach()).equal(own)
    assert_same_outputs(weights[0].detach() - 2 * full, -full)
    assert_same_outputs(*((each.norm(), each.view(-1, 2).sum(0), each.flatten().abs().max()) for each in weights))


def test_a_rank_loads_only_its_stage(ranks, tmp_path):
    ranks(2).run(_loads_and_saves, tmp_path)


def _train(model, optimizer, length, step=None):
    optimizer.zero_grad()
    step(**labelled(4, length)) if step else model(**labelled(4, length)).loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    return norm


def _adam(model):
    return torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)


def _resumes(folder, **layout):
    model = tiny("llama", **AWKWARD).train()
    parallel, reference = staged(model, folder / "first", **layout), _adam(model)
    optimizer = _adam(parallel)
    assert_same_norm(_train(parallel, optimizer, 7, codegen.pipeline(parallel, 2)), _train(model, reference, 7))
    codegen.save_state(dict(zip("mo", get_state_dict(parallel, optimizer), strict=True)), folder / "state")
    _train(model, reference, 5)

    size = dist.get_world_size()
    other = staged(tiny("llama", **AWKWARD), folder / "second", pp=size, stages=4)
    for resumed in (other.train(), tiny("llama", **AWKWARD).train()):
        optimizer = _adam(resumed)
        state = dict(zip("mo", get_state_dict(resumed, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder / "state")
        set_state_dict(resumed, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        _train(resumed, optimizer, 5)
        assert_same_weights(resumed, model, 1e-4)


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_checkpoint_resumes_at_other_stages_and_in_one_process(ranks, tmp_path, tp):
    ranks(2 * tp).run(_resumes, tmp_path, tp=tp)


@pytest.mark.parametrize("wrapper", ["fsdp", pytest.param("ddp", marks=pytest.mark.slow)])
def test_data_parallel(ranks, tmp_path, wrapper):
    ranks(4).run(check_data_parallel, tmp_path, wrapper)


@pytest.mark.slow
def test_experts_folded_over_the_replicas(ranks, tmp_path):
    ranks(4).run(check_data_parallel, tmp_path, "fsdp", "mixtral", ep=2, tp=1)


def _lora(folder, is_first, **layout):
    import peft

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj", "lm_head"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    plain = tiny("llama", **AWKWARD | {"tie_word_embeddings": False})
    model = adapted(copy.deepcopy(plain))
    parallel = staged(model, folder, **layout) if is_first else adapted(staged(plain, folder, **layout))
    assert_same_step(parallel, model, **labelled(3, 7), use_cache=False)
    assert_same_scheduled_step(codegen.pipeline(parallel, 2, "zero_bubble"), parallel, model, labelled(4, 7))
    parallel.save_pretrained(folder / "adapter")
    dist.barrier()
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(plain), folder / "adapter")
    assert_same_outputs(loaded(tokens(2, 5)).logits, model(tokens(2, 5)).logits)
    assert_same_weights(parallel.merge_and_unload(), model.merge_and_unload())


@pytest.mark.parametrize(
    ("is_first", "tp"), [(False, 1), *(pytest.param(*each, marks=pytest.mark.slow) for each in ((True, 1), (False, 2)))]
)
def test_lora(ranks, tmp_path, is_first, tp):
    ranks(2 * tp).run(_lora, tmp_path, is_first, tp=tp)


def _trainer(folder, is_scheduled, dp):
    model, batch = tiny("llama", **AWKWARD), labelled(8 * dp, 7)
    parallel = staged(model, folder / "generated", mesh_of(("dp", dp), ("pp", 2)))
    is_scheduled and codegen.pipeline(parallel, 2)
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 2, "optim": "sgd"}
    options |= {"learning_rate": 0.1, "lr_scheduler_type": "constant", "use_cpu": True, "disable_tqdm": True}
    rows = [{name: column[at] for name, column in batch.items()} for at in range(8 * dp)]
    with launched(), warnings_logged() as said, codegen.record(parallel) as log:
        arguments = transformers.TrainingArguments(folder / "out", report_to=[], logging_steps=1, **options)
        result = transformers.Trainer(parallel, arguments, train_dataset=rows).train()
    assert not said and any(op.boundary == "stage 0" for op in log) == is_scheduled
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(model(**batch).loss)
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert result.training_loss == pytest.approx(float(sum(losses).detach()) / 2, rel=1e-4)
    assert_same_weights(parallel, model, 1e-4)


@pytest.mark.parametrize(
    ("is_scheduled", "dp"),
    [(True, 1), *(pytest.param(*each, marks=pytest.mark.slow) for each in ((False, 1), (True, 2)))],
)
def test_trainer(ranks, tmp_path, is_scheduled, dp):
    ranks(2 * dp).run(_trainer, tmp_path, is_scheduled, dp)
