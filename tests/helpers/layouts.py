"""Small jobs for the tests of `layouts`."""

import functools

import torch
from torch import nn

import codegen
from codegen.check.layouts.estimator import Estimator
from codegen.check.layouts.job import Job, Wishes
from codegen.check.layouts.machine import published
from codegen.check.layouts.subject import Subject
from codegen.harness.models import Built

WIDTH, DEPTH = 64, 6
WEIGHTS = DEPTH * 8 * WIDTH**2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def blocks():
    return nn.Sequential(*(Block() for _ in range(DEPTH))), torch.ones(2, 8, WIDTH, device="cpu")


@functools.cache
def subject():
    with torch.device("meta"):
        model, example = blocks()
    return Subject(Built(model, example_inputs=example), codegen.freeze)


def estimator(ranks=2, batch=4, machine=None, wishes=None, trains=True, tokens=512, **job):
    job = Job(ranks, trains, batch, tokens, **{"dtype": "float32"} | job, wishes=Wishes(**wishes or {}))
    return Estimator(subject(), job, machine or published("h100", {}))
