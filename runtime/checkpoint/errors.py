from codegen.plan.errors import CodegenError


class CheckpointError(CodegenError, RuntimeError):
    """Weights cannot be read or written. What was on the disk is unchanged."""
