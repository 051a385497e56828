import pytest
import torch
from torch.nn import functional

from codegen.check.layouts.routing import RoutedRun

TOKENS, EXPERTS = 600, 6


def by_where(rows, picked):
    return [len(rows[torch.where(picked == expert)[0]]) for expert in range(EXPERTS)]


def by_mask(rows, picked):
    return [len(rows[mask]) for mask in functional.one_hot(picked, EXPERTS).any(1).T]


def by_sizes(rows, picked):
    gates = rows.new_zeros(TOKENS, EXPERTS + 1)
    gates[:, 1:].scatter_(1, picked, 1)
    return [len(part) for part in rows[picked.flatten().argsort() // 2].split(gates.long().sum(0)[1:].tolist())]


def by_counts(rows, picked):
    return [int(count) for count in picked.flatten().bincount(minlength=EXPERTS)]


def by_two_maxima(rows, _):
    first = rows.argmax(1)
    second = rows.masked_fill(functional.one_hot(first, EXPERTS).bool(), -1).argmax(1)
    return by_mask(rows, torch.cat([first.unsqueeze_(1), second[:, None]], 1))


def by_threshold(rows, _):
    return [len(rows[mask]) for mask in (rows >= rows.topk(2).values[:, -1:]).T]


def by_gates(rows, picked):
    return (torch.zeros_like(rows).scatter(1, picked, rows.gather(1, picked)) > 0).sum(0).tolist()


def on_the_host(rows, picked):
    return by_mask(rows, picked.cpu())


def after_many_writes(rows, picked):
    counts, ids = picked.new_zeros(EXPERTS), picked.flatten()
    loads = ids[ids.argsort()].histc(EXPERTS, 0, EXPERTS - 1)
    for expert in [*range(EXPERTS)] * 25:
        counts[expert] = loads[expert]
    return counts.tolist()


@pytest.mark.parametrize(
    "loads_of",
    [by_where, by_mask, by_sizes, by_counts, by_two_maxima, by_threshold, by_gates, on_the_host, after_many_writes],
)
def test_each_expert_gets_its_share_and_the_same_when_recomputed(loads_of):
    rows = torch.empty(TOKENS, EXPERTS, device="meta")
    with RoutedRun():
        loads, again = (loads_of(rows, rows.softmax(1).topk(2).indices) for _ in range(2))
    assert sum(loads) == 2 * TOKENS
    assert loads == again == pytest.approx([2 * TOKENS / EXPERTS] * EXPERTS, rel=0.2)


def test_what_no_choice_decides_keeps_all_elements():
    rows = torch.empty(TOKENS, EXPERTS, device="meta")
    with RoutedRun():
        overwritten = rows.argmax(1).copy_(rows[:, 0])
        assert len(rows[rows[:, 0] > 0]) == len(rows[overwritten == 1]) == TOKENS
