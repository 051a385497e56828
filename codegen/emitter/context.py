"""The generated steps of context parallelism's built-in injections."""

from codegen.emitter.steps import Scope, Step


def steps(scope: Scope) -> list[Step]:
    raise NotImplementedError
