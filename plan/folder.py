"""The generated folder: its three files, and the manifest that ties them together."""

from pathlib import Path

import attrs

from codegen.plan.convert import structure
from codegen.plan.errors import PlanError
from codegen.plan.files import check_version, read_json
from codegen.plan.records import ALWAYS, ClassRecord

FOLDER_VERSION = 1
CODE = "parallel.py"
PLAN = "plan.json"
MANIFEST = "manifest.json"


@attrs.frozen
class Manifest:
    """`files` holds the digest of each other file's text, and `classes` the source that emit read."""

    files: dict[str, str] = attrs.field(metadata=ALWAYS)
    classes: dict[str, ClassRecord] = attrs.field(factory=dict, metadata=ALWAYS)
    format_version: int = attrs.field(default=FOLDER_VERSION, metadata=ALWAYS)


def read_manifest(folder: Path) -> Manifest:
    data = read_json(folder / MANIFEST)
    try:
        check_version(data, FOLDER_VERSION)
        return structure(data, Manifest)
    except PlanError as error:
        raise PlanError(f"{folder / MANIFEST}: {error}") from None


def read_text(path: Path) -> str:
    """The text as it was emitted, whatever git or an editor did to its line ends."""
    return path.read_text(encoding="utf-8-sig", errors="replace")
