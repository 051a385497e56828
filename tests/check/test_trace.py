import json

import pytest
import torch
from folders import CONFIGS
from torch.distributed.device_mesh import init_device_mesh

import codegen
from codegen.check.trace import trace
from codegen.cli import main
from codegen.harness.models import build_named
from codegen.plan import save


def real_logs(config, folder):
    torch.manual_seed(0)
    model = build_named(config).model.eval()
    codegen.install(model, folder, init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)))
    tokens = torch.randint(2, 100, (3, 5))
    with codegen.record(model) as training:
        model(tokens).logits.sum().backward()
    with torch.no_grad():
        cache = model(tokens, use_cache=True).past_key_values
        with codegen.record(model) as decode:
            model(tokens[:, :1], past_key_values=cache)
    return training, decode


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3", {"num_attention_heads": 6, "num_key_value_heads": 3, "vocab_size": 257}),
        ("olmo2", {}),
        ("mixtral", {}),
    ],
    ids=["uneven heads", "generic boundary", "experts"],
)
def test_the_trace_equals_a_real_run(ranks, tmp_path, name, changes):
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((CONFIGS / name / "config.json").read_text()) | changes)
    )
    plan = codegen.freeze(tmp_path, tp=2)
    logs = ranks(2).run(real_logs, str(tmp_path), codegen.emit(plan, tmp_path / "generated"))
    for decode in (False, True):
        real = [op for log in logs for op in log[decode]]
        assert {op.rank for op in real} == {0, 1}
        assert trace(plan, decode=decode, batch=3, tokens=5).ops == real


@pytest.fixture(scope="module")
def plan_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("trace") / "plan.json"
    save(codegen.freeze(CONFIGS / "llama", tp=2), path)
    return str(path)


def test_json_lists_records(plan_file, capsys):
    assert main(["trace", plan_file, "--decode", "--batch", "1", "--json"]) == 0
    record = {"rank": 1, "boundary": "model.layers.3.mlp", "kind": "comm", "name": "all_reduce", "round": 0}
    assert record | {"bytes": 64 * 4} in json.loads(capsys.readouterr().out)


def test_the_table_folds_equal_layers(plan_file, capsys):
    assert main(["trace", plan_file, "--batch", "1", "--tokens", "8"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if ".mlp" in line]
    assert rows == [["model.layers.{0-3}.mlp", "comm", "all_reduce", turn, "4", "2,048"] for turn in "01"]


def test_a_bad_size_gets_one_message(plan_file, capsys):
    assert main(["trace", plan_file, "--tokens", "0"]) == 2
    assert capsys.readouterr().err.startswith("error: --tokens must be from 1")
