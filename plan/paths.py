"""Module paths, and the patterns that let one key stand for many.

`*` is any one segment; `{0-3,7}` is a set of indices.
"""

import functools
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

from codegen.plan.errors import PlanError
from codegen.plan.placement import merged

T = TypeVar("T")
H = TypeVar("H", bound=Hashable)

MAX_LENGTH = 300

_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")
_SET = re.compile(r"\{[0-9]{1,9}(-[0-9]{1,9})?(,[0-9]{1,9}(-[0-9]{1,9})?)*\}")


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def ancestors(path: str) -> Iterator[str]:
    """The enclosing paths, nearest first, down to the root's empty path."""
    while path:
        path = path.rpartition(".")[0]
        yield path


def relative(path: str, ancestor: str) -> str:
    return path[len(ancestor) :].removeprefix(".")


def is_under(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(ancestor + ".")


def shown(path: str) -> str:
    return path or "<root>"


def count(pattern: str) -> int:
    """How many paths `expand` gives, without building them."""
    if len(pattern) > MAX_LENGTH and len(_SET.sub("0", pattern)) > MAX_LENGTH:
        raise PlanError(f"a path is longer than the limit of {MAX_LENGTH} characters")
    return math.prod(sum(map(len, _ranges(part))) for part in pattern.split(".") if part.startswith("{"))


def expand(pattern: str) -> list[str]:
    """Write out the index sets. A `*` stays."""
    if "{" not in pattern:
        return [pattern]
    choices = [
        [str(index) for run in _ranges(part) for index in run] if part.startswith("{") else [part]
        for part in pattern.split(".")
    ]
    return [".".join(parts) for parts in itertools.product(*choices)]


def select(pattern: str, paths: Collection[str]) -> list[str]:
    """Those of `paths` that the pattern stands for."""
    if "*" not in pattern:
        return [path for path in expand(pattern) if path in paths]
    table = PathTable({pattern: True})
    return [path for path in paths if table.get(path)]


class PathTable(Generic[T]):
    """A mapping keyed by patterns, in which the most specific key wins."""

    def __init__(self, table: Mapping[str, T]) -> None:
        broad_first = sorted(table, key=lambda key: (-count(key), key))
        self._values = {path: table[key] for key in broad_first for path in expand(key)}
        stars = {tuple(part == "*" for part in path.split(".")) for path in self._values if "*" in path}
        self._stars = sorted(stars, key=lambda mask: (sum(mask), mask))

    def keys(self) -> Collection[str]:
        return self._values.keys()

    def get(self, path: str) -> T | None:
        if path in self._values or not path:
            return self._values.get(path)
        parts = path.split(".")
        for mask in self._stars:
            if len(mask) == len(parts):
                key = ".".join("*" if star else part for star, part in zip(mask, parts, strict=True))
                if key in self._values:
                    return self._values[key]
        return None


def compress(paths: Iterable[str], among: Mapping[str, int] | None = None) -> list[str]:
    """Few patterns for these paths. With `among`, from `census`, a complete family is written with `*`."""
    families: dict[str, list[list[str]]] = defaultdict(list)
    for path in dict.fromkeys(paths):
        families[family(path)].append(path.split("."))
    patterns = []
    for name, members in families.items():
        if among is not None and len(members) > 1 and among.get(name) == len(members):
            patterns.append(name)
        elif any("*" in member for member in members):
            patterns += [".".join(member) for member in members]
        else:
            patterns += _rectangles(members)
    return patterns


def compress_table(table: Mapping[str, H], among: Mapping[str, int] | None = None) -> dict[str, H]:
    groups: dict[H, list[str]] = defaultdict(list)
    for path, value in table.items():
        groups[value].append(path)
    return {pattern: value for value, paths in groups.items() for pattern in compress(paths, among)}


def family(path: str) -> str:
    """The path with `*` for each index."""
    return ".".join("*" if _INDEX.fullmatch(part) else part for part in path.split("."))


def census(paths: Iterable[str]) -> dict[str, int]:
    return Counter(map(family, paths))


def natural_key(path: str) -> list[tuple[int, str]]:
    return [(int(part), "") if _INDEX.fullmatch(part) else (-1, part) for part in path.split(".")]


def _rectangles(members: list[list[str]]) -> list[str]:
    columns = [sorted(set(column), key=natural_key) for column in zip(*members, strict=True)]
    if math.prod(map(len, columns)) == len(members):
        return [".".join(column[0] if len(column) == 1 else _index_set(column) for column in columns)]
    at = max(position for position, column in enumerate(columns) if len(column) > 1)
    return [pattern for index in columns[at] for pattern in _rectangles([m for m in members if m[at] == index])]


def _index_set(indices: Iterable[str]) -> str:
    runs = merged((int(index), int(index) + 1) for index in indices)
    return "{" + ",".join(str(start) if stop == start + 1 else f"{start}-{stop - 1}" for start, stop in runs) + "}"


@functools.lru_cache(maxsize=1024)
def _ranges(part: str) -> tuple[range, ...]:
    if _SET.fullmatch(part):
        ends = (run.split("-") for run in part[1:-1].split(","))
        ranges = tuple(range(int(run[0]), int(run[-1]) + 1) for run in ends)
        if all(ranges):
            return ranges
    raise PlanError(f"{part[:80]!r} is no set of indices; write it like {{0-3,7}}")
