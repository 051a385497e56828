"""The report as a terminal table."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from codegen.check.explain.report import Report
from codegen.check.explain.sizes import shown


def print_report(report: Report, console: Console) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("Boundary", "Form", "Transitions", "Gradient sums"):
        table.add_column(heading, overflow="fold", no_wrap=heading == "Form")
    for heading in ("Params\nper rank", "Sent per\ntoken"):
        table.add_column(heading, justify="right", no_wrap=True)
    for group in report.boundaries:
        names = _text(*group.patterns, style="bold") + _text("", f"{len(group.modules)} x {group.class_name or '?'}")
        names += _text("", *(f"{name} {layout}" for name, layout in group.parameters.items()), style="dim")
        table.add_row(
            names,
            _text(group.form),
            _text(*map(str, group.transitions), *(f"calls {target}" for target in group.injected)),
            _text(*group.gradient_sums),
            shown(group.parameter_bytes_per_rank),
            shown(group.bytes_per_token),
        )
        table.add_row()
    if report.parameter_bytes_outside_boundaries:
        table.add_row("everything else", "", "", "", shown(report.parameter_bytes_outside_boundaries), "")
    table.add_row(
        "total", "", "", "", shown(report.parameter_bytes_per_rank), shown(report.bytes_per_token), style="bold"
    )
    table.add_row("in one process", "", "", "", shown(report.parameter_bytes), "")

    console.print(_text(report.title, "", style="bold"), table, _text("", report.method, style="dim"), sep="\n")
    if report.replicated:
        console.print("\nReplicated", style="bold")
    for reason, patterns in report.replicated.items():
        console.print(_text(f"  {', '.join(patterns)}: {reason}"))
    if report.findings:
        console.print("\nThis plan is unsound", style="bold red")
    for finding in report.findings:
        console.print(_text(f"  {finding.where}: {finding.cause} [{finding.kind}]", f"    fix: {finding.fix}"))


def printable(text: str) -> str:
    """Plan text with its control characters spelt out, so that it cannot drive a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _text(*lines: str, style: str = "") -> Text:
    return Text().append("\n".join(map(printable, lines)), style)
