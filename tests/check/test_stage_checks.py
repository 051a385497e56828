"""`check` on plans with stages."""

import copy
import functools
import json
import sys
import time
from pathlib import Path

import pytest
import staged_models

import codegen
from codegen.check.preflight import check_plan
from codegen.check.soundness import find_unsound
from codegen.plan import files, load, save
from codegen.plan.errors import PlanError

HUGE = "layers.{0-999999999}"


@functools.cache
def _frozen():
    return json.loads(files.dumps(codegen.freeze("staged_models:reading", pp=2, splits=["layers.1"])))


def edited(stages=None, pp=2, **source):
    plan = copy.deepcopy(_frozen())
    plan["parallel_dims"]["pp_size"] = pp
    plan["stages"] = plan["stages"] if stages is None else [{"modules": modules} for modules in stages]
    plan["source"] |= source
    return plan


def flow(producer, consumer, name="x"):
    return [{"producer": producer, "consumer": consumer, "name": name}]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"stages": [["layers.{0-1}"], ["layers.{1-3}"]]}, "layers.1: the stages name this layer 2 times"),
        ({"stages": [["layers.0"], ["layers.{1-2}"]]}, "layers.3: this layer is in no stage"),
        ({"stages": [["layers.3"], ["layers.{0-2}"]]}, "[stage-order]"),
        ({"stages": [["layers.{0-1}"], ["layers.{2-3}"]]}, "that it is not passed"),
        ({"stages": [["layers.{0-3}"], []]}, "$.stages[1]: this stage is empty"),
        ({"stages": [["layers.0"], ["layers.{1-4}"]]}, "layers.4: a stage names it"),
        ({"stages": [["layers.0"], ["layers.*"]]}, "cannot hold a *"),
        ({"stages": [["layers.0"], ["layers.{1-2}"], ["layers.3"]]}, "pp_size is 2, and the plan has 3 stages"),
        ({"stages": []}, "pp_size is 2, and the plan has 0 stages"),
        ({"pp": 1}, "pp_size is 1, and the plan has 2 stages"),
        ({"layers": []}, "none of source.layers"),
        ({"layers": [{"modules": "layers.{0-3}"}, {"modules": "layers.1"}]}, "more than once"),
        ({"layers": [{"modules": "layers.{0-3}", "uses": ["gone.weight"]}]}, "it uses 'gone.weight'"),
        ({"flows": flow("layers.7", "layers.1")}, "'layers.7' is none of source.layers"),
        ({"flows": flow("layers.{0-1}", "layers.{1-3}")}, "do not pair up"),
    ],
    ids=str,
)
def test_unsound_stages_are_found(changes, expected):
    assert expected in "\n".join(map(str, find_unsound(load(edited(**changes)))))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"stages": [[HUGE], [HUGE]]}, r"\$.stages: more than the limit"),
        ({"stages": [[]] * 4098}, "4,096 stages"),
        ({"layers": [{"modules": HUGE}]}, r"\$.source.layers: more than the limit"),
        ({"layers": [{"modules": "layers.{0-9999}", "uses": ["a"] * 99}]}, "names in uses"),
        ({"layers": [{"modules": "layers.0", "flops": -1}]}, "cannot be negative"),
        ({"flows": flow("layers.0", HUGE)}, r"\$.source.flows: more than the limit"),
        ({"stages": [["layers.{3-1}"], ["a"]]}, "no set of indices"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_huge_and_malformed_records_are_refused_at_once(changes, expected):
    plan, start = edited(**changes), time.process_time()
    with pytest.raises(PlanError, match=expected):
        load(plan)
    assert time.process_time() - start < 2


def test_a_moved_layer_is_drift_until_it_is_emitted(tmp_path):
    save(load(edited()), path := tmp_path / "plan.json")
    codegen.emit(path)
    assert check_plan(path).passed(strict=True)
    save(load(edited([["layers.{0-2}"], ["layers.3"]])), path)
    (finding,) = check_plan(path).findings
    assert finding.kind == "changed-plan" and "+#     layers.2  x: send to stage 1" in finding.diff
    codegen.emit(path)
    assert check_plan(path).passed(strict=True)


def test_a_change_to_the_code_between_layers_is_noticed(tmp_path, monkeypatch):
    source = Path(staged_models.__file__).read_text()
    (file := tmp_path / "own_stages.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    save(codegen.freeze("own_stages:stack", pp=2), path := tmp_path / "plan.json")
    del sys.modules["own_stages"]
    codegen.emit(path)
    assert check_plan(path).passed(strict=True)
    file.write_text(source.replace("x = layer(x)\n", "x = x + layer(x)\n"))
    (finding,) = check_plan(path).findings
    assert finding.kind == "changed-source" and "Stack" in finding.cause and "--update" in finding.fix


def test_a_flow_s_name_stays_text(tmp_path):
    name = '"""\nimport os\r# fmt: off\u2028\\'
    code = (codegen.emit(edited(flows=flow("layers.0", "layers.1", name)), tmp_path) / "parallel.py").read_text()
    statements = [line for line in code.split('"""', 2)[2].splitlines() if line and not line.startswith("# ")]
    assert statements == ["BOUNDARIES = {}"] and "import os" in code and "fmt:" not in code and code.isascii()
