"""Spelling plans by hand, and comparing an installed model with the one that it was copied from."""

import copy
import functools
import json

import torch
import torch.distributed as dist
from folders import DATA
from torch.distributed.device_mesh import DeviceMesh

import codegen
from codegen.harness.comparison import probe_loss
from codegen.runtime.collectives.containers import tensors_in
from codegen.runtime.sharding.parameters import full_gradients

P = "P(sum)"


def layout(placement):
    return placement if isinstance(placement, dict) else {"tp": placement}


def entry(params=None, ins=None, outs=None, **more):
    """`ins` and `outs` map a name to its (source, target); a placement without an axis is on tp."""
    sides = {
        f"{side}_{end}": {name: layout(pair[at]) for name, pair in (ports or {}).items()}
        for side, ports in (("in", ins), ("out", outs))
        for at, end in enumerate(("src", "dst"))
    }
    return {"params": {n: layout(p) for n, p in (params or {}).items()}, **sides, "out_names": [*(outs or ())], **more}


def plan(entries, injections=(), module="hand_written_models", **sizes):
    """`entries` maps a path to its class name and entry."""
    sizes = sizes or {"tp": 2}
    return {
        "mesh_dim_names": [*sizes],
        "parallel_dims": {f"{axis}_size": size for axis, size in sizes.items()},
        "param_plan": {path: pair[1] for path, pair in entries.items()},
        "boundary_classes": {path: pair[0] for path, pair in entries.items()},
        "injections": [*injections],
        "source": {"module_name": module},
    }


def emitted(data, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "plan.json").write_text(json.dumps(data))
    return codegen.emit(folder / "plan.json")


@functools.cache
def mesh_of(order=None, **sizes):
    members = torch.tensor(order or range(dist.get_world_size()))
    sizes = sizes or {"tp": len(members)}
    return DeviceMesh("cpu", members.view(*sizes.values()), mesh_dim_names=tuple(sizes))


def seeded(build, *args, **kwargs):
    torch.manual_seed(0)
    return build(*args, **kwargs)


def causal_lm(name, noise=0.05, **changes):
    import transformers

    config = transformers.AutoConfig.from_pretrained(DATA / "configs" / name, **changes)
    model = seeded(transformers.AutoModelForCausalLM.from_config, config, attn_implementation="eager").eval()
    return shaken(model, noise)


def shaken(model, noise=0.05):
    generator = torch.Generator().manual_seed(7)
    for parameter in model.parameters():
        parameter.data += noise * torch.randn(parameter.shape, generator=generator)
    return model


def floats(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def tokens():
    return torch.randint(256, (3, 5), generator=torch.Generator().manual_seed(1))


def step(model, *args, **kwargs):
    """The outputs and all gradients of one forward and backward, by name."""
    args, kwargs = copy.deepcopy((args, kwargs))
    result = model(*args, **kwargs)
    probe_loss(result).backward()
    inputs = {f"{name}.grad": t.grad for name, t in tensors_in([args, kwargs], "input") if t.requires_grad}
    gradients = {f"{name}.grad": gradient for name, gradient in full_gradients(model).items()}
    return type(result), dict(tensors_in(result)) | inputs | gradients


def assert_same_step(model, full, *args, **kwargs):
    (kind, got), (wanted_kind, wanted) = step(model, *args, **kwargs), step(full, *args, **kwargs)
    assert (kind, got.keys()) == (wanted_kind, wanted.keys())
    for name, want in wanted.items():
        tolerance = 1e-5 + 1e-4 * float(want.detach().abs().max()) if want is not None else 0
        torch.testing.assert_close(got[name], want, rtol=0, atol=tolerance, msg=lambda text, n=name: f"{n}: {text}")


def installed(full, folder, mesh=None, **options):
    model = copy.deepcopy(full)
    return model, codegen.install(model, folder, mesh_of() if mesh is None else mesh, **options)


def refusal(model, folder, mesh=None):
    """The message of an install that must fail and leave the model as it was."""

    def state():
        modules = [(type(m), sorted(vars(m)), len(m._forward_pre_hooks)) for m in model.modules()]
        return modules, [(id(p), p.tolist()) for p in model.parameters()]

    before = state()
    try:
        codegen.install(model, folder, mesh_of() if mesh is None else mesh)
    except codegen.InstallError as error:
        assert state() == before
        return str(error)
    raise AssertionError("it was installed")
