"""The report as a terminal table."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from codegen.check.explain.report import Group, Report
from codegen.check.explain.sizes import shown
from codegen.plan.findings import escaped

_WIDE = 130


def print_report(report: Report, console: Console) -> None:
    # Six columns would shred the paths in a narrow terminal, so there the words share one.
    narrow = console.width < _WIDE
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("Boundary",) if narrow else ("Boundary", "Form", "Transitions", "Gradient sums"):
        table.add_column(heading, overflow="fold", no_wrap=heading == "Form")
    for heading in ("Params\nper rank", "Sent per\ntoken"):
        table.add_column(heading, justify="right", no_wrap=True)
    blank = [""] * (len(table.columns) - 3)
    for group in report.boundaries:
        cells = _cells(group, narrow)
        table.add_row(*cells, shown(group.parameter_bytes_per_rank), shown(group.bytes_per_token))
        table.add_row()
    if report.parameter_bytes_outside_boundaries:
        table.add_row("everything else", *blank, shown(report.parameter_bytes_outside_boundaries))
    total = "total of all stages" if report.stages else "total"
    table.add_row(total, *blank, shown(report.total_of_rows), shown(report.bytes_per_token), style="bold")
    if report.stages:
        table.add_row("on the fullest rank", *blank, shown(report.parameter_bytes_per_rank), style="bold")
    if report.offloaded_bytes_per_rank != 0:
        table.add_row("of which in host memory", *blank, shown(report.offloaded_bytes_per_rank))
    table.add_row("in one process", *blank, shown(report.parameter_bytes))

    console.print(_text(report.title, "", style="bold"), table, _text("", report.method, style="dim"), sep="\n")
    if report.stages:
        console.print("", _stage_table(report), sep="\n")
    parts = report.memory | {"total": report.total_memory}
    console.print("\nMemory of the fullest rank", style="bold")
    console.print(_text(*(f"  {part:<12}{shown(size):>11}" for part, size in parts.items())))
    console.print(_text(report.memory_method, style="dim"))
    if report.replicated:
        console.print("\nReplicated", style="bold")
    for reason, patterns in report.replicated.items():
        console.print(_text(f"  {', '.join(patterns)}: {reason}"))
    if report.findings:
        console.print("\nThis plan is unsound", style="bold red")
    for finding in report.findings:
        console.print(_text(f"  {finding.where}: {finding.cause} [{finding.kind}]", f"    fix: {finding.fix}"))


def _stage_table(report: Report) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("Stage", "Rank", "Modules, and what they send", "Weights", "Matmuls", "Params\nper rank"):
        is_text = heading.startswith("Modules")
        table.add_column(heading, justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text)
    for at, stage in enumerate(report.stages):
        sums = (f"gradient sum on pp: {name}" for name in stage.copied)
        text = _text(", ".join(stage.modules), style="bold") + _text("", *map(str, stage.sends), *sums)
        shares = f"{stage.share_of_weights:.1%}", f"{stage.share_of_matmuls:.1%}"
        table.add_row(str(at), str(stage.rank), text, *shares, shown(stage.parameter_bytes_per_rank))
    return table


def _cells(group: Group, narrow: bool) -> list[Text]:
    kind = f"{len(group.modules)} x {group.class_name or '?'}" + (f", {group.form}" if narrow else "")
    shards = _text("", *(f"{name} {layout}" for name, layout in group.parameters.items()), style="dim")
    name = _text(*group.patterns, style="bold") + _text("", kind) + shards
    moves = [*group.unmoved, *map(str, group.transitions), *(f"calls {target}" for target in group.injected)]
    moves += ["fetches its experts from host memory"] * group.offloaded
    if narrow:
        return [name + _text("", *moves, *(f"gradient sum on {line}" for line in group.gradient_sums))]
    return [name, _text(group.form), _text(*moves), _text(*group.gradient_sums)]


def _text(*lines: str, style: str = "") -> Text:
    return Text().append("\n".join(map(escaped, lines)), style)
