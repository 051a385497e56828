"""Users' scripts on CUDA ranks, each beside one process. `run.py` starts them, and a case has to end by itself."""

import copy
import functools
import tempfile
from pathlib import Path

import equality
import offloading
import pipelines
import quantized_checkpoints
import torch
import torch.distributed as dist
import transformers
from equality import assert_same_outputs, assert_same_step, emit_on_first_rank
from folders import CONFIGS
from torch.distributed.device_mesh import init_device_mesh

import codegen
from codegen.harness.comparison import relative_error
from codegen.runtime.sharding.installation import installation_of
from codegen.runtime.sharding.parameters import full_gradients

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
AXES = ("pp", "dp", "cp", "ep", "tp")
CASES = {}  # by name: the number of ranks, and what each runs


def case(ranks=2, **variants):
    def add(function):
        for variant, options in (variants or {"": {}}).items():
            CASES[f"{function.__name__}_{variant}".rstrip("_")] = ranks, functools.partial(function, **options)
        return function

    return add


def tiny(name="llama", **changes):
    return equality.tiny(name, **changes).to(DEVICE)


def tokens(length=37):
    return equality.tokens(2, length).to(DEVICE)


def shared_folder():
    name = [tempfile.mkdtemp()]
    dist.broadcast_object_list(name)
    return Path(name[0])


