"""Check that plans are sound and that their generated folders are up to date."""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator

import attrs

from codegen.check.preflight import Report, check_plan
from codegen.plan.errors import PlanError
from codegen.plan.findings import Finding, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plans", metavar="PLAN", nargs="+", help="one or more plan files")
    parser.add_argument("-o", "--output", metavar="DIR", help="the folder (default: generated/ beside each plan)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--github", action="store_true", help="add GitHub annotations (the default in GitHub Actions)")
    parser.add_argument("--strict", action="store_true", help="fail if the source of a class cannot be read")


def run(args: argparse.Namespace) -> int:
    if args.output and len(args.plans) > 1:
        raise PlanError("-o names the folder of one plan; with several, each uses generated/ beside it")
    reports, errors = [], {}
    for path in args.plans:
        try:
            reports.append(check_plan(path, args.output))
        except (PlanError, OSError) as error:  # One unreadable plan must not hide the findings of the others.
            errors[path] = str(error)
    passed = all(report.passed(args.strict) for report in reports)
    if args.json:
        plans = [{**attrs.asdict(report), "ok": report.passed(args.strict)} for report in reports]
        plans += [{"plan": path, "ok": False, "error": error} for path, error in errors.items()]
        print(json.dumps({"ok": passed and not errors, "plans": plans}, indent=2))
    else:
        for report in reports:
            print(*_text(report, args.strict), sep="\n")
    if args.github or os.environ.get("GITHUB_ACTIONS") == "true":
        annotations = [line for report in reports for line in _annotations(report, args.strict)]
        annotations += [_annotation("error", path, "unreadable", error) for path, error in errors.items()]
        for line in annotations:
            print(line, file=sys.stderr if args.json else sys.stdout)
    if errors:
        raise PlanError("\n".join(errors.values()))
    return 0 if passed else 1


def _text(report: Report, strict: bool) -> Iterator[str]:
    labelled = (("error", report.findings), ("not checked", report.not_checked), ("note", report.notes))
    for label, findings in labelled:
        for finding in findings:
            yield printable(f"{label}: {finding.where}: {finding.cause} [{finding.kind}]")
            yield printable(f"  fix: {finding.fix}")
            yield from map(printable, finding.diff.splitlines())
    if count := len(report.findings):
        verdict = f"{count} finding{'s' * (count > 1)}"
    elif report.not_checked:
        verdict = "some source was not checked" + (", which --strict refuses" if strict else "; the rest is in order")
    else:
        verdict = f"sound, and {report.folder} is up to date"
    yield printable(f"{report.plan}: {verdict}")


def _annotations(report: Report, strict: bool) -> Iterator[str]:
    levels = (("error", report.findings), ("error" if strict else "warning", report.not_checked))
    for level, findings in (*levels, ("notice", report.notes)):
        for finding in findings:
            in_folder = finding.where.startswith(report.folder + os.sep)
            file = finding.where if in_folder else report.plan
            yield _annotation(level, file, finding.kind, f"{finding}\n{finding.diff}".rstrip(), _first_change(finding))


def _first_change(finding: Finding) -> int:
    """The line of the finding's own file at which its diff begins to differ."""
    start = re.match(r"--- (.*)\n.*\n@@ -(\d+).*\n((?: .*\n)*)", finding.diff)
    if not start or start[1] != finding.where.replace(os.sep, "/"):
        return 1
    return max(1, int(start[2]) + start[3].count("\n"))


def _annotation(level: str, file: str, title: str, message: str, line: int = 1) -> str:
    file, title = (_percent_encoded(text, "%\r\n:,") for text in (file, f"codegen check: {title}"))
    data = _percent_encoded("\n".join(map(printable, message.split("\n"))), "%\r\n")
    return f"::{level} file={file},line={line},title={title}::{data}"


def _percent_encoded(text: str, special: str) -> str:
    return text.translate({ord(char): f"%{ord(char):02X}" for char in special})
