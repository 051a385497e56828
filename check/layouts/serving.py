"""The peak memory and the time of a served token, and how many sequences fit."""

import math

import numpy as np

from codegen.check.layouts import host
from codegen.check.layouts.candidate import Candidate
from codegen.check.layouts.costs import Costs
from codegen.check.layouts.job import Job, Layout
from codegen.check.layouts.machine import Machine
from codegen.check.layouts.pipeline import Stages
from codegen.check.layouts.state import State
from codegen.check.workload import Call
from codegen.plan.records import Memory


def estimate_serving(
    job: Job, machine: Machine, layout: Layout, state: State, stages: Stages, token: Costs, prompts: Costs
) -> Candidate:
    """`token` is for all of a replica's sequences, and `prompts` for those that it reads in at once."""
    sequences, rank = math.ceil(job.batch / layout.dp), stages.rank_of
    stride = job.ranks // layout.pp
    weights, cache = stages.by_rank(state.weights)[rank], stages.by_rank(token.cache)[rank]
    passed_on = prompts.prompt.change - prompts.cache  # such as the embeddings, which the model keeps to the end
    reading = np.maximum(0, np.cumsum(passed_on) - passed_on + prompts.prompt.peak - prompts.cache)
    # A compiled step writes into its cache, where an eager one makes a longer copy of each layer's.
    decoding = np.maximum(0, token.arriving + token.forward.peak - token.cache * layout.compiled)
    passing = np.maximum(reading, decoding)
    at = (weights + cache + passing).argmax()
    logits = passing[at] * (at == len(rank) - 1 and not state.is_layer[at])
    buffers = state.buffers + np.maximum(token.forward.recycled, token.prompt.recycled).sum()
    memory = Memory(*map(math.ceil, (weights[at], 0, 0, passing[at] - logits, logits, cache[at], buffers)))

    room = np.maximum(0, machine.memory - weights - buffers)
    with np.errstate(divide="ignore", invalid="ignore"):
        beside_a_prompt = np.where(room >= reading, (room - reading) / cache if cache.any() else np.inf, 0)
        most = np.fmin(beside_a_prompt, room / (cache + decoding)) * sequences
    seconds = {name: float(values.sum()) for name, values in token.forward.parts(machine.is_gpu).items()}
    seconds["pp"] = float(stages.send_seconds(token.arriving, machine, job.ranks).sum())
    # Every rank runs the code between layers, and hears from each layer's stage what it has returned.
    seconds["pp"] += len(rank) * machine.seconds(Call("broadcast", layout.pp, 0, layout.pp - 1), stride, job.ranks)
    seconds["host"] += host.staged_call(len(rank)) * machine.rates.operator * (layout.pp > 1)
    fitting, prompt = layout.dp * int(np.nanmin(most)), np.sum([*prompts.prompt.parts(machine.is_gpu).values()])
    return Candidate(layout, memory.total <= machine.memory, memory, seconds, fitting, float(prompt))
