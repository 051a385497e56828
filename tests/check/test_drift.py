"""The emit and check commands, on a small model of the user's own."""

import argparse
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import attrs
import pytest
from folders import DATA

from codegen.check.preflight import check_plan, emit_checked
from codegen.cli import check
from codegen.emitter import program
from codegen.emitter.source import describe
from codegen.plan.errors import PlanError, UnsoundPlanError

MODEL = """\
from torch import nn
raise SystemExit("the model must not be imported")

class Block(nn.Module):
    def forward(self, x):
        return self.down(self.up(x).relu())
"""
ENTRY = {
    "params": {"up.weight": {"tp": "S(0)"}, "down.weight": {"tp": "S(1)"}},
    "in_src": {"x": {"tp": "R"}},
    "out_src": {"y": {"tp": "P(sum)"}},
    "out_dst": {"y": {"tp": "R"}},
}
PLAN = Path("my plan.json")
CODE, STORED, MANIFEST = (Path("generated", name) for name in ("parallel.py", "plan.json", "manifest.json"))
SOURCE = Path("drift_model.py")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    SOURCE.write_text(MODEL)
    plan = {
        "mesh_dim_names": ["tp"],
        "parallel_dims": {"tp_size": 2},
        "param_plan": {"block": ENTRY},
        "boundary_classes": {"block": "Block"},
        "source": {"classes": {"Block": attrs.asdict(describe("drift_model", "Block"))}},
    }
    PLAN.write_text(json.dumps(plan))
    emit_checked(PLAN, "generated")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_bytes(path.read_text().replace(old, new).encode())


def kinds():
    return [finding.kind for finding in check_plan(PLAN).findings]


def run_check(*words):
    parser = argparse.ArgumentParser()
    check.add_arguments(parser)
    return check.run(parser.parse_args([str(PLAN), *words]))


DRIFTS = {
    "code": (lambda: edit(CODE, "all_reduce(", "sum_grad("), "hand-edit", "+        outputs"),
    "stored plan": (lambda: edit(STORED, '"tp_size": 2', '"tp_size": 8'), "hand-edit", '"tp_size": 8'),
    "manifest": (lambda: edit(MANIFEST, "{", "<"), "hand-edit", "-<"),
    "no code": (CODE.unlink, "missing-file", ""),
    "no stored plan": (STORED.unlink, "missing-file", ""),
    "no manifest": (MANIFEST.unlink, "missing-file", ""),
    "plan": (lambda: edit(PLAN, '"tp_size": 2', '"tp_size": 4'), "changed-plan", '"tp_size": 4'),
    "body": (lambda: edit(SOURCE, "relu", "tanh"), "changed-source", "fingerprint"),
    "signature": (lambda: edit(SOURCE, "self, x", "self, x, m=None"), "changed-source", "+    def forward(self, x, m"),
}


@pytest.mark.parametrize("name", DRIFTS)
def test_each_drift_has_its_one_cause_and_emit_mends_it(name):
    change, kind, shown = DRIFTS[name]
    change()
    (finding,) = check_plan(PLAN).findings
    assert (finding.kind, finding.fix) == (kind, "python -m codegen emit 'my plan.json' -o generated")
    assert shown in finding.diff
    emit_checked(PLAN, "generated")
    assert kinds() == []


def test_all_causes_come_in_one_run(monkeypatch):
    for name in ("code", "plan", "body"):
        DRIFTS[name][0]()
    Path("generated/extra.py").touch()
    monkeypatch.setattr(program, "HEADER", "# A later release")
    assert kinds() == ["hand-edit", "changed-plan", "changed-source", "changed-generator", "stray-file"]


def test_a_folder_from_another_version_says_so_and_emit_mends_it(monkeypatch):
    monkeypatch.setattr(program, "HEADER", "# Another release")
    (finding,) = check_plan(PLAN).findings
    assert finding.kind == "changed-generator" and "another version of parallel-codegen emitted" in finding.cause
    emit_checked(PLAN, "generated")
    assert kinds() == []


