"""Replacing a folder's checkpoint so that, at every moment, it holds the old one or the new one.

Only renames and links of files are used, so this also holds on a network file system and in a mount point.
"""

import json
import os
import re
import shutil
import uuid
from pathlib import Path

CONFIG = "config.json"
_PREFIX = ".saving-"
# transformers reads the weights from the file that the config names under this key.
REDIRECT = "transformers_weights"


def begin(folder: Path) -> Path:
    """An empty draft in the folder. What killed saves have left is removed."""
    folder.mkdir(parents=True, exist_ok=True)
    remove_unused(folder)
    draft = folder / f"{_PREFIX}{uuid.uuid4().hex[:12]}"
    draft.mkdir()
    return draft


def publish(draft: Path, entry: str | None = None, variant: str | None = None) -> None:
    """`entry` is the file of a model's weights, or their index."""
    folder = draft.parent
    files = [path.relative_to(draft) for path in draft.rglob("*") if path.is_file()]
    # A reader starts from the config, and goes on to the entry.
    files.sort(key=lambda name: (name.name.endswith(CONFIG), str(name) == CONFIG, str(name) == entry))
    for name in files:
        sync(draft / name)
    stale = [path for path in _weights_in(folder, variant) if not (draft / path.name).exists()] if entry else []

    redirected = bool(entry) and _takes_several_steps(draft, stale)
    if entry and redirected:
        _redirect(draft, entry)
    for name in files:
        (folder / name).parent.mkdir(exist_ok=True)
        if str(name) == CONFIG:
            while stale:
                stale.pop().unlink()
        if redirected and name.suffix == ".safetensors":
            os.link(draft / name, draft / "link")
            (draft / "link").replace(folder / name)
        else:
            (draft / name).replace(folder / name)
    for path in stale:
        path.unlink()
    sync(folder)
    remove_unused(folder)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _takes_several_steps(draft: Path, stale: list[Path]) -> bool:
    old, new = draft.parent / CONFIG, draft / CONFIG
    if not (old.is_file() and new.is_file()):
        return False
    return bool(stale) or len(list(draft.glob("*.safetensors"))) > 1 or old.read_bytes() != new.read_bytes()


def _redirect(draft: Path, entry: str) -> None:
    """One rename makes the draft the folder's checkpoint, and leaves the usual names free to be replaced."""
    if entry.endswith(".json"):
        index = json.loads((draft / entry).read_bytes())
        index["weight_map"] = {name: f"{draft.name}/{file}" for name, file in index["weight_map"].items()}
        entry = "draft.safetensors.index.json"
        (draft / entry).write_text(json.dumps(index))
        sync(draft / entry)
    config = json.loads((draft / CONFIG).read_bytes()) | {REDIRECT: f"{draft.name}/{entry}"}
    (draft / "redirect").write_text(json.dumps(config, indent=2))
    sync(draft / "redirect")
    sync(draft)
    (draft / "redirect").replace(draft.parent / CONFIG)
    sync(draft.parent)


def _weights_in(folder: Path, variant: str | None) -> list[Path]:
    tag = re.escape(f".{variant}" if variant else "")
    pattern = rf"model{tag}(-\d{{5}}-of-\d{{5}})?\.safetensors|model\.safetensors\.index{tag}\.json"
    return [path for path in folder.iterdir() if re.fullmatch(pattern, path.name)]


def remove_unused(folder: Path) -> None:
    config = (folder / CONFIG).read_bytes() if (folder / CONFIG).is_file() else b""
    for draft in folder.glob(f"{_PREFIX}*"):
        if draft.name.encode() not in config:
            shutil.rmtree(draft, ignore_errors=True)