def folder_and_mesh(model, dp=1, **layout):
    emit_on_first_rank(model, folder := shared_folder() / "generated", **layout)
    sizes = {axis: size for axis in AXES if (size := {"dp": dp, **layout}.get(axis, 1)) > 1}
    return folder, init_device_mesh(DEVICE, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def installed(model, **layout):
    codegen.install(parallel := copy.deepcopy(model), *folder_and_mesh(model, **layout))
    return parallel


def assert_same_text(parallel, model, count=12, **options):
    options |= {
        "max_new_tokens": count,
        "min_new_tokens": count,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    results = []
    for side in (parallel, model):
        torch.manual_seed(0)
        result = side.generate(tokens(57), **options)
        results.append((result.sequences, result.logits, torch.rand(2, device=DEVICE)))
    assert_same_outputs(*results)


def assert_same_loss(parallel, model, length=37, tolerance=2e-3, **inputs):
    """And gradients, each within a share of its own size."""
    losses = []
    for side in (model, parallel):
        side.zero_grad()
        losses.append(side(tokens(length), labels=tokens(length), use_cache=False, **inputs).loss)
        losses[-1].backward()
    torch.testing.assert_close(*losses, rtol=tolerance, atol=0)
    got = {name.removeprefix("_orig_mod."): gradient for name, gradient in full_gradients(parallel).items()}
    for name, parameter in model.named_parameters():
        assert relative_error(got[name].to(DEVICE).float(), parameter.grad.float()) <= tolerance, name


MIXTURE, SEQUENCE = {"name": "qwen3_moe"}, {"tp": 2, "sequence_parallel": True, "loss_parallel": True}
CONTEXT = {kind: {"cp": 2, "cp_attention": kind} for kind in ("ring", "all_gather", "ulysses")}


@case(tp={"tp": 2}, sequence=SEQUENCE, ep={**MIXTURE, "ep": 2}, mixture_tp={**MIXTURE, "tp": 2}, **CONTEXT)
@case(3, uneven_tp={"tp": 3}, uneven_ring={"cp": 3, "cp_attention": "ring", "decode_merge": "two_level"})
def equal(name="llama", **layout):
    parallel = installed(model := tiny(name), **layout)
    assert_same_text(parallel, model)
    assert_same_loss(parallel, model)
    norms = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0), codegen.clip_grad_norm_(parallel, 1.0)
    torch.testing.assert_close(*norms, rtol=1e-3, atol=0)


@case(tp={"tp": 2}, sequence=SEQUENCE, **CONTEXT)
def half(**layout):
    """Long enough for the fused matmuls. Under cp, each kind of mask goes to another kernel."""
    parallel = installed(model := tiny("mistral", sliding_window=None).bfloat16(), **layout)
    padding = (torch.arange(600, device=DEVICE) < torch.tensor([[600], [411]], device=DEVICE)).long()
    documents = (torch.arange(600, device=DEVICE) % 170).expand(2, -1)
    for inputs in ({}, {"attention_mask": padding}, {"position_ids": documents}):
        assert_same_loss(parallel, model, 600, 0.08, **inputs)
    parallel = installed(model := tiny("mistral", sliding_window=90).bfloat16(), **layout)
    assert_same_loss(parallel, model, 600, 0.08)
    print(*(f"NOTE {axis.transport.note}" for axis in installation_of(parallel).all_axes if axis.transport.note))


@case(tp={"tp": 2}, ring=CONTEXT["ring"], ep={**MIXTURE, "ep": 2})
def compiled(name="llama", **layout):
    parallel = installed(model := tiny(name, num_hidden_layers=2), **layout)
    assert_same_loss(torch.compile(parallel, fullgraph=True), model)


@case(tp={"tp": 2}, sequence=SEQUENCE, mixture_tp={**MIXTURE, "tp": 2}, ep={**MIXTURE, "ep": 2})
def compiled_decode(name="llama", **layout):
    parallel = installed(model := tiny(name), **layout)
    codegen.compile_decode(parallel)
    for options in ({}, {"do_sample": True, "top_p": 0.9}, {"no_repeat_ngram_size": 2}, {"count": 300}):
        assert_same_text(parallel, model, **options)


@case(tp={"tp": 2}, sequence=SEQUENCE)
def static_cache(**layout):
    parallel = installed(model := tiny(), **layout)
    for _ in range(3):
        assert_same_text(parallel, model, cache_implementation="static")


@case(1, one_rank={})
@case(tp={"tp": 2}, ep={"ep": 2}, shared_expert={"name": "qwen2_moe", "tp": 2})
def offload(name="qwen3_moe", **layout):
    """With one expert a layer, a share and all of them, each from a checkpoint that never reaches the device."""
    model, folder = tiny(name), shared_folder()
    equality.on_first_rank(lambda: copy.deepcopy(model).save_pretrained(folder))
    generated, axis = offloading.frozen(model, folder, **layout), next(iter(layout), "tp")
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),), mesh_dim_names=(axis,))
    for share in (None, 0.4, 0.6):
        with offloading.settings(generated, share, device_type=DEVICE):
            parallel = codegen.from_pretrained(folder, generated, mesh).to(DEVICE)
        for key, parameter in parallel.named_parameters():
            is_expert = ".experts." in key
            assert parameter.device.type == ("cpu" if is_expert else DEVICE), key
            assert parameter.is_pinned() == (is_expert and DEVICE == "cuda"), key
        assert offloading.count(offloading.fetches(parallel, tokens())[1])
        assert_same_text(parallel, model)
        assert_same_loss(parallel, model)
    offloading.fetches(parallel, tokens())
    assert not offloading.count(offloading.fetches(parallel, tokens())[1]), "all experts are cached"
    for side in (model, parallel):
        torch.optim.SGD(side.parameters(), lr=0.1).step()
    assert_same_text(parallel, model)
    moved, _ = offloading.offloaded(model, generated, mesh, budget=0)
    assert all(parameter.is_cpu for key, parameter in moved.named_parameters() if ".experts." in key)
    codegen.compile_decode(moved)
    assert_same_text(moved, model)


@case()
def sharded_on_the_host():
    parallel = installed(model := equality.tiny("llama"), tp=2)
    assert_same_outputs(codegen.full_state_dict(parallel), model.state_dict())
    assert_same_loss(parallel.to(DEVICE), model.to(DEVICE))


