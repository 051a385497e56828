"""The report, the install lines, the dispatch lines and the op log, against what happens below the routes."""

import logging
import re
from unittest import TestCase, mock

import hand_written_models as toys
import pytest
import torch
from hand_written import P, emitted, entry, floats, installed, mesh_of, plan, seeded
from hand_written_models import block, stack
from torch.utils._python_dispatch import TorchDispatchMode

import codegen
from codegen.runtime.install.routes import route_text
from codegen.runtime.sharding.installation import installation_of
from codegen.runtime.transport.channel import Channel

OPERATORS = {
    "c10d::alltoall_base_": "all_to_all_single",
    "c10d::_allgather_base_": "padded_all_gather",
    "_c10d_functional::all_reduce": "DTensor.redistribute:all_reduce",
    "_c10d_functional::all_gather_into_tensor": "DTensor.redistribute:all_gather",
    "_c10d_functional::reduce_scatter_tensor": "DTensor.redistribute:reduce_scatter",
}


class Spy(TorchDispatchMode):
    """Sees torch's own collective operators, and each meeting in shared memory."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator._schema.name
        if "c10d" in name and not name.endswith(("wait_tensor", "_wrap_tensor_autograd")):
            self.calls.append(OPERATORS[name])
        return operator(*args, **kwargs or {})

    def watch(self, work):
        def barrier(channel, label, real=Channel.barrier):
            self.calls.append("shared " + re.search("all_reduce|all_gather|reduce_scatter", str(label))[0])
            return real(channel, label)

        self.calls = []
        with self, mock.patch.object(Channel, "barrier", barrier):
            return work(), self.calls


def promised(route):
    """The calls that a route's printed name stands for."""
    if route.transport == "shared_memory":
        return [f"shared {route.collective}"]
    assert route.transport == "gloo"
    small = route.choice.at(torch.float32, 0) if route.choice else route.algorithm
    parts = [part for part in small.split("+") if part not in ("local_sum", "slice")]
    return [re.sub("(padded_all_gather).*", r"\1", part) for part in parts]


def observe(folder, order, shared_memory, sizes):
    with TestCase().assertLogs("codegen", logging.DEBUG) as logs:
        model, report = installed(seeded(toys.Stack), folder, mesh_of(order, **sizes), shared_memory=shared_memory)
        assert [record.getMessage() for record in logs.records] == report.lines
        logs.records.clear()
        model.eval()  # in training the ranks also share their random state, which is no boundary's
        # Inside a call, they do not compare the inputs and outputs either.
        with codegen.record(model) as log, installation_of(model).lockstep.call("is watched"):
            output, ahead = Spy().watch(lambda: model(floats(3, 7, 5)))
            forward_ops = [op for op in log if op.kind == "comm"]
            _, back = Spy().watch(output.sum().backward)
        dispatched = [record.getMessage() for record in logs.records]
        model(floats(3, 7, 5)).sum().backward()
        assert len(logs.records) == len(dispatched)

    for direction, calls in (("forward", ahead), ("backward", back)):
        routes = [route for boundary in report.boundaries for _, route in getattr(boundary, direction)]
        assert {call for route in routes for call in promised(route)} == set(calls)
        assert {route.group_size for route in routes} == {len(order)}
    for boundary in report.boundaries:
        path = boundary.paths[0]
        texts = {route_text(*pair) for pair in boundary.forward + boundary.backward}
        for_small = {re.sub(" up to .* above", "", text) for text in texts}
        assert for_small == {match[1] for line in dispatched if (match := re.match(f"{path}: first (.*), torch", line))}
        assert all(text in str(boundary) for text in texts)
        mine = [op for op in forward_ops if op.boundary == path]
        assert {op.name for op in mine} == {route.collective for _, route in boundary.forward}
        assert [op.round for op in mine] == [*range(len(mine))]
        assert boundary.asks_sizes == any(op.bytes == 8 for op in mine)
        assert bool(boundary.fallback) == (order != tuple(sorted(order)) and boundary.form != "identity")
    assert any(re.search(r"torch.float32\[\d, 7, \d\]$", line) for line in dispatched)
    return {call.startswith("shared") for call in ahead + back if "DTensor" not in call}


def island(src, dst, back):
    return "Scale", entry(ins={"x": (src, dst)}, outs={"output": (dst, back)})


PLANS = {
    "bare": stack(),
    "known widths": {
        "second.up": ("Linear", entry({"weight": "S(0)", "bias": "S(0)"}, {}, {"output": ("S(-1)", "R")}))
    },
    "DTensor": {
        "first": ("Block", block(x=("R", "R"), output=(P, "S(1)"))),
        "norm": island("S(1)", "S(0)", "R"),
    },
    "ep reduce_scatter": stack(axis="ep"),
    "ep all_reduce": stack("R", axis="ep"),
    "composed": {"norm": island("R", "SS(0,3)", "R")},
}


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("size", [2, 3])
def test_lines_report_and_log_agree_with_the_calls(ranks, tmp_path, name, size):
    sizes = {"ep" if name.startswith("ep") else "tp": size}
    folder = emitted(plan(PLANS[name], **sizes), tmp_path)
    for order in (tuple(range(size)), (*range(1, size), 0)):
        for shared_memory in (True, False):
            assert ranks(size).run(observe, folder, order, shared_memory, sizes) == [{shared_memory}] * size


def unwatched(folder):
    model, _ = installed(seeded(toys.Stack), folder)

    def bare():
        return not any(axis.watchers for axis in installation_of(model).all_axes)

    states = [bare()]
    with pytest.raises(KeyError), codegen.record(model) as log:
        states.append(bare())
        raise KeyError
    with torch.no_grad():
        model(floats(3, 7, 5))
    return *states, bare(), log


def test_recording_costs_nothing_when_off(ranks, tmp_path):
    assert ranks(2).run(unwatched, emitted(plan(stack()), tmp_path)) == [(True, False, True, [])] * 2
