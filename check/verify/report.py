"""What verify found, and its text."""

from collections.abc import Iterator

import attrs

from codegen.plan.findings import Finding

_SHOWN = 5
_COMPARED = {"backward": "gradient", "schedule": "tensor"}


@attrs.frozen
class Mismatch:
    """`stage` is install, forward, backward, decode or schedule. `boundary` is the first at which it goes wrong."""

    stage: str
    boundary: str
    cause: str
    tensors: tuple[str, ...] = ()


@attrs.frozen
class Agreement:
    """How many tensors of a stage each rank compared, and the largest relative error among those that agree."""

    stage: str
    tensors: int
    error: float


@attrs.frozen
class Report:
    ranks: int
    parameters: int
    unsound: tuple[Finding, ...] = ()
    mismatches: tuple[Mismatch, ...] = ()
    compared: tuple[Agreement, ...] = ()
    shrunk: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.mismatches and not self.unsound

    def lines(self) -> Iterator[str]:
        yield from (f"shrunk: {change}" for change in self.shrunk)
        yield from (f"note: {note}" for note in self.notes)
        yield from (f"unsound: {found.where}: {found.cause} [{found.kind}]" for found in self.unsound)
        for stage in self.compared:
            if all(stage.stage != mismatch.stage for mismatch in self.mismatches):
                what = _COMPARED.get(stage.stage, "output") + "s" * (stage.tensors != 1)
                yield f"{stage.stage}: {stage.tensors} {what} equal, largest relative error {stage.error:.1e}"
        for mismatch in self.mismatches:
            yield f"{mismatch.stage}: MISMATCH, first at {mismatch.boundary}: {mismatch.cause}"
            if more := mismatch.tensors[_SHOWN:]:
                yield f"  differing: {', '.join(mismatch.tensors[:_SHOWN])} and {len(more)} more"
            elif mismatch.tensors:
                yield f"  differing: {', '.join(mismatch.tensors)}"
        model = f"{'a smaller model of ' * bool(self.shrunk)}{self.parameters:,} parameters"
        if self.mismatches:
            yield f"failed: the plan does not equal one process ({self.ranks} ranks, {model})"
        elif self.unsound:
            yield f"failed: this run equalled one process, but emit refuses the plan ({self.ranks} ranks, {model})"
        else:
            yield f"verified: every rank equals one process ({self.ranks} ranks, {model})"
