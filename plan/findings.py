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


def escaped(text: str, keep: str = "") -> str:
    """Plan text with its control characters spelt out, so that it cannot drive a terminal."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)
