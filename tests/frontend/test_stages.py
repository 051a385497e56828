"""The layers, flows and stages that freeze finds."""

import json
from pathlib import Path

import attrs
import pytest
import staged_models as models
from equality import tiny
from folders import CONFIGS

import codegen
from codegen.check.soundness import find_unsound
from codegen.cli import main
from codegen.plan import load, save
from codegen.plan.errors import PlanError
from codegen.plan.records import Stage
from codegen.plan.stages import copied_parameters, layers_of, shares, stage_of_layers, transfers


def frozen(model, example=None, pp=2, **options):
    plan = codegen.freeze(model, pp=pp, example_inputs=example, **options)
    assert find_unsound(plan) == []
    return plan


def members(plan):
    return [list(stage.modules) for stage in plan.stages]


def sent(plan):
    moves = (each for each in transfers(plan) if each.target is not None and not each.flow.on_request)
    return [(each.producer, each.flow.name, each.source, each.target) for each in moves]


@pytest.mark.parametrize(
    ("sizes", "first"),
    [({}, "layers.{0-2}"), ({"vocabulary": 180}, "layers.{0-1}"), ({"head": 90}, "layers.{0-3}")],
    ids=["even", "large embedding", "large head"],
)
def test_the_balance_counts_the_embedding_and_the_head(sizes, first):
    plan = frozen(models.Language(depth=6, **sizes), models.ids())
    assert members(plan)[0] == ["embed", first]
    assert [sum(column) for column in zip(*shares(plan), strict=True)] == pytest.approx([1, 1])


def test_the_user_sets_the_splits():
    assert members(frozen(*models.stack(), splits=["layers.1"])) == [["layers.0"], ["layers.{1-3}"]]
    inside = frozen(*models.stack(), splits=["layers.1.down"])
    assert members(inside) == [["layers.0", "layers.1.up"], ["layers.1.down", "layers.{2-3}"]]
    assert {producer for producer, *_ in sent(inside)} == {"layers.0", "layers.1.up"}  # the first is the residual


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"splits": ["layer.2"]}, "no such layer with weights; did you mean 'layers.2'"),
        ({"splits": ["layers.9"]}, "no such layer"),
        ({"splits": ["layers.1.sideways"]}, "no such layer"),
        ({"splits": [""]}, "no such layer"),
        ({"splits": [2]}, "names of modules"),
        ({"splits": ["layers.0"]}, "the first stage would be empty"),
        ({"splits": ["layers.3", "layers.2", "layers.1"]}, "in the order in which they run"),
        ({"splits": ["layers.1", "layers.1", "layers.2"]}, "must be different layers"),
        ({"splits": ["layers.1", "layers.2"]}, "the splits make 3 stages"),
        ({"splits": ["layers.1"], "stages": 4}, "make 2 stages, not 4"),
        ({"splits": ["layers.1"], "pp": 1}, "need pp above 1"),
        ({"pp": 16}, "at most 8"),
    ],
    ids=str,
)
def test_a_bad_split_is_refused_with_the_reason(options, message):
    with pytest.raises(PlanError, match=message):
        frozen(*models.stack(), **options)


def test_a_tied_weight_is_on_both_of_its_stages():
    assert copied_parameters(frozen(*models.tied())) == {"embed.weight": [0, 1]}
    assert copied_parameters(frozen(models.Language(), models.ids())) == {}


def test_a_parameter_that_code_between_layers_reads_goes_to_that_stage():
    plan = frozen(*models.functional())
    assert {path: layer.uses for path, layer in layers_of(plan).items() if layer.uses} == {
        "embed": ("offset",),
        "layers.3": ("embed.weight",),
    }
    assert copied_parameters(plan) == {"embed.weight": [0, 1]}


def test_a_tensor_that_several_stages_need_is_handed_on():
    moves = sent(frozen(*models.skipping(), pp=4))
    assert [move[2:] for move in moves if move[0] == "layers.0"] == [(0, 1), (1, 2), (2, 3)]


