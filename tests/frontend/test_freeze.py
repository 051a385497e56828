import collections
import copy
import dataclasses
import json
import subprocess
import sys

import attrs
import pytest
import torch
from equality import assert_same_step, installed, perturbed, share, tiny, tokens
from folders import CONFIGS, HELPERS, ROOT
from plain_models import BETWEEN, Convolutions, Gpt, Nosy, Pair
from torch import nn

import codegen
from codegen.cli import main
from codegen.plan.files import dumps

SPLIT = ("learned scale", "gate from the input", "per-head softmax", "scaled by in_features")


def placements(plan):
    entries = plan.param_plan.items()
    return {f"{key}.{name}".lstrip("."): str(layout["tp"]) for key, e in entries for name, layout in e.params.items()}


def _pair(between, folder):
    torch.manual_seed(0)
    model, x = perturbed(Pair(between)), torch.randn(2, 5, 6)
    parallel = installed(model, folder, example_inputs=x)
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    for side, given in zip((model, parallel), inputs, strict=True):
        side(given).square().sum().backward()
    torch.testing.assert_close(inputs[1].grad, inputs[0].grad)
    assert_same_step(parallel, model, x)


@pytest.mark.parametrize("between", BETWEEN)
def test_code_between_two_matmuls_is_split_only_where_that_is_safe(between, ranks, tmp_path):
    ranks(2).run(_pair, between, tmp_path / "generated")
    plan = codegen.plan.load(tmp_path / "generated" / "plan.json")
    reduces_by_row = placements(plan).get("down.weight", "")[:3] in ("S(1", "C(1")
    assert reduces_by_row == (between in SPLIT)
    assert bool(plan.replicated) == (between not in SPLIT)


def _plain(folder):
    torch.manual_seed(0)
    gpt, convolutions, signal = perturbed(Gpt()), perturbed(Convolutions()), torch.randn(2, 3, 9)
    parallel = installed(gpt, folder / "gpt")
    ids = tokens(3, 7)
    ids[0, 0] = 200  # the padding row gets no gradient from the lookup
    assert_same_step(parallel, gpt, ids, targets=tokens(3, 7).flip(1))
    with pytest.raises(IndexError):
        parallel(torch.tensor([[251]]))
    sharded = installed(convolutions, folder / "convolutions", example_inputs=(signal,))
    assert_same_step(sharded, convolutions, signal)
    return share(parallel, gpt), share(sharded, convolutions)


@pytest.mark.parametrize("size", [2, 3])
def test_plain_modules_equal_one_process(size, ranks, tmp_path):
    assert max(max(shares) for shares in ranks(size).run(_plain, tmp_path)) < 1 / size + 0.12


def _nosy(folder):
    torch.manual_seed(0)
    model = perturbed(Nosy())
    parallel = installed(model, folder, sequence_parallel=True)
    assert_same_step(parallel, model, tokens(2, 6))
    with pytest.raises(RuntimeError, match="one was skipped"):
        parallel(tokens(2, 6), layers=2)


def test_sizes_read_from_outside_stay_true_and_a_skipped_layer_is_loud(ranks, tmp_path):
    ranks(2).run(_nosy, tmp_path / "generated")


def _encoder(folder):
    torch.manual_seed(0)
    model, x = perturbed(nn.TransformerEncoderLayer(8, 2, 13, batch_first=True)), torch.randn(2, 5, 8)
    parallel = installed(model, folder, example_inputs=x)
    assert_same_step(parallel, model, x)
    with torch.no_grad():  # where torch has a fused path that reads the weights directly
        torch.testing.assert_close(parallel(x), model(x))


def test_torchs_own_encoder_layer(ranks, tmp_path):
    ranks(2).run(_encoder, tmp_path / "generated")


@dataclasses.dataclass
class Extras:
    gate: torch.Tensor


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 8), nn.Linear(8, 6)

    def forward(self, x, extras):
        gate = extras.gate if isinstance(extras, Extras) else extras["gate"]
        return self.down(self.up(x).tanh() * gate)


@pytest.mark.parametrize("container", [dict, collections.UserDict, Extras])
def test_only_a_plain_container_counts_as_an_argument(container):
    """The others may be caches, which must not be copied. So the gate's gradient cannot be summed at the boundary."""
    inputs = torch.randn(2, 5, 6), container(gate=torch.randn(2, 5, 1))
    plan = codegen.freeze(Gated(), tp=2, example_inputs=inputs)
    assert placements(plan)["down.weight"] == ("S(1)" if container is dict else "S(0)")


def test_renaming_every_module_leaves_the_plan_as_it_is():
    model = tiny("phi3")
    renamed = copy.deepcopy(model)
    for module in renamed.modules():
        if not isinstance(module, nn.ModuleList):
            children = dict(module._modules)
            module._modules.clear()
            for name, child in children.items():
                module._modules[name[::-1]] = child
                vars(module)[name] = child  # the forward still finds it, but no path shows the old name

    def restored(path):
        *modules, parameter = path.split(".")
        return ".".join([*(name[::-1] for name in modules), parameter])

    original = placements(codegen.freeze(model, tp=2))
    assert original["model.layers.*.mlp.gate_up_proj.weight"] == "SS(0,2)"
    assert original["model.layers.*.self_attn.qkv_proj.weight"] == "C(0,0:32+64:80+96:112|32:64+80:96+112:128)"
    assert {restored(path): value for path, value in placements(codegen.freeze(renamed, tp=2)).items()} == original


