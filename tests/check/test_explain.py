import argparse
import json
from html.parser import HTMLParser

import pytest
from plans import ATTN, COLUMN, FUNCTION, MLP, edited, entry, frozen, hyperparallel, toy
from rich.console import Console

from codegen.check.explain import build_report, print_report
from codegen.check.explain.drawing import draw
from codegen.cli import explain
from codegen.plan import load
from codegen.plan.errors import PlanError


@pytest.fixture
def run(tmp_path, capsys):
    def run(data, *options):
        (tmp_path / "plan.json").write_text(json.dumps(data))
        explain.add_arguments(parser := argparse.ArgumentParser())
        return explain.run(parser.parse_args(map(str, [tmp_path / "plan.json", *options]))), capsys.readouterr().out

    return run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def groups(data):
    return {group.patterns[0]: group for group in build_report(load(data)).boundaries}


def test_sizes_by_hand(run):
    code, out = run(frozen(), "--json")
    report = json.loads(out)
    attention, mlp, table, replicated = 192 * 64 + 128, 3 * 96 * 64, 255 * 64, 64 + 16 + 64
    assert code == 0
    assert report["parameter_bytes"] == 4 * (4 * (attention + mlp + replicated) + table)
    assert report["parameter_bytes_per_rank"] == 4 * (4 * (attention // 2 + mlp // 2 + replicated) + 128 * 64)
    held = sum(group["parameter_bytes_per_rank"] for group in report["boundaries"])
    assert held + report["parameter_bytes_outside_boundaries"] == report["parameter_bytes_per_rank"]
    # Nine all-reduces of 64 features, and half of the logits.
    assert report["bytes_per_token"] == 9 * 64 * 4 + 255 * 4 // 2


def test_the_dtype_comes_from_the_config():
    half = edited(frozen(), {"source/config/dtype": "bfloat16"})
    assert groups(half)[MLP].parameter_bytes_per_rank == 4 * 3 * 48 * 64 * 2


def test_sequence_parallelism_moves_as_much_as_an_all_reduce():
    group = groups(edited(frozen(), {f"{MLP}/in_src/x/tp": "S(1)", f"{MLP}/out_dst/output/tp": "S(1)"}))[MLP]
    assert [(t.collective, t.bytes_per_token) for t in group.transitions] == [
        ("all_gather", 128),
        ("reduce_scatter", 128),
    ]
    assert group.bytes_per_token == groups(frozen())[MLP].bytes_per_token


def test_an_island_and_a_lookup_of_any_class_are_as_wide_as_their_weights():
    norm = "model.layers.*.norm"
    data = edited(
        frozen(), {f"param_plan/{norm}": entry("S(-1)>R", "R>S(-1)"), "source/modules/model.embed_tokens": "Scaled"}
    )
    assert groups(data)[norm].bytes_per_token == 4 * 32 * 4
    assert groups(data)["model.embed_tokens"].bytes_per_token == 64 * 4


def test_what_is_unknown_is_not_guessed():
    report = build_report(load(hyperparallel()))
    assert (report.parameter_bytes_per_rank, report.bytes_per_token) == (None, None)
    assert groups(hyperparallel())["model.layers.{0-3}.mlp"].bytes_per_token == 4 * 64 * 4
    region = edited(frozen(), {"injections": [{"match": MLP, "local_compute_fn": FUNCTION}]})
    assert groups(region)[MLP].bytes_per_token is None


def test_a_shard_that_only_passes_through_is_shown(run):
    _, out = run(toy({"up": COLUMN}))
    assert "exit output: stays S(-1)" in out
    assert "entry x" not in out


def test_the_table(run):
    code, out = run(edited(frozen(), {"replicated": {"model.layers.*.norm": "it needs every feature"}}))
    assert code == 0
    assert out.count(ATTN) == 1
    for text in ("tp_collective", "P(sum) -> R, all_reduce", "q_norm.weight", "144.0 KiB", "norm: it needs every"):
        assert text in out


def test_a_narrow_terminal_breaks_no_line(capsys):
    print_report(build_report(load(frozen())), Console(width=80))
    out = capsys.readouterr().out
    for text in (ATTN, "exit output: P(sum) -> R, all_reduce on tp", "weight S(0), tied to model.embed_tokens.weight"):
        assert text in out


def test_an_unsound_plan_is_explained_with_its_findings(run, tmp_path):
    code, out = run(edited(frozen(), {f"{ATTN}/deferred_bias_params": []}), "--html", tmp_path / "page.html")
    assert code == 1
    assert "[row-bias]" in out
    assert "before the reduction" in Page(tmp_path / "page.html").text


def test_the_page_is_self_contained_and_links_cards_to_code(run, tmp_path):
    run(frozen(), "--html", tmp_path / "new" / "page.html")
    page = Page(tmp_path / "new" / "page.html")
    links = [value for name, value in page.attributes if name in ("href", "src")]
    assert len(links) == 4
    assert set(links) <= {f"#{value}" for name, value in page.attributes if name == "id"}
    assert "class ParallelMLP(" in page.text


def test_the_drawing_folds_layers_in_the_order_of_the_forward_pass():
    plan = load(frozen(30))
    drawing = draw(plan, build_report(plan))
    assert [card.lines[0][1] for card in drawing.cards] == [
        "input",
        "model.embed_tokens",
        ATTN,
        MLP,
        "lm_head",
        "result",
    ]
    assert [arrow.backward for arrow in drawing.arrows].count(True) == 1
    assert len(drawing.arrows) == 6


def test_plan_text_stays_text(run, tmp_path):
    text = '[red]:smile:\x1b[2J"><script>{{7*7}}'
    data = toy({text: entry("S(1)>R", argument=text)}, {text: text}, replicated={"m": text})
    _, out = run(data, "--html", tmp_path / "page.html")
    page, spelt = Page(tmp_path / "page.html"), text.replace("\x1b", r"\x1b")
    assert "\x1b" not in out
    assert f"m: {spelt}" in out
    assert f"m: {spelt}" in page.text
    assert "script" not in page.tags


@pytest.mark.parametrize(("name", "message"), [("plan.json", "would overwrite the plan"), (".", "cannot write")])
def test_a_bad_page_path_is_one_message(run, tmp_path, name, message):
    with pytest.raises(PlanError, match=message):
        run(frozen(), "--html", tmp_path / name)
