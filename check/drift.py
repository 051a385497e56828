"""How a generated folder differs from what its plan gives today, and why."""

import difflib
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs

from codegen.emitter import render
from codegen.emitter.writer import is_ours
from codegen.plan import files
from codegen.plan.errors import PlanError
from codegen.plan.findings import Finding
from codegen.plan.folder import CODE, MANIFEST, PLAN, Manifest, read_manifest, read_text
from codegen.plan.records import ClassRecord, Plan

_FILES = (CODE, PLAN, MANIFEST)


def stored_manifest(folder: Path) -> Manifest | None:
    try:
        return read_manifest(folder)
    except PlanError:
        return None


def find_drift(
    plan: Plan, classes: Mapping[str, ClassRecord], expected: Mapping[str, str] | None, folder: Path, command: str
) -> list[Finding]:
    """`expected` is the plan rendered with `classes`, if it can be, and `command` the one that emits it."""
    if not folder.is_dir():
        return [Finding("missing-file", str(folder), "the generated folder does not exist", command)]
    found = {name: read_text(folder / name) for name in _FILES if (folder / name).is_file()}
    if foreign := [name for name in found if found[name] != (expected or {}).get(name) and not is_ours(folder, name)]:
        command = f"{_removal([folder / name for name in foreign])} && {command}"
    findings = [
        Finding("missing-file", str(folder / name), "this generated file is missing", command)
        for name in _FILES
        if name not in found
    ]
    if found != expected:
        findings += _Comparison(plan, classes, expected or {}, found, folder, command).findings()
    strays = sorted(path for path in folder.iterdir() if path.name not in (*_FILES, "__pycache__"))
    return findings + [Finding("stray-file", str(path), "emit did not write this", _removal([path])) for path in strays]


def _removal(paths: list[Path]) -> str:
    return shlex.join(["rm", *(["-r"] if any(path.is_dir() for path in paths) else []), "--", *map(str, paths)])


@attrs.define
class _Comparison:
    """Three states of each file: as found, as the manifest says it was emitted, and as it would be now."""

    _plan: Plan
    _classes: Mapping[str, ClassRecord]
    _expected: Mapping[str, str]
    _found: Mapping[str, str]
    _folder: Path
    _command: str
    _shown: set[str] = attrs.field(factory=set)

    def findings(self) -> list[Finding]:
        manifest = stored_manifest(self._folder)
        findings = list(self._causes(manifest)) if manifest else []
        differing = [name for name, text in self._found.items() if text != self._expected.get(name, text)]
        # Without a manifest there is no telling why; and a file that nothing above explains is drift all the same.
        for name in differing:
            if name == MANIFEST and not manifest:
                findings.append(self._finding("hand-edit", name, "it is no longer a valid manifest", name))
            elif name not in self._shown and not (name == MANIFEST and findings):
                kind = "hand-edit" if name == MANIFEST else "stale-file"
                findings.append(self._finding(kind, name, "it differs from what the plan gives", name))
        return findings

    def _causes(self, manifest: Manifest) -> Iterator[Finding]:
        intact = {name for name, text in self._found.items() if files.digest(text) == manifest.files.get(name)}
        for name in (CODE, PLAN):
            if name in self._found and name not in intact and self._found[name] != self._expected.get(name):
                yield self._finding("hand-edit", name, "it was edited by hand after it was emitted", name)

        current = files.dumps(self._plan)
        stored = self._stored_plan() if PLAN in intact else None
        if stored is None and files.digest(current) == manifest.files.get(PLAN):
            stored = self._plan
        if self._found.get(PLAN) != current and (stored is None or files.dumps(stored) != current):
            yield self._finding("changed-plan", PLAN, "the plan changed after this was emitted", PLAN, CODE)

        for name, was in sorted(manifest.classes.items()):
            now = self._classes.get(name, was)
            if now != was:
                yield self._finding("changed-source", CODE, _source_change(was, now), CODE, MANIFEST)

        if stored is not None and _digests_today(stored, manifest) != manifest.files:
            cause = "another version of parallel-codegen emitted this; run emit to bring it up to date"
            yield self._finding("changed-generator", CODE, cause, CODE, PLAN)

    def _stored_plan(self) -> Plan | None:
        try:
            return files.load(self._folder / PLAN)
        except PlanError:
            return None

    def _finding(self, kind: str, name: str, cause: str, *diffed: str) -> Finding:
        """Each file's diff is shown once, under the first cause that touches it."""
        fresh = [other for other in diffed if other not in self._shown and other in self._found]
        self._shown.update(fresh)
        return Finding(kind, str(self._folder / name), cause, self._command, "".join(map(self._diff, fresh)))

    def _diff(self, name: str) -> str:
        path, found = (self._folder / name).as_posix(), self._found[name]
        before, after = (text.splitlines(keepends=True) for text in (found, self._expected.get(name, found)))
        lines = difflib.unified_diff(before, after, path, f"{path} (from the plan)")
        return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def _digests_today(stored: Plan, manifest: Manifest) -> dict[str, str] | None:
    try:
        texts = render(stored, manifest.classes)
    except PlanError:
        return None
    return {name: files.digest(texts[name]) for name in (CODE, PLAN)}


def _source_change(was: ClassRecord, now: ClassRecord) -> str:
    if (was.module, was.qualname) != (now.module, now.qualname):
        return f"{was.module}.{was.qualname} is now {now.module}.{now.qualname}"
    if was.signature != now.signature:
        return f"{now.module}.{now.qualname}.forward took ({was.signature}) and now takes ({now.signature})"
    return f"the source of {now.module}.{now.qualname}, or of something that it uses, changed"
