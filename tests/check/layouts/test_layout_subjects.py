"""Models whose layers look alike and are not, or whose inputs do."""

import pytest
import torch
from layouts import WIDTH, blocks
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import codegen
from codegen.check.layouts.estimator import Estimator
from codegen.check.layouts.job import Job
from codegen.check.layouts.machine import published
from codegen.check.layouts.search import search
from codegen.check.layouts.subject import Subject
from codegen.harness.models import Built


def partly_frozen():
    model, example = blocks()
    model[:2].requires_grad_(False)
    return model, example


def pyramid():
    layers = (nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.MaxPool2d(2)) for _ in range(4))
    return nn.Sequential(*layers), torch.ones(2, 3, 32, 32, device="cpu")


def batch_normed():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)), torch.ones(2, WIDTH, device="cpu")


def channels_first():
    return nn.Sequential(nn.Conv1d(5, 7, 3), nn.ReLU()), torch.ones(2, 5, 20, device="cpu")


@pytest.mark.parametrize(
    ("factory", "tokens"), [(partly_frozen, 8), (pyramid, None), (batch_normed, None), (channels_first, None)]
)
def test_the_flops_and_the_optimizer_are_those_of_the_real_model(factory, tokens):
    model, example = factory()
    with FlopCounterMode(display=False) as counter:
        model(torch.cat([example] * 2))
    with torch.device("meta"):
        subject = Subject(Built(factory()[0], example_inputs=example), codegen.freeze)
    assert subject.tokens == tokens

    estimator = Estimator(subject, Job(1, True, 4, tokens, "float32"), published("h100", {}))
    best = search(estimator).candidates[0]
    assert best.memory.optimizer == 2 * sum(each.nbytes for each in model.parameters() if each.requires_grad)
    step = estimator.steps[best.layout.sharding, "none", 4]
    operators = (item for _, at in step.order for item in step.segments[at].forward.operators.items())
    assert sum(operator.flops * times for operator, times in operators) == counter.get_total_flops()
