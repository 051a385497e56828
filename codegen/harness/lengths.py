"""Example inputs long enough for a context-parallel plan to cut. On shorter ones, a check would prove nothing."""

import torch
from torch import Tensor

from codegen.harness.examples import Inputs
from codegen.plan import Plan
from codegen.runtime.parallel.context.tokens import zigzag


def lengthened(inputs: Inputs, plan: Plan) -> Inputs:
    """Repeats the second dimension of each sequence, where that is the tokens' or the first input's."""
    ranks = plan.parallel_dims.cp_size
    sequences = {name: it for name, it in inputs.items() if isinstance(it, Tensor) and it.dim() in (2, 3)}
    lengths = {it.shape[1] for name, it in sequences.items() if name.endswith("input_ids") or name == min(sequences)}
    short = {length for length in lengths if length and ranks > 1 and zigzag(length, ranks).has_copies}
    longer = torch.arange(2 * ranks + 3, device="cpu")
    return inputs | {name: it[:, longer % it.shape[1]] for name, it in sequences.items() if it.shape[1] in short}
