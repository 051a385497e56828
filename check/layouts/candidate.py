"""A layout with its estimates."""

from typing import Any

import attrs

from codegen.check.layouts.job import Layout
from codegen.plan.records import Memory


@attrs.frozen
class Candidate:
    """`memory` is that of the fullest rank at its peak. `seconds` has the parts of a training step or of a token.

    `sequences` is how many of the job's length all ranks could serve at once.
    """

    layout: Layout
    fits: bool
    memory: Memory
    seconds: dict[str, float]
    sequences: int | None = None
    prompt_seconds: float | None = None

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def standing(self) -> tuple[bool, float, int]:
        """Those that fit by their time, and then the others by how much they need."""
        return not self.fits, self.step_seconds if self.fits else 0.0, self.memory.total

    def as_json(self) -> dict[str, Any]:
        totals = {"fits": self.fits, "peak_bytes": self.memory.total, "step_seconds": self.step_seconds}
        serving = {"max_sequences": self.sequences, "prompt_seconds": self.prompt_seconds}
        parts = {"memory": attrs.asdict(self.memory), "seconds": self.seconds}
        return self.layout.as_json() | totals | (serving if self.sequences is not None else {}) | parts
