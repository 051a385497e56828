"""Upgrade day: a plan knows how it was frozen."""

import copy
import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from equality import assert_same_step, emit_on_first_rank, perturbed, tiny, tokens, tp_mesh
from folders import CONFIGS, DATA

import codegen
from codegen.cli import main
from codegen.plan import load, save

OVERRIDE = ["--override", "model.layers.0.mlp=replicate"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    shutil.copytree(CONFIGS / "llama", tmp_path / "model")
    monkeypatch.chdir(tmp_path)


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def test_an_update_repeats_the_freeze_from_any_folder_and_changes_one_thing(monkeypatch):
    assert main(["freeze", "model", "--tp", "2", "--loss-parallel", *OVERRIDE, "-o", "plans/plan.json"]) == 0
    assert main(["freeze", "model", "--tp", "4", *OVERRIDE, "-o", "plans/wanted.json"]) == 0
    monkeypatch.chdir("plans")
    before = Path("plan.json").read_text()
    assert main(["freeze", "--update", "plan.json"]) == 0
    assert Path("plan.json").read_text() == before
    assert load("plan.json").frozen_with.versions["torch"] == torch.__version__.partition("+")[0]
    assert main(["freeze", "--update", "plan.json", "--tp", "4", "--no-loss-parallel"]) == 0
    assert Path("plan.json").read_text() == Path("wanted.json").read_text()


def test_check_notices_a_changed_config_and_its_advice_mends_that(capsys):
    assert main(["freeze", "model", "--tp", "2", "-o", "my plan.json"]) == main(["emit", "my plan.json"]) == 0
    edit("model/config.json", transformers_version="9.0")
    assert main(["check", "my plan.json"]) == 0
    edit("model/config.json", intermediate_size=97)
    capsys.readouterr()
    assert main(["check", "--json", "my plan.json"]) == 1
    (finding,) = json.loads(capsys.readouterr().out)["plans"][0]["findings"]
    assert finding["kind"] == "changed-config" and "intermediate_size" in finding["cause"]
    assert [main(shlex.split(command)[3:]) for command in finding["fix"].split("&&")] == [0, 0]
    assert main(["check", "my plan.json"]) == 0


def test_an_update_keeps_the_examples_of_a_live_model_and_drops_no_edit(capsys):
    model = tiny("llama", num_hidden_layers=1)
    save(
        codegen.freeze(model, tp=2, example_inputs={"input_ids": tokens(1, 9)}, more_examples=[tokens(3, 2)]), "a.json"
    )
    before = Path("a.json").read_text()
    assert main(["freeze", "--update", "a.json"]) == 0
    again = load("a.json")
    assert again.param_plan == load(json.loads(before)).param_plan and again.source.inputs["input_ids"].shape == (1, 9)
    assert again.frozen_with.more_examples[0].inputs["0"].shape == (3, 2)

    edit("a.json", param_plan={key: it for key, it in json.loads(before)["param_plan"].items() if "mlp" not in key})
    edited = Path("a.json").read_text()
    assert main(["freeze", "--update", "a.json"]) == 2 and "-o" in capsys.readouterr().err
    assert main(["freeze", "--update", "a.json", "-o", "b.json"]) == 0 and Path("a.json").read_text() == edited


def test_a_released_plan_can_be_updated():
    shutil.copy(DATA / "released/12cc51d/generated/llama_tp/plan.json", "plan.json")
    before = load("plan.json")
    assert main(["freeze", "--update", "plan.json"]) == 0
    assert load("plan.json").source.shapes == before.source.shapes


def test_the_class_can_be_chosen_and_is_printed(capsys):
    assert main(["freeze", "model", "--tp", "2", "--class", "AutoModelForTokenClassification"]) == 0
    assert main(["freeze", "--update", "plan.json", "--tp", "3"]) == 0
    assert capsys.readouterr().out.count("for LlamaForTokenClassification") == 2
    for name, problem in [("LlamaForCasualLM", "did you mean 'LlamaForCausalLM'"), ("BertModel", "takes a BertConfig")]:
        assert main(["freeze", "model", "--class", name]) == 2 and problem in capsys.readouterr().err


def test_version(capsys):
    with pytest.raises(SystemExit) as end:
        main(["--version"])
    assert end.value.code == 0 and capsys.readouterr().out == f"parallel-codegen {codegen.__version__}\n"


def _labels(folder, name):
    import transformers

    def classifier(labels, **changes):
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(CONFIGS / name, num_labels=labels, pad_token_id=0, **changes)
        return perturbed(transformers.AutoModelForSequenceClassification.from_config(config))

    emit_on_first_rank(classifier(2), folder, tp=2)
    for labels in (1, 7, 300):
        model = classifier(labels)
        codegen.install(parallel := copy.deepcopy(model), folder, tp_mesh())
        assert_same_step(parallel, model, input_ids=tokens(2, 7), use_cache=False)
    with pytest.raises(codegen.InstallError, match=r"freeze --update plan\.json"):
        codegen.install(classifier(7, intermediate_size=97), folder, tp_mesh())


@pytest.mark.parametrize("name", ["llama", "roberta"])
def test_one_plan_serves_any_number_of_labels(ranks, tmp_path, name):
    ranks(2).run(_labels, tmp_path / "generated", name)