def test_line_ends_comments_and_bytecode_are_no_drift():
    edit(SOURCE, "        return", "        # why\n        return")
    for path in (CODE, STORED, MANIFEST, PLAN, SOURCE):
        edit(path, "\n" if path != PLAN else ", ", "\r\n" if path != PLAN else ",\r\n")
    Path("generated/__pycache__").mkdir()
    assert run_check("--strict") == 0


def test_a_class_that_is_gone_is_a_finding():
    edit(SOURCE, "class Block", "class Renamed")
    assert kinds() == ["changed-source"]
    with pytest.raises(UnsoundPlanError, match="no longer defines Block"):
        emit_checked(PLAN, "generated")


def test_a_fresh_folder_from_an_older_plan_gets_a_note():
    DRIFTS["body"][0]()
    emit_checked(PLAN, "generated")
    report = check_plan(PLAN)
    assert report.passed(strict=True)
    assert [note.kind for note in report.notes] == ["older-plan"]


def test_unreadable_source_is_said_and_the_rest_is_still_checked(capsys):
    DRIFTS["signature"][0]()
    emit_checked(PLAN, "generated")
    SOURCE.unlink()
    assert (run_check(), run_check("--strict")) == (0, 1)
    assert "not checked: drift_model: cannot read the source of Block" in capsys.readouterr().out
    DRIFTS["code"][0]()
    assert kinds() == ["hand-edit"]


def test_an_unsound_plan_is_not_emitted():
    before = CODE.read_text()
    edit(PLAN, '"P(sum)"', '"R"')
    with pytest.raises(UnsoundPlanError, match="block"):
        emit_checked(PLAN, "generated")
    assert CODE.read_text() == before
    assert kinds()[0] != "changed-plan" and kinds()[-1] == "changed-plan"


def test_the_plans_own_folder_is_refused():
    with pytest.raises(PlanError, match="holds the plan itself"):
        emit_checked(PLAN, ".")


def test_json_covers_every_plan_even_after_an_unreadable_one(capsys):
    DRIFTS["code"][0]()
    with pytest.raises(PlanError, match="cannot read absent"):
        run_check("absent", "--json", "--github")
    report = json.loads(capsys.readouterr().out)
    assert [plan["ok"] for plan in (report, *report["plans"])] == [False] * 3
    assert report["plans"][0]["findings"][0]["kind"] == "hand-edit"


def test_annotations_point_at_the_line_and_escape_their_text(capsys, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    DRIFTS["code"][0]()
    line = next(at for at, text in enumerate(CODE.read_text().splitlines(), 1) if "sum_grad(outputs" in text)
    Path("generated/a,b%\n::error::x").touch()
    assert run_check() == 1
    edited, stray = [text for text in capsys.readouterr().out.splitlines() if text.lstrip().startswith("::")]
    assert edited.startswith(f"::error file=generated/parallel.py,line={line},title=codegen check%3A hand-edit::")
    assert stray.startswith("::error file=generated/a%2Cb%25%0A%3A%3Aerror%3A%3Ax,line=1,")


COMMANDS = """
import argparse, sys
from codegen.cli import check, emit
for command in (emit, check):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    assert command.run(parser.parse_args(sys.argv[1:])) == 0
assert not {"torch", "transformers"} & set(sys.modules)
"""


def test_neither_command_imports_torch():
    plan = DATA / "hyperparallel_qwen3_tp2.json"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", COMMANDS, plan, "-o", "qwen"], env=environment, check=True)
    assert "class ParallelQwen3MLP(Qwen3MLP):" in Path("qwen/parallel.py").read_text()


def test_the_fix_for_a_stray_removes_just_that():
    Path("generated/it's; here").touch()
    (finding,) = check_plan(PLAN).findings
    assert shlex.split(finding.fix) == ["rm", "--", "generated/it's; here"]
