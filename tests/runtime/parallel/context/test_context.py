"""Context parallelism from freeze to gradients."""

import copy
import functools
import json
import re
import warnings

import pytest
import torch
from compiled import assert_compiles, language_step
from context_models import NOT_SHARDED, Routed, gpt_with
from context_parallel import check_architecture, installed, mesh_of, padded, wrappers
from equality import assert_same_gradients, assert_same_outputs, assert_same_step, perturbed, tiny, tokens
from torch.utils._python_dispatch import TorchDispatchMode

import codegen
from codegen.check.soundness import find_unsound
from codegen.plan import files
from codegen.plan.context import KINDS
from codegen.plan.errors import InstallError, PlanError

TWO = {"num_hidden_layers": 2}
BY_LENGTH = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
SHARDED = {
    "mistral": ({**TWO, "sliding_window": 4}, "ring"),
    "gemma2": ({"attn_logit_softcapping": 0.5}, "ulysses"),
    "gpt_oss": ({}, "all_gather"),
    "falcon": ({**TWO, "alibi": True, "attn_implementation": "eager"}, "ulysses"),
    "minicpm3": (TWO, "ring"),
    "mixtral": (TWO, "all_gather"),
    "llama": ({**TWO, "max_position_embeddings": 8, "rope_parameters": BY_LENGTH}, "all_gather"),
}


@pytest.mark.parametrize("name", SHARDED)
def test_every_attention_is_sharded_and_right(ranks, tmp_path, name):
    changes, kind = SHARDED[name]
    plan = ranks(2).run(functools.partial(check_architecture, name, tmp_path, changes, cp_attention=kind))[0]
    assert list(wrappers(plan).values()) == [kind] * plan.source.structure["num_hidden_layers"]
    assert not plan.replicated


@pytest.mark.parametrize(("name", "mixer"), [("lfm2", "conv"), ("bloom", "self_attention")])
def test_other_mixers_get_the_full_sequence(ranks, tmp_path, name, mixer):
    changes = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]} if name == "lfm2" else {"n_layer": 2}
    plan = ranks(3).run(check_architecture, name, tmp_path, changes)[0]
    assert any(path.endswith(mixer) and "full sequence" in why for path, why in plan.replicated.items())


def plain_parts(folder):
    reasons = {}
    for name, make in {"routed": lambda: Routed(30), **{name: make for name, (make, _) in NOT_SHARDED.items()}}.items():
        torch.manual_seed(0)
        model = perturbed(gpt_with(make()))
        assert_same_step(installed(model, folder / name), model, tokens(3, 29))
        plan = codegen.plan.load(folder / name / "plan.json")
        assert [*wrappers(plan)] == [f"h.{layer}.attn" for layer in range(3)], name
        reasons[name] = plan.replicated
    return reasons


def test_what_a_shard_would_get_wrong_is_gathered(ranks, tmp_path):
    reasons = ranks(2).run(plain_parts, tmp_path)[0]
    assert not reasons.pop("routed")
    for name, found in reasons.items():
        ((path, reason),) = found.items()
        assert path.startswith("h.1.mlp") and re.search(NOT_SHARDED[name][1], reason), name


def lengths_and_labels(folder):
    model = tiny("llama", **TWO)
    parallel = installed(model, folder)
    for length in (1, 2, 6, 7, 9, 18, 20):
        assert_same_step(parallel, model, input_ids=tokens(2, length))
    documents = torch.cat([torch.arange(5), torch.arange(11), torch.arange(3)])[None]
    assert_same_step(parallel, model, input_ids=tokens(2, 19), position_ids=documents, use_cache=False)
    labels = torch.full((2, 19), -100)
    labels[0, 8:11] = 7  # all in the last rank's shard
    assert_same_step(parallel, model, input_ids=tokens(2, 19), labels=labels)
    assert_same_step(parallel, model, input_ids=tokens(2, 19), labels=labels, num_items_in_batch=11)
    bias = torch.randn(2, 4, 19, 19, requires_grad=True)
    got, want = (side(tokens(2, 19), attention_mask=bias).logits.square().sum() for side in (parallel, model))
    assert_same_outputs(torch.autograd.grad(got, bias), torch.autograd.grad(want, bias))

    # A long step after a past is sharded too.
    with torch.no_grad():
        results = []
        for side in (model, parallel):
            cache = side(tokens(2, 9), use_cache=True).past_key_values
            results.append(side(tokens(2, 8), past_key_values=cache).logits)
    assert_same_outputs(*results)

    with torch.autocast("cpu"):
        got, want = (side(tokens(2, 19), labels=labels).loss for side in (parallel, model))
    got.backward()
    assert torch.isclose(got, want, rtol=2e-2)
    assert_same_step(copy.deepcopy(parallel), model, input_ids=tokens(2, 19))
    del parallel.model.layers[0]
    with pytest.raises(codegen.InstallError, match=r"model\.layers\.0 was replaced"):
        parallel(tokens(2, 19))


