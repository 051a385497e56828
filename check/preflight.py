"""What `emit` and `check` do with a plan: soundness first, then the generated folder. No torch is needed."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

import attrs

from codegen.check.drift import find_drift, stored_manifest
from codegen.check.soundness import find_unsound
from codegen.emitter import render, resolve_classes, write
from codegen.emitter.signatures import parse_signature
from codegen.emitter.source import is_gone
from codegen.plan import files
from codegen.plan.configs import config_digest, config_file, located, read_config
from codegen.plan.errors import PlanError, UnsoundPlanError
from codegen.plan.findings import FREEZE_AGAIN, UPDATE, Finding
from codegen.plan.folder import PLAN
from codegen.plan.records import ClassRecord, FreezeCall, Plan

PathLike = str | os.PathLike[str]


@attrs.frozen
class Report:
    """`findings` fail the check, `not_checked` fails a strict one, and `notes` never do."""

    plan: str
    folder: str
    findings: tuple[Finding, ...]
    not_checked: tuple[Finding, ...]
    notes: tuple[Finding, ...]

    def passed(self, strict: bool = False) -> bool:
        return not self.findings and not (strict and self.not_checked)


def default_folder(plan_path: PathLike) -> Path:
    return Path(plan_path).parent / "generated"


def emit_checked(plan: files.PlanLike, folder: PathLike) -> Path:
    """Write the plan's generated folder, unless the plan is unsound."""
    target, loaded = Path(folder), files.load(plan)
    if isinstance(plan, str | os.PathLike) and Path(plan).resolve().parent == target.resolve():
        raise PlanError(f"{folder} holds the plan itself; generated code needs a folder of its own")
    classes, unread = _classes(loaded, target)
    if findings := [*_gone(classes, unread), *find_unsound(loaded, signatures=_signatures(classes))]:
        raise UnsoundPlanError("\n".join(["the plan is unsound, so nothing was written:", *map(str, findings)]))
    write(render(loaded, classes), target)
    return target


def check_plan(plan_path: PathLike, folder: PathLike | None = None) -> Report:
    """Everything that is wrong with a plan and its generated folder. Nothing is written."""
    plan = files.load(plan_path)
    target = default_folder(plan_path) if folder is None else Path(folder)
    classes, unread = _classes(plan, target)
    gone = _gone(classes, unread)
    findings = [*gone, *find_unsound(plan, signatures=_signatures(classes))]
    try:
        expected = render(plan, classes)
    except PlanError as error:
        expected = None
        if not findings:
            findings.append(Finding("cannot-emit", os.fspath(plan_path), str(error), "mend that, then emit again"))
    emit = shlex.join(["python", "-m", "codegen", "emit", _argument(plan_path), "-o", _argument(target)])
    update = UPDATE.replace(PLAN, shlex.quote(_argument(plan_path)))
    findings += [*find_drift(plan, classes, expected, target, emit), *_changed_config(plan, Path(plan_path))]
    unread = [name for name in unread if name not in {finding.where for finding in gone}]
    notes = [] if findings else _frozen_from_older_source(plan, classes, plan_path)

    def advised(finding: Finding) -> Finding:
        is_stale = plan.source.derived and finding.kind in ("changed-source", "changed-config", "older-plan")
        fix = finding.fix.replace(UPDATE, update)
        return attrs.evolve(finding, fix=f"{update} && {fix if emit in fix else emit}" if is_stale else fix)

    not_checked = tuple(_not_checked(plan, classes, unread))
    return Report(
        os.fspath(plan_path), str(target), tuple(map(advised, findings)), not_checked, tuple(map(advised, notes))
    )


def _changed_config(plan: Plan, plan_path: Path) -> list[Finding]:
    call = plan.frozen_with or FreezeCall()
    file = config_file(located(call.model, plan_path)) if call.model and call.config_digest else None
    if file is None or config_digest(settings := read_config(file)) == call.config_digest:
        return []
    changed = [key for key, value in sorted(settings.items()) if plan.source.config.get(key, value) != value]
    cause = "it changed after the plan was frozen" + (f", in {', '.join(changed[:5])}" if changed else "")
    return [Finding("changed-config", str(file), cause, FREEZE_AGAIN)]


def _classes(plan: Plan, folder: Path) -> tuple[dict[str, ClassRecord], list[str]]:
    manifest = stored_manifest(folder)
    classes, unread = resolve_classes(plan, manifest.classes if manifest else None)
    # If the folder was emitted from this very plan, it saw the source more recently than freeze did.
    if unread and manifest and manifest.files.get(PLAN) == files.digest(files.dumps(plan)):
        for name in manifest.classes.keys() & unread:
            known = classes[name]
            classes[name] = attrs.evolve(manifest.classes[name], module=known.module, qualname=known.qualname)
    return classes, unread


def _argument(path: PathLike) -> str:
    text = os.fspath(path)
    return os.path.join(os.curdir, text) if text.startswith("-") else text


def _signatures(classes: Mapping[str, ClassRecord]) -> dict[str, str]:
    for name, record in classes.items():
        try:
            parse_signature(record.signature)
        except PlanError as error:
            raise PlanError(f"class {name[:80]!r}: {error}") from None
    return {name: record.signature for name, record in classes.items()}


def _gone(classes: Mapping[str, ClassRecord], unread: list[str]) -> list[Finding]:
    return [
        Finding("changed-source", name, f"{record.module} no longer defines {record.qualname}", FREEZE_AGAIN)
        for name, record in classes.items()
        if name in unread and is_gone(record)
    ]


def _not_checked(plan: Plan, classes: Mapping[str, ClassRecord], unread: list[str]) -> list[Finding]:
    by_module: dict[str, list[str]] = {}
    for name in unread:
        module = classes[name].module if name in classes else plan.source.module_name or "boundary_classes"
        by_module.setdefault(module, []).append(name)
    return [
        Finding(
            "not-checked",
            module,
            f"cannot read the source of {', '.join(names)}, so a change there would go unseen",
            "run check where these classes can be imported: with the model's package installed, or on PYTHONPATH",
        )
        for module, names in by_module.items()
    ]


def _frozen_from_older_source(plan: Plan, classes: Mapping[str, ClassRecord], plan_path: PathLike) -> list[Finding]:
    changed = [
        name
        for name, record in sorted(plan.source.classes.items())
        if record.fingerprint and record.fingerprint != classes[name].fingerprint
    ]
    cause = f"the source of {', '.join(changed)} changed after this plan was frozen"
    return [Finding("older-plan", os.fspath(plan_path), cause, FREEZE_AGAIN)] if changed else []
