"""Replacing a folder's checkpoint so that, at every moment, it holds the old one or the new one.

A draft is a hidden folder, whose `new` has the files to come. Where several files must change at once, each first
becomes a link through the draft's `current`, and one rename turns `current` from `old` to `new`. Only renames and
links of files are used, so this also holds on a network file system and in a mount point.
"""

import contextlib
import filecmp
import json
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import NamedTuple

import safetensors

from codegen.plan.errors import CheckpointError

CONFIG, CARD = "config.json", "README.md"
# transformers reads the weights from the file that the config names under this key. Earlier releases' saves set it.
REDIRECT = "transformers_weights"
_PREFIX = ".saving-"
_OLD, _NEW, _CURRENT = "old", "new", "current"


def begin(folder: Path) -> Path:
    """An empty folder for the new files. What killed saves have left is removed."""
    folder.mkdir(parents=True, exist_ok=True)
    remove_unused(folder)
    new = folder / f"{_PREFIX}{uuid.uuid4().hex[:12]}" / _NEW
    new.mkdir(parents=True)
    return new


def destination(new: Path) -> Path:
    return new.parent.parent


class Naming(NamedTuple):
    """How the files of a model's weights are named."""

    stem: str = "model"
    variant: str | None = None

    @property
    def entries(self) -> tuple[str, str]:
        """The one file, and the index of several."""
        return self.file(), f"{self.stem}.safetensors.index{self._tag}.json"

    def file(self, suffix: str = "") -> str:
        return f"{self.stem}{self._tag}{suffix}.safetensors"

    def covers(self, name: str) -> bool:
        return name in self.entries or re.sub(r"-\d{5}-of-\d{5}(?=\.safetensors$)", "", name) == self.file()

    @property
    def _tag(self) -> str:
        return f".{self.variant}" if self.variant else ""


ADAPTERS = Naming()  # whose folder has no entry to a model's weights


def publish(new: Path, entry: str | None = None, naming: Naming = ADAPTERS) -> None:
    """`entry` is one of the naming's entries, and None for adapters."""
    folder, written = destination(new), _files(new)
    for name in written:
        sync(new / name)
    if entry and any(not naming.covers(name.name) for name in _changed(new)):
        _match_entries(new, entry, naming)

    def is_entry(name: Path) -> bool:
        return name.name in (*naming.entries, "adapter_model.safetensors")

    together = _changed(new)
    # A new entry takes over from pickled weights as soon as it is there.
    together += [
        name
        for name in _files(new)
        if together and is_entry(name) and name not in together and any((folder / name).parent.glob("*model*.bin"))
    ]
    # A reader starts from the config, and goes on to the entry.
    alone = sorted(set(_files(new)) - set(together), key=lambda name: (name.name.endswith(CONFIG), name.name == CONFIG))
    last = sorted((n for n in alone if is_entry(n) or n.name.endswith(CONFIG)), key=lambda name: not is_entry(name))
    _move(new, [name for name in alone if name not in last])
    if len(together) > 1:
        _switch(new.parent, together)
    _move(new, together + last)
    stale = [path for path in folder.iterdir() if entry and naming.covers(path.name)]
    for path in sorted(stale, key=lambda path: not is_entry(path)):
        if Path(path.name) not in written:
            path.unlink()
    sync(folder)
    remove_unused(folder)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_unused(folder: Path) -> None:
    """Files that still are links into a draft are moved out of it first."""
    config = (folder / CONFIG).read_bytes() if (folder / CONFIG).is_file() else b""
    for draft in filter(Path.is_dir, list(folder.glob(f"{_PREFIX}*"))):
        for name in {*_files(draft / _OLD), *_files(draft / _NEW)}:
            path, current = folder / name, draft / _CURRENT / name
            path.with_name(f"{draft.name}.link").unlink(missing_ok=True)
            if path.is_symlink() and draft.name in os.readlink(path):
                if current.exists():
                    current.replace(path)
                else:
                    path.unlink()
        if draft.name.encode() not in config:
            with contextlib.suppress(OSError):
                (draft / _CURRENT).unlink()  # first, so that a copy of the folder never meets a link to nothing
            shutil.rmtree(draft, ignore_errors=True)


def _files(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def _changed(new: Path) -> list[Path]:
    """The files that a reader would take for the old ones."""
    old = destination(new)
    return [
        name
        for name in _files(new)
        if name.name != CARD and (old / name).is_file()
        if name.suffix == ".safetensors" or not filecmp.cmp(old / name, new / name, shallow=False)
    ]


def _move(new: Path, names: list[Path]) -> None:
    for name in names:
        (destination(new) / name).parent.mkdir(exist_ok=True)
        (new / name).replace(destination(new) / name)


def _switch(draft: Path, names: list[Path]) -> None:
    """Afterwards each name is a link to its new file."""
    folder = draft.parent
    for name in names:
        (draft / _OLD / name).parent.mkdir(parents=True, exist_ok=True)
        if (folder / name).exists():
            _second_name(folder / name, draft / _OLD / name)
    _link(draft / _CURRENT, _OLD, draft)
    sync(draft / _OLD)
    for name in names:
        _link(folder / name, os.path.relpath(draft / _CURRENT / name, (folder / name).parent), draft)
    for parent in {draft, *((folder / name).parent for name in names)}:
        sync(parent)
    _link(draft / _CURRENT, _NEW, draft)
    sync(draft)


def _link(path: Path, target: str, draft: Path) -> None:
    link = path.with_name(f"{draft.name}.link")
    try:
        link.symlink_to(target)
    except OSError as error:
        raise _needs_links(error) from error
    link.replace(path)


def _second_name(file: Path, name: Path) -> None:
    try:
        (name.symlink_to if file.is_symlink() else name.hardlink_to)(file.resolve())
    except OSError as error:
        raise _needs_links(error) from error


def _needs_links(error: OSError) -> CheckpointError:
    return CheckpointError(f"replacing this checkpoint takes links ({error.strerror}); save to a new folder")


def _match_entries(new: Path, entry: str, naming: Naming) -> None:
    """Only files of the same name can change together. So where one side has an index, the other gets one too."""
    folder, (single, index) = destination(new), naming.entries
    if entry == index and (folder / single).is_file():
        _add_index(folder, naming, new.parent)
        (folder / single).unlink()
    elif entry == single and (folder / index).is_file():
        _add_index(new, naming, new.parent)


def _add_index(folder: Path, naming: Naming, draft: Path) -> None:
    (single, index), shard = naming.entries, naming.file("-00001-of-00001")
    with safetensors.safe_open(folder / single, "pt") as file:
        (draft / index).write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(file.keys(), shard)}))
    sync(draft / index)
    (folder / shard).unlink(missing_ok=True)
    _second_name(folder / single, folder / shard)
    (draft / index).replace(folder / index)
