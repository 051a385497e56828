"""Show what a plan does: its boundaries, collectives, gradient sums and sizes."""

import argparse
import json
import textwrap
from pathlib import Path

import attrs

from codegen.check.explain import Report, build_report, print_report, render_page
from codegen.cli.terminal import console
from codegen.emitter import render, resolve_classes
from codegen.plan import Plan, load
from codegen.plan.errors import PlanError
from codegen.plan.folder import CODE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN", help="the plan file")
    parser.add_argument("--html", metavar="FILE", help="also write a page with the graph and the generated code")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    plan = load(args.plan)
    report = build_report(plan)
    if args.html:
        _write(Path(args.html), render_page(plan, report, _code(plan, report)), Path(args.plan))
    if args.json:
        print(json.dumps(attrs.asdict(report), indent=2))
    else:
        print_report(report, console())
    return 1 if report.findings else 0


def _code(plan: Plan, report: Report) -> str:
    if report.findings:
        return "# emit refuses an unsound plan."
    try:
        return render(plan, resolve_classes(plan)[0])[CODE]
    except PlanError as error:
        return textwrap.indent(f"emit fails here:\n{error}", "# ")


def _write(path: Path, page: str, plan: Path) -> None:
    if path.exists() and path.samefile(plan):
        raise PlanError(f"--html {path} would overwrite the plan; choose another file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(page.encode(errors="backslashreplace"))
    except OSError as error:
        raise PlanError(f"cannot write {path}: {error.strerror}") from None
