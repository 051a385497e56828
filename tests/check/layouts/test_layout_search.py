import pytest
from layouts import estimator

from codegen.check.layouts.advice import remedies
from codegen.check.layouts.machine import published
from codegen.check.layouts.search import search

PLAIN = {"sequence_parallel": False, "loss_parallel": False, "cp": 1}


def test_those_that_fit_come_first_and_the_fastest_leads():
    found = search(estimator(machine=published("h100", {"memory": 5e6}), wishes=PLAIN)).candidates
    fitting = [each for each in found if each.fits]
    assert 0 < len(fitting) < len(found)
    assert found[: len(fitting)] == sorted(fitting, key=lambda each: each.step_seconds)
    assert all(each.fits == (each.memory.total <= 5e6) for each in found)
    assert {tuple(each.layout.mesh) for each in found} == {("dp",), ("pp",), ("tp",)}


def test_what_freeze_cannot_derive_is_left_out_with_the_reason():
    ranking = search(estimator(wishes={"ep": 2, "dp": 2}))
    assert not ranking.candidates
    assert ranking.left_out == {"freeze finds nothing for ep to shard": ["ep 2"]}


def test_stages_are_served_eagerly():
    found = search(estimator(trains=False, compiled=True, wishes=PLAIN)).candidates
    assert {each.layout.pp: each.layout.compiled for each in found} == {1: True, 2: False}


@pytest.mark.slow
def test_each_remedy_fits():
    job = estimator(1, 1, published("h100", {"memory": 2.2e6}), tokens=8)
    ranking = search(job)
    assert not ranking.candidates[0].fits
    found = dict(remedies(job, ranking))
    assert {"--ranks 2 --batch 2", "--lora 16"} <= found.keys()
    assert all(each.memory.total <= 2.2e6 for each in found.values())
