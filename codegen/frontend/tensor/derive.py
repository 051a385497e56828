"""Tensor parallelism: blocks first, then the vocabulary, then the matrices that are left."""

from codegen.frontend.outcome import Outcome
from codegen.frontend.tensor.blocks import GATHERED, find_blocks, shard_leftovers
from codegen.frontend.tensor.vocabulary import shard_vocabularies
from codegen.frontend.tracing.recording import Recording


def shard_tensors(recording: Recording, ranks: int, outcome: Outcome) -> Outcome:
    """Returns `outcome`, filled. Each module with a matrix that stays replicated gets a reason."""
    find_blocks(recording, ranks, outcome)
    shard_vocabularies(recording, ranks, outcome)
    shard_leftovers(recording, ranks, outcome)

    sharded = {recording.tensors[name] for name in outcome.units}
    matmuls = {op.weight.weight: op.name for op in recording.graph.ops if op.weight}
    for name, value in recording.graph.tensors.items():
        if not value.weight or (value in sharded and not outcome.reasons.get(name, "").startswith(GATHERED)):
            continue
        if name in outcome.reasons:
            reason = outcome.reasons[name]
        elif matmuls.get(name) == "embedding":
            reason = "it is not a table of the input's tokens, so a reduction would cost more than it saves"
        elif name in matmuls:
            reason = "every rank needs its full result, so sharding it would cost a collective of its own"
        elif len(value.shape) > 1 and not value.consumers:
            reason = "it did not run on the example inputs"
        else:
            continue
        outcome.replicated[name.rpartition(".")[0]] = reason
    return outcome
