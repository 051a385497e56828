import warnings

import pytest
import torch
import torch.distributed as dist
from equality import installed, perturbed, tokens
from plain_models import Gpt


def _train_with_dropout(folder):
    torch.manual_seed(0)
    parallel = installed(perturbed(Gpt()), folder).train()
    torch.manual_seed(1)
    with warnings.catch_warnings(action="error"):
        logits = parallel(tokens(2, 7))[0].detach()
    torch.manual_seed(dist.get_rank())
    with pytest.warns(RuntimeWarning, match="random states differ"):
        parallel(tokens(2, 7))
    return logits


def test_dropout_agrees_under_one_seed_and_warns_under_two(ranks, tmp_path):
    first, second = ranks(2).run(_train_with_dropout, tmp_path / "generated")
    assert torch.equal(first, second)
