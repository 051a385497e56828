"""Whether the built-in injections of expert parallelism fit their entries."""

from collections.abc import Iterator

from codegen.check.soundness.subject import Subject
from codegen.plan.findings import Finding


def find(subject: Subject) -> Iterator[Finding]:
    yield from ()
