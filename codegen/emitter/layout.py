"""Python text that formatters leave alone at any width from 88 columns up, and escaping for plan text.

What fits stays on one line. Anything else gets one item to a line and a trailing comma, which holds it open.
"""

import json
import keyword
import re
import textwrap
from collections.abc import Iterable, Sequence
from urllib.parse import quote

import attrs

WIDTH = 88
INDENT = "    "
_LISTED = 8


@attrs.frozen
class Group:
    """A bracketed list with whatever stands before and after it."""

    opening: str
    items: tuple["Code", ...]
    closing: str

    def __str__(self) -> str:
        return self.opening + ", ".join(map(str, self.items)) + self.closing


Code = str | Group


def call(function: str, *arguments: Code) -> Group:
    return Group(f"{function}(", arguments, ")")


def around(before: str, code: Code, after: str = "") -> Code:
    if isinstance(code, str):
        return before + code + after
    return Group(before + code.opening, code.items, code.closing + after)


def fits(code: Code, depth: int) -> bool:
    return len(INDENT * depth + str(code)) <= WIDTH


def lines(code: Code, depth: int, remark: str = "") -> list[str]:
    """A statement, with its remark beside it if there is room, and above it if not."""
    margin = INDENT * depth
    if remark:
        beside = f"{code}  # {remark}"
        return [margin + beside] if fits(beside, depth) else [*comment(remark, depth), *lines(code, depth)]
    if isinstance(code, str) or not code.items or fits(code, depth):
        return [margin + str(code)]
    items = (line for item in code.items for line in lines(around("", item, ","), depth + 1))
    return [margin + code.opening, *items, margin + code.closing]


def comment(text: str, depth: int) -> list[str]:
    """Leading spaces indent all of its lines."""
    return wrap(text.lstrip(), INDENT * depth + "# " + " " * (len(text) - len(text.lstrip())))


def wrap(text: str, margin: str, under: str = "", width: int = WIDTH) -> list[str]:
    """Lines break after a semicolon if that will do, and never inside a word. Later ones start with `under`."""
    hanging = under or margin
    clauses = [c.replace(" ", "\0") if len(hanging + c) < width else c for c in text.split("; ")]
    wrapper = textwrap.TextWrapper(width, margin, hanging, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in wrapper.wrap("; ".join(clauses))]


def shortened(items: list[str]) -> list[str]:
    return items if len(items) <= _LISTED else [*items[: _LISTED - 2], "...", items[-1]]


def table(rows: Sequence[tuple[str, str]], margin: str) -> list[str]:
    column = min(max((len(name) for name, _ in rows), default=0), 40) + 2
    under = margin + " " * column
    return [line for name, text in rows for line in wrap(text, margin + f"{name}  ".ljust(column), under)]


def prose(text: str) -> str:
    """Plan text for a comment or a docstring. What could end or steer either is percent-encoded."""
    return quote(text, safe="*{},<>[]", errors="backslashreplace")


def string(text: str) -> str:
    """An ASCII string literal, in the quotes that a formatter would choose."""
    mark = "'" if text.count('"') > text.count("'") else '"'
    return mark + text.encode("unicode_escape").decode().replace(mark, "\\" + mark) + mark


def literal(value: object) -> Code:
    """A JSON value or a default."""
    match value:
        case str():
            return string(value)
        case dict():
            return Group("{", tuple(around(f"{string(key)}: ", literal(value[key])) for key in sorted(value)), "}")
        case list():
            return Group("[", tuple(map(literal, value)), "]")
        case (only,):
            return f"({literal(only)},)"
        case tuple():
            return Group("(", tuple(map(literal, value)), ")")
    return repr(value).replace("e+", "e")


def json_literal(value: object) -> Code:
    """Through JSON, so that a plan built in Python gives the same text as its file."""
    return literal(json.loads(json.dumps(value)))


class Names:
    """Hands out identifiers that are not in use yet."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {*taken, *keyword.kwlist, "self", "super", "__class__", "__debug__"}

    def claim(self, *wishes: str) -> str:
        """The first wish that is free, or else the last with underscores after it."""
        for wish in wishes:
            name = re.sub(r"^(?![A-Za-z])_*", "_", re.sub(r"\W", "_", wish, flags=re.ASCII))
            if name not in self._taken:
                break
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name
