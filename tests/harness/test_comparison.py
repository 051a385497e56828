import pytest
import torch
from torch import nn

from codegen.harness.comparison import MODEL, TENSOR_PROOF, Results, compare, first_mismatch
from codegen.harness.weights import perturb
from codegen.plan.placement import P, R, RangeShard, Shard

FULL = torch.arange(1.0, 13.0).view(2, 6)


@pytest.mark.parametrize(
    ("placed", "parts"),
    [
        ((), [FULL, FULL]),
        ([(P, 2)], [FULL / 4, FULL * 3 / 4]),
        ([(Shard(-1), 2)], FULL.split([4, 2], 1)),
        ([(RangeShard(1, (((0, 1), (3, 6)), ((0, 3),))), 2)], [FULL[:, [0, 3, 4, 5]], FULL[:, :3]]),
        ([(Shard(0), 2), (P, 2)], [FULL[:1] - 1, torch.ones(1, 6), FULL[1:] + 1, -torch.ones(1, 6)]),
        ([(R, 2), (Shard(1), 2)], FULL.chunk(2, 1) * 2),
    ],
)
def test_parts_are_combined_by_placement_and_every_rank_counts(placed, parts):
    assert not compare("x", parts, FULL, MODEL, placed).mismatch
    for rank in range(len(parts)):
        wrong = [part + (at == rank) for at, part in enumerate(parts)]
        assert compare("x", wrong, FULL, MODEL, placed).mismatch == "differs"


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"a": FULL, "b": FULL * 1.5}, "output.b differs (relative error 0.5)"),
        ({"a": FULL * torch.nan, "b": FULL * 1.5}, "output.a differs"),
        ({"a": FULL, "b": FULL[:1]}, "output.b has shape [1, 6], not [2, 6]"),
        ({"a": FULL}, "output.b is missing"),
        ({"a": FULL, "b": FULL, "c": FULL}, "output.c exists only in the sharded run"),
    ],
)
def test_the_first_mismatch_is_named(outputs, message):
    full = Results.of({"a": FULL, "b": FULL})
    assert first_mismatch(full, [full, full], MODEL) is None
    assert str(first_mismatch(full, [full, Results.of(outputs)], MODEL)) == message


def test_gradients_are_compared_by_shard_and_above_a_floor():
    full = Results({}, {"weight": FULL, "tiny": torch.tensor(1e-9), "unused": None})
    right = {"weight": FULL[1:], "tiny": torch.tensor(-1e-9), "unused": torch.zeros(3)}

    def mismatch(**changes):
        return first_mismatch(full, [Results({}, right | changes, {"weight": lambda it: it[1:]})], MODEL)

    assert mismatch() is None and mismatch(unused=None) is None
    assert str(mismatch(weight=FULL[:1])) == "the gradient of weight differs (relative error 0.5)"
    assert str(mismatch(tiny=None)) == "the gradient of tiny is missing"
    assert mismatch(tiny=torch.tensor(1e-3)).name == "the gradient of tiny"
    assert mismatch(unused=torch.ones(3)).name == "the gradient of unused"


def test_only_half_precision_gets_the_wider_tolerance():
    assert compare("x", [FULL * 1.01], FULL, TENSOR_PROOF).mismatch
    assert not compare("x", [(FULL * 1.01).half()], FULL.half(), TENSOR_PROOF).mismatch
    assert compare("x", [(FULL * 1.01).half()], FULL.half(), MODEL).mismatch


def test_a_reference_without_numbers_still_has_a_shape():
    assert not compare("x", [FULL], FULL.to("meta"), MODEL).mismatch
    assert compare("x", [FULL.T], FULL.to("meta"), MODEL).mismatch


def test_noise_hides_no_constant_and_spares_shared_memory():
    norm = nn.LayerNorm(8)
    shared = norm.weight.detach()
    perturb(norm.parameters())
    assert norm.bias.all() and (norm.weight != 1).all() and (shared == 1).all()
