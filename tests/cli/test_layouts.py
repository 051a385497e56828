import json
import shlex
from pathlib import Path
from statistics import median

import attrs
import pytest
import torch
from equality import assert_same_step, tiny, tokens
from torch.distributed.device_mesh import init_device_mesh

import codegen
from benchmarks.layouts import error
from codegen.check.explain import build_report
from codegen.cli import main
from codegen.cli.layouts_report import MEASURED_ERRORS
from codegen.plan import load

RESULTS = Path(__file__).parents[2] / "benchmarks" / "results"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(options, model="layouts:blocks"):
        try:
            status = main(["layouts", model, *options.split()])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_the_plan_is_that_of_the_printed_command_and_explain_shows_its_memory(run):
    status, out, _ = run("--ranks 2 --train --tp 2 --no-sequence-parallel --no-loss-parallel --json -o best.json")
    best, plan = json.loads(out)[0], load("best.json")
    assert status == 0
    assert [best[key] for key in ("dp", "pp", "cp", "ep", "tp", "fits")] == [1, 1, 1, 1, 2, True]
    assert best["step_seconds"] > 0
    assert (build_report(plan).memory, build_report(plan).total_memory) == (best["memory"], best["peak_bytes"])
    assert main(["emit", "best.json"]) == main(["check", "best.json"]) == 0
    assert main(shlex.split(best["freeze"])[3:]) == 0
    assert load("best.json") == attrs.evolve(plan, estimated=None)


def test_the_table_gives_reasons_and_the_mesh(run):
    status, out, _ = run("--ranks 2 --train --dp 2 --hardware a100")
    assert status == 0
    for text in ("the fastest that fits", "estimates", 'init_device_mesh("cuda", (2,), mesh_dim_names=("dp",))'):
        assert text in out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--ranks 0 --train", "whole number"),
        ("--ranks 2", "--train --serve"),
        ("--ranks 2 --train --hardware tpu", "invalid choice"),
        ("--ranks 2 --train --memory nan", "must be a number"),
        ("--ranks 4 --train --tp 3", "--tp 3 does not fit --ranks 4"),
        ("--ranks 4 --train --pp 2 --stages 3", "multiple of --pp"),
        ("--ranks 4 --train --dp 1 --cp 1 --tp 1 --stages 6", "multiple of --pp"),
        ("--ranks 2 --serve --lora 8", "--lora is an option of --train"),
        ("--ranks 2 --train --profile absent.json", "does not exist"),
        ("--ranks 2 --train -o .", "cannot write the plan"),
        ("--ranks 2 --train --bits 8", "give --lora"),
    ],
)
def test_bad_usage_is_one_message(run, options, message):
    status, out, err = run(options)
    assert (status, out, err.count("error:")) == (2, "", 1)
    assert message in err


def test_the_errors_that_it_prints_are_the_measured_ones():
    pairs = json.loads((RESULTS / "layouts.json").read_text())["pairs"]
    runs = json.loads((RESULTS / "layouts_published.json").read_text())["runs"]
    errors = {"memory on CPUs": [error(pair, "bytes") for pair in pairs]}
    for step, trains in (("a training step", True), ("a token", False)):
        errors[f"{step} on CPUs"] = [error(pair, "seconds") for pair in pairs if pair["trains"] == trains]
        errors[f"{step} on GPUs"] = [each["error"] for each in runs if ("--train" in each["options"]) == trains]
    sizes = {name: list(map(abs, values)) for name, values in errors.items()}
    assert {name: (round(median(each), 3), round(max(each), 2)) for name, each in sizes.items()} == MEASURED_ERRORS


@pytest.mark.slow
def test_when_nothing_fits_it_says_what_would_and_writes_nothing(run):
    status, out, err = run("--ranks 1 --serve --memory 0.0003 --json -o best.json")
    assert status == 1
    assert not any(each["fits"] for each in json.loads(out))
    assert "--ranks 2" in err
    assert "--bits 8" in err
    assert not Path("best.json").exists()


@pytest.mark.slow
def test_the_cache_and_the_sequences_that_fit(run):
    config = tiny("llama").config
    config.save_pretrained("model")
    options = "--ranks 1 --serve --tokens 100 --memory 0.01 --json"
    (best,) = json.loads(run(f"{options} --batch 3", "model")[1])
    one_token = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 2
    assert best["memory"]["cache"] == pytest.approx(3 * 100 * one_token, rel=0.02)
    assert run(f"{options} --batch {best['max_sequences']}", "model")[0] == 0
    assert run(f"{options} --batch {round(1.05 * best['max_sequences'])}", "model")[0] == 1


@pytest.mark.slow
def test_the_sequences_that_fit_under_cp_do_not_depend_on_the_batch(run):
    tiny("llama").config.save_pretrained("model")
    options = "--ranks 2 --cp 2 --serve --tokens 512 --memory 1 --json --batch"
    few, many = (json.loads(run(f"{options} {batch}", "model")[1])[0]["max_sequences"] for batch in (1, 64))
    assert few == pytest.approx(many, rel=0.05)


def installs(name, folder, axes):
    model, parallel = tiny(name), tiny(name)
    codegen.install(parallel, folder, init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes)))
    if "dp" in axes:  # where the experts average their gradients over replicas
        torch.testing.assert_close(parallel(ids := tokens(2, 8)).logits, model(ids).logits, atol=1e-4, rtol=1e-4)
    else:
        assert_same_step(parallel, model, input_ids=tokens(2, 8), use_cache=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("mixtral", "--ep 2 --dp 2"), ("mixtral", "--ep 2 --tp 2"), ("llama", "--pp 2"), ("llama", "--cp 2")],
)
def test_the_winner_installs_on_the_printed_mesh(run, ranks, tmp_path, name, options):
    tiny(name).config.save_pretrained("model")
    best = json.loads(run(f"--ranks 2 --train --tokens 32 --no-loss-parallel {options} --json -o p.json", "model")[1])
    ranks(2).run(installs, name, codegen.emit(tmp_path / "p.json"), best[0]["mesh"])
