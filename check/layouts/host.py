"""The host's work beside a model's operators, in multiples of its time for one small operator.

These were timed on CPU ranks with models of two depths that are too narrow for their kernels to count.
"""

COLLECTIVE = 20
# For each operator of a layer, in the forward pass and again when it is recomputed.
CHECKPOINTING = {"none": 0, "full": 1, "selective": 4}
# For each parameter: FSDP2's hooks in a micro-batch, torch's loop of an optimizer, and that loop on FSDP2's DTensors.
FSDP_HOOKS, OPTIMIZER, FSDP_OPTIMIZER = 45, 10, 65


def staged_call(segments: int) -> int:
    """A plain call under pp, in which each module's stage tells the others what it has returned and cached."""
    return 250 + 100 * segments


def replay(segments: int) -> int:
    """Under a schedule, one run of the code between layers. The masks and the loss count as 15 more modules."""
    return 20 * (segments + 15)