def test_any_length_and_any_labels(ranks, tmp_path):
    ranks(3).run(lengths_and_labels, tmp_path)


def checkpointed(folder):
    model = tiny("llama", num_hidden_layers=3).train()
    parallel = installed(model, folder, cp_attention="ring")
    for reentrant in (False, True):
        parallel.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for side in (model, parallel):
            side.zero_grad()
            batches = [tokens(2, length) for length in (12, 11, 4, 8)]
            sum(side(batch, labels=batch, use_cache=False).loss for batch in batches).backward()
        assert_same_gradients(parallel, model)


def checkpointed_around_a_look(folder):
    model = tiny("llama", **TWO, attn_implementation="eager").train()
    parallel = installed(model, folder)
    for side in (model, parallel):
        side.gradient_checkpointing_enable({"use_reentrant": False})
        loss = side(tokens(2, 13), labels=tokens(2, 13)).loss
        with torch.no_grad():
            side(tokens(1, 9), output_attentions=True)
        loss.backward()
    assert_same_gradients(parallel, model)


def test_asking_for_attentions_does_not_change_what_is_recomputed(ranks, tmp_path):
    ranks(2).run(checkpointed_around_a_look, tmp_path)


def test_checkpointing_recomputes_forwards_of_several_lengths(ranks, tmp_path):
    ranks(2).run(checkpointed, tmp_path)


class Largest(TorchDispatchMode):
    """The side of the largest square that fits any matrix."""

    side = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dim() > 1:
            self.side = max(self.side, min(result.shape[-2:]))
        return result


def footprints(folder):
    def saved_bytes(side):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() * (not tensor.is_leaf)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), Largest() as largest:
            side.model(tokens(1, 600), use_cache=False).last_hidden_state.sum().backward()
        return sum(storages.values()), largest.side

    model = tiny("llama")
    full, _ = saved_bytes(model)
    found = (saved_bytes(installed(model, folder / kind, cp_attention=kind)) for kind in KINDS)
    return [(saved / full, largest) for saved, largest in found]


def test_a_rank_keeps_its_share_and_builds_no_square_mask(ranks, tmp_path):
    for share, largest in ranks(3).run(footprints, tmp_path)[0]:
        # Above a third: the final norm runs on all tokens, and Ulysses gives 2 KV heads to 3 ranks.
        assert share < 0.45 and largest < 600 / 3


def composed(name, folder, options):
    if not options.get("loss_parallel"):
        return check_architecture(name, folder, TWO, **options)
    model = tiny(name, **TWO).train()
    parallel = installed(model, folder, **options)
    parallel.gradient_checkpointing_enable()
    losses = [side(**padded(2, 13), labels=tokens(2, 13)).loss for side in (parallel, model)]
    assert_same_outputs(*losses)
    sum(losses).backward()
    assert_same_gradients(parallel, model)
    return codegen.plan.load(folder / "plan.json")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mixtral", {"tp": 2, "sequence_parallel": True, "cp_attention": "ulysses"}),
        ("qwen3", {"tp": 2, "sequence_parallel": True, "loss_parallel": True}),
        ("mixtral", {"ep": 2}),
    ],
)
def test_it_composes_with_the_other_axes(ranks, tmp_path, name, options):
    assert len(wrappers(ranks(4).run(composed, name, tmp_path, options)[0])) == 2


@functools.cache
def llama_plan():
    return files.dumps(codegen.freeze(tiny("llama", **TWO), cp=2))


