"""What a check has to say."""

import attrs


@attrs.frozen
class Finding:
    """`kind` is a short slug, and `where` a module path, a JSON path or a file."""

    kind: str
    where: str
    cause: str
    fix: str
    diff: str = ""

    def __str__(self) -> str:
        return f"{self.where}: {self.cause} [{self.kind}]\n  fix: {self.fix}"
