"""What a check has to say."""

import re

import attrs

# Where the plan's real path is known, it is put in.
UPDATE = "python -m codegen freeze --update plan.json"
FREEZE_AGAIN = f"run `{UPDATE}`"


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


def printable(line: str) -> str:
    """A plan's text must not start a line of its own, or steer a terminal or a CI runner."""
    return re.sub(r"^(\s*):(?=:)", r"\1\\:", escaped(line, keep="\t")).replace("##[", "##\\[")