@case()
def load_save_resume():
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model, folder = tiny(), shared_folder()
    equality.on_first_rank(lambda: copy.deepcopy(model).save_pretrained(folder / "source"))
    dist.barrier()
    parallel = codegen.from_pretrained(folder / "source", *folder_and_mesh(model, tp=2))
    assert_same_loss(parallel, model)
    codegen.save_pretrained(parallel, folder / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "saved").to(DEVICE)
    assert_same_outputs(saved.state_dict(), model.state_dict())
    (optimizer := torch.optim.AdamW(parallel.parameters(), fused=True)).step()
    state = dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(parallel, optimizer), strict=True))
    codegen.save_state(state, folder / "state")
    want = copy.deepcopy(codegen.full_state_dict(parallel))
    optimizer.step()
    checkpoint.load(state, checkpoint_id=folder / "state")
    set_state_dict(parallel, optimizer, **state)
    assert_same_outputs(codegen.full_state_dict(parallel), want)


@case()
def randomness():
    parallel = installed(tiny(attention_dropout=0.2), tp=2).train()
    torch.manual_seed(dist.get_rank())
    parallel.gradient_checkpointing_enable()
    (loss := parallel(tokens(), labels=tokens(), use_cache=False).loss).backward()
    text, seen = parallel.eval().generate(tokens(5), max_new_tokens=6, do_sample=True, max_time=60), [None, None]
    dist.all_gather_object(seen, (loss.item(), text.tolist()))
    assert seen[0] == seen[1]


@case(fp8={}, int8={"scheme": "int8"}, int4={"scheme": "int4"}, experts={"name": "qwen3_moe"})
def quantized(name="llama", scheme="fp8"):
    folder = shared_folder()
    equality.on_first_rank(lambda: quantized_checkpoints.write(equality.tiny(name), folder, scheme))
    parallel = codegen.from_pretrained(
        folder / "quantized", mesh=init_device_mesh(DEVICE, (2,), mesh_dim_names=("tp",))
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "floats").to(DEVICE)
    for key, parameter in parallel.named_parameters():
        model.get_parameter(key).requires_grad_(parameter.requires_grad)
    assert_same_step(parallel, model, input_ids=tokens(), use_cache=False)
    assert_same_text(parallel, model)
    codegen.compile_decode(parallel)
    assert_same_text(parallel, model)


@case()
def stages():
    parallel = installed(model := tiny(tie_word_embeddings=True), pp=2, stages=4)
    assert_same_loss(parallel, model)
    assert_same_text(parallel, model)
    batch = {name: tensor.to(DEVICE) for name, tensor in pipelines.labelled(8, 9, padded=True).items()}
    for schedule in pipelines.SCHEDULES:
        pipelines.assert_same_scheduled_step(codegen.pipeline(parallel, 4, schedule), parallel, model, batch)


@case(4)
def fsdp():
    from torch.distributed.fsdp import fully_shard

    folder, mesh = folder_and_mesh(model := tiny(), dp=2, tp=2)
    codegen.install(parallel := copy.deepcopy(model), folder, mesh)
    for module in (*parallel.model.layers, parallel):
        fully_shard(module, mesh=mesh["dp"])
    assert_same_loss(parallel, model)


@case()
def trainer_and_lora():
    import peft

    parallel, folder = installed(model := tiny(), tp=2), shared_folder()
    parallel = peft.get_peft_model(parallel, peft.LoraConfig(target_modules="all-linear"))
    options = {"max_steps": 3, "save_steps": 2, "learning_rate": 0.01, "report_to": [], "use_cpu": DEVICE == "cpu"}
    data = [{"input_ids": row, "labels": row} for row in tokens().cpu()] * 4
    transformers.Trainer(parallel, transformers.TrainingArguments(folder, **options), train_dataset=data).train()
    parallel.save_pretrained(folder / "adapter")
    loaded = peft.PeftModel.from_pretrained(model, folder / "adapter")
    assert_same_outputs(*(side.eval()(tokens()).logits for side in (parallel, loaded)))


@case(**{str(part): {"part": part} for part in range(8)})
def architectures(part):
    """It passes over those that this transformers cannot run in one process."""
    for config in sorted(CONFIGS.iterdir())[part::8]:
        try:
            (model := tiny(config.name))(input_ids=tokens(12), use_cache=False)
        except Exception:
            print(f"NOTE {config.name} does not run in one process")
            continue
        print(config.name, flush=True)
        assert_same_step(installed(model, tp=2), model, input_ids=tokens(12), use_cache=False)
