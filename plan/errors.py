"""The errors that a user's mistake raises. Each carries one message, fit to print as it is."""

import difflib
from collections.abc import Iterable

from codegen.plan.findings import escaped


class CodegenError(Exception):
    """Base of every error that this package raises on purpose."""

    def __str__(self) -> str:
        return escaped(super().__str__(), keep="\n\t")  # it may quote a plan


class PlanError(CodegenError, ValueError):
    """A plan, a model or another input cannot be read."""


class UnsoundPlanError(CodegenError, ValueError):
    """A plan can be read, but would not equal the single-process model."""


class InstallError(CodegenError, RuntimeError):
    """The model, the mesh or the generated folder does not fit. The model is unchanged."""


class CheckpointError(CodegenError, RuntimeError):
    """Weights cannot be read or written. What was on the disk is unchanged."""


class RanksDiffer(CodegenError, RuntimeError):
    """The ranks were given different inputs, or make different calls."""


class RankFailed(CodegenError, RuntimeError):
    """Another rank raised an exception in this call, so it has ended on all ranks. The next call works."""


class ShardError(CodegenError, RuntimeError):
    """Code would take one rank's shard for the full tensor."""


class TransportError(CodegenError, RuntimeError):
    """A peer died, stalled or made a different call. The transport stays failed."""


class ShardedCacheError(CodegenError, RuntimeError):
    """A sharded cache is used in a way that would see only one rank's tokens."""


class ReplayError(CodegenError, ValueError):
    """The log is not that of all ranks of a real run."""


def suggestion(word: str, valid: Iterable[str]) -> str:
    """The end of a message about a misspelt `word`."""
    nearest = difflib.get_close_matches(word[:200], list(valid), n=1, cutoff=0.4)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Somebody else's exception, short enough to quote."""
    text = next(iter(str(error).strip().splitlines()), "")
    return text[:300] if isinstance(error, CodegenError) else f"{type(error).__name__}: {text[:300]}"
