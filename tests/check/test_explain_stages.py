"""`explain` on plans with stages. The plans are written out, so that no test needs torch."""

import re

import pytest
from plans import edited, frozen
from rich.console import Console

from codegen.check.explain import build_report, print_report, render_page
from codegen.check.explain.stage_drawing import draw_stages
from codegen.plan import load

TABLE, LAYER = 4 * 128 * 64, 4 * ((192 * 64 + 128 + 3 * 96 * 64) // 2 + 64 + 16 + 64)
HALVES = [["model.embed_tokens", "model.layers.0"], ["model.layers.{1-3}", "lm_head"]]
QUARTERS = [HALVES[0], ["model.layers.1"], ["model.layers.2"], ["model.layers.3", "lm_head"]]


def staged(stages, *flows):
    layers = [{"modules": "model.embed_tokens"}, {"modules": "model.layers.{0-3}", "flops": 10}]
    chain = {"producer": "model.layers.{0-2}", "consumer": "model.layers.{1-3}", "name": "output", "shape": [2, 8, 64]}
    changes = {
        "parallel_dims/pp_size": 2,
        "stages": [{"modules": modules} for modules in stages],
        "source/layers": [*layers, {"modules": "lm_head", "flops": 10}],
        "source/flows": [chain, {"producer": "lm_head", "consumer": "", "name": "logits"}, *flows],
    }
    return load(edited(frozen(), changes))


def test_each_stage_has_its_shares_its_bytes_and_its_sends():
    report = build_report(staged(HALVES))
    first, last = report.stages
    assert (report.mesh, report.findings) == ({"pp": 2, "tp": 2}, [])
    assert (first.share_of_matmuls, last.share_of_matmuls) == (0.2, 0.8)
    assert (first.parameter_bytes_per_rank, last.parameter_bytes_per_rank) == (TABLE + LAYER, TABLE + 3 * LAYER)
    assert (report.parameter_bytes_per_rank, report.total_of_rows) == (TABLE + 3 * LAYER, TABLE + 4 * LAYER)
    assert list(map(str, first.sends)) == ["to stage 1: output [2, 8, 64] of model.layers.0"]
    assert list(map(str, last.sends)) == ["to all ranks: logits of lm_head"]
    assert first.copied == last.copied == ["model.embed_tokens.weight"]


def test_a_rank_holds_all_of_its_stages():
    report = build_report(staged(QUARTERS))
    assert [stage.rank for stage in report.stages] == [0, 1, 0, 1]
    assert report.parameter_bytes_per_rank == TABLE + 2 * LAYER


def test_the_drawing_has_a_column_for_each_rank_and_an_arrow_for_each_link():
    skip = {"producer": "model.embed_tokens", "consumer": "model.layers.3", "name": "output"}
    back = {"producer": "model.layers.3", "consumer": "model.layers.1", "name": "output"}
    drawing = draw_stages(build_report(staged(QUARTERS, skip, back)).stages)
    lefts = [card.left for card in drawing.cards]
    assert lefts[0] == lefts[2] < lefts[1] == lefts[3]
    links = {tuple(map(int, re.findall(r"\d", arrow.label))): arrow.backward for arrow in drawing.arrows}
    assert links == {(0, 1): False, (1, 2): False, (2, 3): False, (0, 3): False, (3, 1): True}


def test_the_table_and_the_page_show_the_stages_as_text(capsys):
    plan = staged(HALVES, {"producer": "model.layers.0", "consumer": "lm_head", "name": "[red]\x1b<b>"})
    print_report(report := build_report(plan), Console(width=100))
    out, page = capsys.readouterr().out, render_page(plan, report, "")
    for text in ("model.layers.{1-3}, lm_head", "80.0%", "on the fullest rank", "gradient sum on pp: model.embed"):
        assert text in out
        assert text in page
    assert r"[red]\x1b<b>" in out
    assert r"[red]\x1b&lt;b&gt;" in page


@pytest.mark.parametrize("stages", [[["gone"], []], [HALVES[1], HALVES[0], HALVES[0]]], ids=str)
def test_unsound_stages_are_still_drawn(stages):
    report = build_report(plan := staged(stages))
    assert report.findings
    assert render_page(plan, report, "").count('class="stage"') == len(stages)
