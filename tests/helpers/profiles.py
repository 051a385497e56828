"""Made-up profiles."""

import attrs

from codegen.runtime.transport.profile import files, hardware
from codegen.runtime.transport.profile.decisions import BySize, Offer
from codegen.runtime.transport.profile.records import Compute, Pair, Profile, Run, Sample

DIRECT, TWO_STEPS = "direct_sum", "reduce_scatter+all_gather"

OFFERS = {"all_reduce": Offer((DIRECT, TWO_STEPS), BySize((DIRECT,)))}

HERE = hardware.setup_of([hardware.place("cpu")] * 2, "cpu", "gloo")

SIZES = (1 << 10, 1 << 12, 1 << 14, 1 << 16)


def run_of(two_steps=(1, 1, 1, 1), compute=(1, 1, 1, 1), **changes):
    """By size: the contended link of two steps, where direct_sum has 4, and the contended compute, which is 10 alone.

    Alone, direct_sum is always the faster.
    """
    samples = [
        Sample("all_reduce", algorithm, size, alone * 1e6, link and Pair(link * 1e6, rate * 1e9))
        for size, rival, rate in zip(SIZES, two_steps, compute, strict=True)
        for algorithm, alone, link in ((DIRECT, 8, 4), (TWO_STEPS, 7, rival))
    ]
    run = Run(HERE, "float32", "shared_memory", Compute(1e10, 5e10, 64 << 20, 1), 1e-5, tuple(samples))
    return attrs.evolve(run, **changes)


def saved(path, *runs):
    files.update(path, Profile(1, runs))
    return path
