import pytest
from equality import tiny

import codegen
from codegen.frontend.reuse import reused, reusing


def test_work_is_kept_only_inside_the_block():
    model = object()
    with reusing():
        assert reused(model, "key", list) is reused(model, "key", list)
        assert reused(model, "key", list) is not reused(object(), "key", list)
    assert reused(model, "key", list) is not reused(model, "key", list)


@pytest.mark.slow
def test_freezes_that_share_their_work_give_the_same_plans():
    model = tiny("qwen2_moe")
    layouts = [
        {"tp": 2, "ep": 2, "sequence_parallel": True, "loss_parallel": True},
        {"tp": 3, "ep": 2, "sequence_parallel": True},
        {"tp": 2, "loss_parallel": True},
        {"tp": 2, "cp": 2},
        {"tp": 2, "ep": 2},
        {"tp": 4, "ep": 2},
        {"cp": 4, "ep": 4},
    ]
    with reusing():
        shared = [codegen.freeze(model, **layout) for layout in layouts]
    assert shared == [codegen.freeze(model, **layout) for layout in layouts]