def edited(change):
    content = json.loads(llama_plan())
    change(content)
    return files._from_json(content)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda plan: plan["injections"].clear(), "has no wrapper"),
        (lambda plan: plan["injections"][0].update(inner_wrapper={"_target_": "mine.timed"}), "has no wrapper"),
        (lambda plan: plan["injections"][0]["inner_wrapper"].update(decode_merg="tree"), "'decode_merge'"),
        (
            lambda plan: plan["param_plan"]["model.layers.1"]["out_dst"]["output"].update(cp="S(1)"),
            "only to and from R",
        ),
        (lambda plan: plan["param_plan"]["model.layers.1"]["in_src"]["hidden_states"].update(cp="R"), "but in_src of"),
    ],
)
def test_an_unsound_edit_is_found(change, cause):
    assert not find_unsound(edited(lambda plan: None))
    assert any(cause in finding.cause for finding in find_unsound(edited(change)))


def unshard_positions(plan):
    for entry in plan["param_plan"].values():
        entry["in_src"].pop("position_embeddings"), entry["in_dst"].pop("position_embeddings")
    plan["dataflow"] = []


def install_edited(folder):
    warnings.simplefilter("ignore")
    report = codegen.install(tiny("llama", **TWO), folder / "right", mesh_of(("cp", 2)))
    assert "a dry run equalled" in str(report) and "ring attention" in str(report)
    with pytest.raises(InstallError, match="in a dry run"):
        codegen.install(tiny("llama", **TWO), folder / "wrong", mesh_of(("cp", 2)))


def test_an_edited_plan_has_a_dry_run(ranks, tmp_path):
    ring = edited(lambda plan: plan["injections"][0]["inner_wrapper"].update(_target_="ring_attention"))
    codegen.emit(ring, tmp_path / "right")
    codegen.emit(edited(unshard_positions), tmp_path / "wrong")
    assert "K and V go round the cp ranks" in (tmp_path / "right" / "parallel.py").read_text()
    ranks(2).run(install_edited, tmp_path)


@pytest.mark.parametrize(("cp", "heads", "kind"), [(2, 2, "all_gather"), (4, 4, "ulysses"), (8, 2, "ring")])
def test_freeze_chooses_an_exchange(cp, heads, kind):
    plan = codegen.freeze(tiny("llama", num_hidden_layers=1, num_key_value_heads=heads), cp=cp)
    assert list(wrappers(plan).values()) == [kind]


def test_an_override_gives_a_module_the_full_sequence():
    plan = codegen.freeze(tiny("llama", **TWO), cp=2, overrides={"model.layers.0.self_attn": "replicate"})
    assert list(wrappers(plan)) == ["model.layers.1.self_attn"] and not find_unsound(plan)
    assert "an override" in plan.replicated["model.layers.0.self_attn"]


def test_an_unknown_exchange_is_refused():
    with pytest.raises(PlanError, match="cp_attention must be one of all_gather, ulysses, ring"):
        codegen.freeze(tiny("llama", **TWO), cp=2, cp_attention="rings")


def selectively_checkpointed(folder, name, options):
    from torch.utils.checkpoint import create_selective_checkpoint_contexts

    model = tiny(name, **TWO).train()
    parallel, aten = installed(model, folder, **options), torch.ops.aten
    for kept in ([aten.mm.default], [aten.mm.default, aten.bmm.default, aten.baddbmm.default, aten.cat.default]):
        contexts = functools.partial(create_selective_checkpoint_contexts, kept)
        parallel.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
        for side in (model, parallel):
            side.zero_grad()
            sum(side(batch, labels=batch).loss for batch in (tokens(2, 13), tokens(1, 8))).backward()
        assert_same_gradients(parallel, model)


@pytest.mark.parametrize(
    ("size", "name", "options"),
    [
        (2, "llama", {"cp_attention": "ring"}),
        (2, "gemma2", {"cp_attention": "ulysses"}),
        (4, "llama", {"tp": 2, "sequence_parallel": True}),
    ],
)
def test_selective_activation_checkpointing(ranks, tmp_path, size, name, options):
    ranks(size).run(selectively_checkpointed, tmp_path, name, options)


def compiles(kind, backend, folder):
    model = tiny("mistral", num_hidden_layers=2, sliding_window=5)
    assert_compiles(installed(model, folder, cp_attention=kind), model, language_step, backend, lengths=(13,))


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        ("ring", "aot_eager"),
        *(pytest.param(kind, "inductor", marks=pytest.mark.slow) for kind in ("ulysses", "all_gather")),
    ],
)
def test_a_full_graph_equals_one_process(ranks, kind, backend, tmp_path):
    ranks(2).run(compiles, kind, backend, tmp_path)
