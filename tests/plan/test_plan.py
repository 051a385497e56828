"""Placements and patterns."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codegen.plan import paths
from codegen.plan.errors import PlanError
from codegen.plan.placement import has_copies, parse_placement, simplest_placement

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@pytest.mark.parametrize("text", ["R", "P(sum)", "S(0)", "S(-1)", "SS(-2,3)", "C(1,0:2+4:5|2:4+4:5)"])
def test_a_placement_prints_as_it_was_read(text):
    assert str(parse_placement(text)) == str(parse_placement(f" {' '.join(text)}\t")) == text


@pytest.mark.parametrize(
    "text",
    ["", "r", "S", "S()", "S(1.0)", "S(1)x", "P(prod)", "SS(0,0)", "C(0,1:2|2:3)", "C(0,0:0|0:2)", "C(0,2:4+0:2)"],
)
def test_malformed_placements_are_refused(text):
    with pytest.raises(PlanError):
        parse_placement(text)


@pytest.mark.parametrize(
    ("text", "extent", "ranks", "expected"),
    [
        ("S(0)", 5, 2, [[0, 1, 2], [3, 4]]),
        ("S(0)", 4, 3, [[0, 1], [2, 3], []]),
        ("SS(0,2)", 8, 2, [[0, 1, 4, 5], [2, 3, 6, 7]]),
        ("C(0,0:2|2:3)", 6, 2, [[0, 1, 3, 4], [2, 5]]),
        ("C(0,0:1+2:3|1:3)", 3, 2, [[0, 2], [1, 2]]),
    ],
)
def test_spans(text, extent, ranks, expected):
    spans = parse_placement(text).spans(extent, ranks)
    assert [[index for span in shard for index in range(*span)] for shard in spans] == expected


def test_only_overlapping_ranges_are_copies():
    assert has_copies(parse_placement("C(0,0:2|1:3)"))
    assert not has_copies(parse_placement("C(0,0:2|2:3)"))


@pytest.mark.parametrize("text", ["S(1)", "SS(1,3)", "C(1,0:8|8:12)"])
def test_the_simplest_spelling_is_found_again(text):
    assert str(simplest_placement(1, parse_placement(text).spans(12, 2))) == text


def test_patterns_expand_and_select():
    assert paths.expand("a.{0-1,7}.*") == ["a.0.*", "a.1.*", "a.7.*"]
    assert paths.count("a.{0-9}.b.{1,3}") == 20
    assert paths.select("a.*.b", ["a.0.b", "a.x.b", "a.b", "a.0.1.b"]) == ["a.0.b", "a.x.b"]
    assert paths.select("*", ["", "a"]) == ["a"]


def test_the_most_specific_pattern_wins():
    table = paths.PathTable({"a.1.b": "exact", "a.{0-2}.b": "set", "a.*.b": "star", "*.*.b": "stars"})
    assert [table.get(path) for path in ("a.1.b", "a.2.b", "a.3.b", "z.3.b", "a.1")] == [
        "exact",
        "set",
        "star",
        "stars",
        None,
    ]


@seeded
@given(st.sets(st.builds("l.{}.e.{}".format, st.integers(0, 12), st.integers(0, 3))))
def test_compress_loses_and_adds_nothing(members):
    assert sorted(path for pattern in paths.compress(members) for path in paths.expand(pattern)) == sorted(members)


def test_only_a_complete_family_is_written_with_a_star():
    layers = [f"l.{index}" for index in range(4)]
    assert paths.compress(layers, paths.census(layers)) == ["l.*"]
    assert paths.compress(["l.0", "l.1", "l.3"], paths.census(layers)) == ["l.{0-1,3}"]
