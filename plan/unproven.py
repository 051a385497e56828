"""The error of a run that leaves what freeze has proven."""

from codegen.plan.errors import CodegenError


class UnprovenError(CodegenError, RuntimeError):
    """A call needs code or a gradient that the plan does not cover, and could give a wrong result."""