def test_an_encoder_s_output_and_the_position_bias_cross_the_splits():
    plan = frozen(models.t5(), splits=["encoder.block.1", "decoder.block.0", "decoder.block.1"])
    assert [move for move in sent(plan) if move[0].startswith("encoder")] == [
        ("encoder.block.0", "hidden_states", 0, 1),
        ("encoder.block.0", "position_bias", 0, 1),
        ("encoder.final_layer_norm", "key_value_states", 1, 2),
        ("encoder.final_layer_norm", "key_value_states", 2, 3),
    ]
    assert copied_parameters(plan) == {"shared.weight": [0, 1, 3]}


def test_shared_keys_and_values_pass_in_their_mapping():
    types = ["sliding_attention", "full_attention"] * 2
    model = tiny("gemma4_text", num_kv_shared_layers=2, layer_types=types, per_layer_config={}, global_head_dim=16)
    moves = sent(frozen(model, splits=["model.layers.2"]))
    shared = [producer for producer, name, *_ in moves if name.startswith("shared_kv_states")]
    assert shared == ["model.layers.0"] * 2 + ["model.layers.1"] * 2  # keys and values


def test_a_loss_that_is_left_on_an_attribute_is_sent():
    plan = frozen(*models.penalised())
    assert {layer.leaves for layer in plan.source.layers} == {("penalty",)}
    assert [move[0] for move in sent(plan) if move[1] == "penalty"] == ["layers.0", "layers.1"]


def test_a_loss_in_a_global_list_is_refused_with_the_reason():
    try:
        with pytest.raises(PlanError, match=r"layers\.2 puts a tensor .* such as in a global list"):
            frozen(models.Stack((models.Layer, models.Layer, models.ListsLoss, models.Layer)), models.floats())
    finally:
        models.LOSSES.clear()


@pytest.mark.parametrize("factory", [models.reading, models.sharing_a_cache])
def test_no_split_parts_a_layer_from_one_whose_state_it_reads(factory):
    stages = stage_of_layers(frozen(*factory()))
    assert stages["layers.1"] == stages["layers.2"]
    with pytest.raises(PlanError, match=r"layers\.2 reads a tensor of layers\.1 that it is not passed"):
        frozen(*factory(), splits=["layers.2"])


def test_a_loop_sends_back_to_an_earlier_stage():
    assert sent(frozen(*models.looped())) == [("layers.1", "x", 0, 1), ("layers.3", "x", 1, 0)]


def test_an_image_model_is_split_between_its_blocks():
    plan = frozen(models.vit())
    assert members(plan)[0][0] == "vit.embeddings" and members(plan)[1][-1] == "classifier"
    assert [move[1:] for move in sent(plan)] == [("hidden_states", 0, 1)]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def update(*options):
    assert main(["freeze", "--update", "plan.json", *options]) == 0
    return members(load("plan.json"))


def test_an_update_keeps_the_splits_and_the_stages_of_a_rank(project):
    assert main(["freeze", "staged_models:stack", "--pp", "2", "--split", "layers.3"]) == 0
    before = Path("plan.json").read_text()
    assert update() == update("--pp", "2") == [["layers.{0-2}"], ["layers.3"]]
    assert Path("plan.json").read_text() == before
    assert main(["freeze", "--update", "plan.json", "--pp", "4"]) == 2
    assert len(update("--stages", "4")) == len(update()) == 4
    assert len(update("--pp", "4")) == 8
    assert update("--pp", "1") == []


def test_an_update_does_not_drop_stages_that_were_edited(project, capsys):
    plan = codegen.freeze("staged_models:stack", pp=2)
    save(attrs.evolve(plan, stages=(Stage(("layers.0",)), Stage(("layers.{1-3}",)))), "plan.json")
    assert main(["freeze", "--update", "plan.json"]) == 2
    assert "--split" in capsys.readouterr().err
    assert json.loads(Path("plan.json").read_text())["stages"][0] == {"modules": ["layers.0"]}


@pytest.mark.slow
def test_a_transformer_s_head_is_counted():
    plan = frozen(CONFIGS / "gpt2", stages=4)
    assert max(weights for weights, _ in shares(plan)) < 0.35
    assert copied_parameters(plan) == {"transformer.wte.weight": [0, 3]}
