"""A frozen and installed model beside the single-process one, on real ranks."""

import copy
import functools
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from folders import CONFIGS
from torch.distributed.device_mesh import init_device_mesh

import codegen
from codegen.harness.comparison import probe_loss, relative_error
from codegen.runtime.collectives.containers import tensors_in
from codegen.runtime.sharding.parameters import full_gradients


@functools.cache
def tp_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",))


def perturbed(model):
    """No zero or one is left to hide a fault."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.08 * torch.randn_like(parameter))
    return model.eval()


def tiny(name, **changes):
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(CONFIGS / name, **changes)
    return perturbed(transformers.AutoModelForCausalLM.from_config(config).float())


def on_first_rank(work):
    failure = [None]
    if dist.get_rank() == 0:
        try:
            work()
        except Exception as error:
            failure = [error]
    dist.broadcast_object_list(failure)
    if failure[0]:
        raise failure[0]


def emit_on_first_rank(model, folder, **options):
    on_first_rank(lambda: codegen.emit(codegen.freeze(model, **options), folder))


def installed(model, folder, shared_memory=None, **options):
    """Returns an installed copy."""
    emit_on_first_rank(model, folder, tp=dist.get_world_size(), **options)
    parallel = copy.deepcopy(model)
    codegen.install(parallel, folder, tp_mesh(), shared_memory=shared_memory)
    return parallel


def share(parallel, model):
    return sum(p.numel() for p in parallel.parameters()) / sum(p.numel() for p in model.parameters())


def assert_same_outputs(got, want):
    got, want = dict(tensors_in(got)), dict(tensors_in(want))
    assert want and got.keys() == want.keys(), f"outputs differ in {got.keys() ^ want.keys()}"
    for name, tensor in want.items():
        assert relative_error(got[name], tensor) <= 3e-4, f"{name} differs"


def assert_same_gradients(parallel, model):
    got = full_gradients(parallel)
    floor = 1e-3 * max(float(p.grad.abs().max()) for p in model.parameters() if p.grad is not None)
    for name, parameter in model.named_parameters():
        assert (got[name] is None) == (parameter.grad is None), f"the gradient of {name} is missing on one side"
        if parameter.grad is not None:
            assert relative_error(got[name], parameter.grad, floor) <= 2e-3, f"the gradient of {name} differs"


def assert_same_step(parallel, model, *args, **kwargs):
    """Every output, and every gradient of a loss that depends on all of them."""
    results = []
    for side in (model, parallel):
        side.zero_grad()
        results.append(side(*args, **kwargs))
        probe_loss(results[-1]).backward()
    assert_same_outputs(results[1], results[0])
    assert_same_gradients(parallel, model)


def tokens(batch, length):
    return torch.randint(2, 250, (batch, length), generator=torch.Generator().manual_seed(length))


def assert_same_generation(parallel, model):
    """Returns False if the single-process model cannot generate either."""
    prompt = tokens(2, 5)
    mask = torch.ones_like(prompt)
    mask[0, :2] = 0
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "output_logits": True}
    generate = {"attention_mask": mask, "return_dict_in_generate": True, **options}
    try:
        want = model.generate(prompt, **generate)
    except (IndexError, ValueError, RuntimeError):
        return False
    got = parallel.generate(prompt, **generate)
    assert_same_outputs((got.sequences, got.logits), (want.sequences, want.logits))
    return True


def check_architecture(name, folder, changes=None, lengths=(12,), **options):
    """Training steps, everything that the model can report, and generation."""
    warnings.simplefilter("ignore")
    model = tiny(name, **(changes or {}))
    parallel = installed(model, folder, **options)
    for length in lengths:
        assert_same_step(parallel, model, input_ids=tokens(2, length), use_cache=False)
    generates = assert_same_generation(parallel, model)
    for side in (model, parallel):
        side.set_attn_implementation("eager")
    flags = ["attentions", "hidden_states"] + ["router_logits"] * hasattr(model.config, "output_router_logits")
    reports = {f"output_{flag}": True for flag in flags}
    assert_same_step(parallel, model, input_ids=tokens(3, 5), use_cache=False, **reports)
    plan = codegen.plan.load(Path(folder) / "plan.json")
    return {"share": share(parallel, model), "generates": generates, "plan": plan}