def test_freeze_leaves_the_model_and_the_random_state_alone():
    model = tiny("qwen3").train()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    codegen.freeze(model, tp=2)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.training and model.config._attn_implementation == "sdpa"
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_plan_does_not_depend_on_weights_device_or_attention_kernel():
    from_config = codegen.freeze(CONFIGS / "qwen2", tp=2)
    model = tiny("qwen2")
    model.set_attn_implementation("eager")
    plans = [dumps(attrs.evolve(plan, frozen_with=None)) for plan in (codegen.freeze(model, tp=2), from_config)]
    assert plans[0] == plans[1] and str(CONFIGS) not in plans[0]


def test_no_head_is_split_and_kv_heads_are_copied():
    model = tiny("llama", num_attention_heads=9, num_key_value_heads=3, hidden_size=72, head_dim=8)
    entry = codegen.freeze(model, tp=4).param_plan["model.layers.*.self_attn"]
    assert str(entry.params["q_proj.weight"]["tp"]) == "C(0,0:16|16:24|24:48|48:72)"
    assert str(entry.params["k_proj.weight"]["tp"]) == "C(0,0:8|0:8|8:16|16:24)"
    assert entry.tp_local_attrs == {"num_key_value_groups": (2, 1, 3, 3)}


def test_too_few_heads_is_given_as_the_reason():
    plan = codegen.freeze(CONFIGS / "llama", tp=8)
    assert "too few heads" in plan.replicated["model.layers.*.self_attn.q_proj"]


def test_an_override_replicates_one_block():
    plan = codegen.freeze(Gpt(), tp=2, overrides={"h.1.mlp": "replicate"})
    assert {"h.{0,2}.mlp.0.weight", "h.{0,2}.mlp.2.weight"} == {
        k for k in placements(plan) if "mlp" in k and "weight" in k
    }
    assert "override" in plan.replicated["h.1.mlp.{0,2}"]


def test_an_override_is_checked_like_the_rest():
    with pytest.raises(codegen.UnsoundPlanError, match="unreduced-partial"):
        codegen.freeze(Gpt(), tp=2, overrides={"h.*.mlp": {"out_dst": {"output": {"tp": "P(sum)"}}}})
    with pytest.raises(codegen.PlanError, match=r"did you mean 'h\.\*\.mlp'"):
        codegen.freeze(Gpt(), tp=2, overrides={"h.*.mpl": "replicate"})
    with pytest.raises(codegen.PlanError, match="did you mean 'out_dst'"):
        codegen.freeze(Gpt(), tp=2, overrides={"h.*.mlp": {"out_dts": {}}})


def test_the_command_line_takes_a_factory_and_overrides(tmp_path):
    wrapper = json.dumps({"inner_wrapper": {"_target_": "mine.timed", "label": "mlp"}})
    arguments = ["--override", "wte=replicate", "--override", f"h.0.mlp={wrapper}", "-o", str(tmp_path / "plan.json")]
    assert main(["freeze", "plain_models:gpt", "--tp", "2", *arguments]) == 0
    plan = codegen.plan.load(tmp_path / "plan.json")
    assert plan.source.factory == "plain_models:gpt" and "wte" not in plan.param_plan
    assert plan.injections[0].inner_wrapper.keywords == {"label": "mlp"}
    assert main(["emit", str(tmp_path / "plan.json")]) == main(["check", str(tmp_path / "plan.json")]) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./nowhere", "--tp", "2"], "not a folder with a config.json"),
        (["plain_models:missing", "--tp", "2"], "cannot build a model"),
        (["plain_models:gpt", "--tp", "0"], "tp_size must be from 1"),
        (["plain_models:gpt", "--cp", "2", "--cp-attention", "spiral"], "spiral"),
    ],
)
def test_a_mistake_gets_one_message(arguments, message, capsys, tmp_path):
    assert main(["freeze", *arguments, "-o", str(tmp_path / "plan.json")]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_model_that_shows_no_inputs_asks_for_them():
    with pytest.raises(codegen.PlanError, match="pass example_inputs"):
        codegen.freeze(Convolutions(), tp=2)


def test_freeze_needs_no_transformers():
    program = (
        "import sys; sys.modules['transformers'] = None\n"
        "import codegen, plain_models\n"
        "print(len(codegen.freeze(plain_models.Gpt(), tp=2).param_plan))"
    )
    path = f"import sys; sys.path[:0] = {[str(HELPERS), str(ROOT)]!r}\n"
    run = subprocess.run([sys.executable, "-c", path + program], capture_output=True, text=True, check=True)
    assert int(run.stdout) >= 4
