import attrs
import pytest
from profiles import run_of

from codegen.check.layouts.machine import profiled
from codegen.check.workload import Call
from codegen.plan.errors import PlanError
from codegen.runtime.transport.profile.records import Compute, FewTokens, Pair, Sample, Setup

MIB = 1 << 20


def machine(*runs):
    return profiled(runs, "float32", 2, {})


def test_a_matmul_of_few_tokens_takes_its_measured_time():
    slowdowns = (MIB, 1, 1), (MIB, 2, 1.2), (16 * MIB, 1, 1), (16 * MIB, 2, 1.8), (16 * MIB, 8, 2.4)
    few = tuple(FewTokens(size, tokens, 1e10 / slowdown) for size, tokens, slowdown in slowdowns)
    compute = Compute(1e10, 5e10, 64 << 20, 1, few_tokens=few)
    rates = machine(run_of()).rates, machine(attrs.evolve(run_of(), compute=compute)).rates
    plain, measured = ([each.on_a_core(tokens * 5e9, 1e10, 5e10) for tokens in (1, 2, 5, 18)] for each in rates)
    assert plain == pytest.approx([1, 1.1, 1.4, 2.7])
    assert measured == pytest.approx([1, 1.8, 2.1, 3.4])
    assert rates[1].on_a_core(4 * MIB, 4 * MIB, 5e10) == pytest.approx(1.5 * 4 * MIB / 1e10)


@pytest.mark.parametrize(("contended", "exposed"), [(Pair(5e7, 5e9), 1), (Pair(1e8, 1e10), 0)])
def test_data_parallelism_has_the_backends_own_algorithm_and_the_measured_overlap(contended, exposed):
    samples = Sample("all_reduce", "all_reduce", MIB, 1e8, contended), Sample("all_reduce", "a+b", MIB, 4e8)
    found = machine(run_of(transport="gloo", samples=samples))
    tp, dp = (found.seconds(Call("all_reduce", 2, MIB, 1, axis), 1, 2) for axis in ("tp", "dp"))
    assert (tp, dp) == pytest.approx((MIB / 4e8, MIB / 1e8))
    assert found.exposed(1, 10) == pytest.approx(exposed, abs=0.01)


@pytest.mark.parametrize(
    ("card", "memory"), [("NVIDIA A100-SXM4-40GB", 40e9), ("NVIDIA H200", 141e9), ("NVIDIA RTX A1000", None)]
)
def test_a_cards_memory_follows_from_its_name(card, memory):
    run = run_of(setup=Setup((card,), 1, "cuda", "nccl", 2))
    if memory:
        assert machine(run).memory == memory
    else:
        with pytest.raises(PlanError, match="--memory"):
            machine(run)
