"""Putting a generated folder in place: all of it or none, and never at the cost of somebody else's file."""

import contextlib
import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from codegen.emitter.program import HEADER
from codegen.plan.errors import PlanError
from codegen.plan.folder import CODE, MANIFEST, PLAN, read_manifest, read_text

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def write(files: Mapping[str, str], folder: str | os.PathLike[str]) -> None:
    """Make `folder` hold these files. Others in it are kept, and a folder that is up to date is not touched."""
    target = Path(folder).resolve()
    if target.exists() and not target.is_dir():
        raise PlanError(f"{folder} is a file, not a folder; choose another with -o")
    stale = {name: text for name, text in files.items() if _text(target / name) != text}
    if not stale:
        return
    if foreign := [name for name in stale if os.path.lexists(target / name) and not is_ours(target, name)]:
        raise PlanError(
            f"{Path(folder, foreign[0])} was not written by emit; move it, or choose another folder with -o"
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    movable = not target.exists() or _is_movable(target)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent if movable else target) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        for name, text in stale.items():
            with (draft / name).open("wb") as file:
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
        if not (movable and _swap(draft, target)):
            # The manifest goes first: after a kill it marks the rest as ours, and as stale.
            for name in sorted(stale, key=lambda name: name != MANIFEST):
                (draft / name).replace(target / name)


def is_ours(folder: Path, name: str) -> bool:
    """Whether emit wrote this file, however it was edited since."""
    if not (folder / name).is_file():
        return False
    with contextlib.suppress(PlanError):
        if read_manifest(folder).files.keys() == {CODE, PLAN}:
            return True
    # A manifest that a merge has damaged is still ours, if the code beside it is.
    signed = HEADER in (_text(folder / CODE) or "")
    return signed and (name == CODE or f'"{CODE}"' in (_text(folder / MANIFEST) or ""))


def _text(path: Path) -> str | None:
    return read_text(path) if path.is_file() else None


def _is_movable(folder: Path) -> bool:
    in_use = Path.cwd().is_relative_to(folder) or os.path.ismount(folder)
    return not in_use and os.access(folder.parent, os.W_OK)


def _swap(draft: Path, target: Path) -> bool:
    """Replace the folder atomically. False where this system cannot."""
    written = os.listdir(draft)
    try:
        if not target.exists():
            draft.rename(target)
            return True
        # Hard links, so that the files that stay are in the folder at every moment.
        shutil.copytree(
            target,
            draft,
            symlinks=True,
            ignore=lambda folder, _: written if Path(folder) == target else [],
            copy_function=os.link,
            dirs_exist_ok=True,
        )
    except OSError:
        return False
    if not _exchange(draft, target):
        return False
    for late in [path for path in draft.rglob("*") if not os.path.lexists(target / path.relative_to(draft))]:
        if os.path.lexists(late):
            late.rename(target / late.relative_to(draft))
    return True


def _exchange(first: Path, second: Path) -> bool:
    library = None if sys.platform == "win32" else ctypes.CDLL(None)
    if linux := getattr(library, "renameat2", None):
        return bool(linux(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)
    mac = getattr(library, "renamex_np", None)
    return bool(mac and mac(bytes(first), bytes(second), _RENAME_EXCHANGE) == 0)
