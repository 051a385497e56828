"""What `bench-bw` prints. Whatever was not measured is a dash, or null in JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
from rich.table import Column, Table

from codegen.cli.terminal import console
from codegen.plan.findings import printable
from codegen.runtime.transport.profile.decisions import Decisions, overlap_gain, size_text
from codegen.runtime.transport.profile.records import Pair, Profile, Run, Sample

_DASH = "-"
_RATES = "link\nalone", "compute\nalone", "link\ncontended", "compute\ncontended", "link's\nshare"


def show(profile: Profile, decisions: Sequence[Decisions], notes: Sequence[str]) -> None:
    first = profile.runs[0]
    skews = [f"skewed by {', '.join(first.skewed_by)}"] * bool(first.skewed_by)
    print(*map(printable, (f"{first.dtype}, {first.setup}", *skews, *notes)), sep="\n")
    print("Rates are one rank's, in GB/s. A * marks the algorithm that install will choose.")
    for run, decided in zip(profile.runs, decisions, strict=True):
        compute = run.compute
        print(
            f"\n{run.transport}: compute alone streams {_rate(compute.bytes_per_second)} GB/s over "
            f"{size_text(compute.streamed_bytes)}, and runs matmuls at {_rate(compute.flops_per_second)} GFLOP/s"
        )
        for collective in dict.fromkeys(sample.collective for sample in run.samples):
            print(f"\n{collective} via {run.transport}: {decided.algorithms.get(collective, _DASH)}")
            table = _table(Column("algorithm", overflow="fold"), "size", "us\nalone", *_RATES, "overlap\ngain")
            for sample in run.samples:
                if sample.collective == collective:
                    table.add_row(*_cells(run, sample, decided))
            console().print(table)
        paying = [size_text(size) for size in sorted({s.bytes for s in run.samples}) if decided.overlap.at(size).pays]
        print(f"\noverlapping all_reduce via {run.transport} with compute pays at {', '.join(paying) or 'no size'}")

    print("\noffloaded experts: fetched from pinned memory (link), or streamed by the CPU (compute); needs CUDA")
    table = _table(*_RATES[:-1], "share worth\nfetching", "verdict")
    for offload in profile.offloads:
        alone, verdict = offload.alone, f"{offload.verdict} at --threshold {offload.threshold:g}"
        table.add_row(_rate(alone.link), _rate(alone.compute), *_pair_cells(offload.contended), verdict)
    if not profile.offloads:
        table.add_row(*[_DASH] * len(table.columns))
    console().print(table)


def as_json(profile: Profile, decisions: Sequence[Decisions], notes: Sequence[str]) -> dict[str, Any]:
    data = attrs.asdict(profile)
    for entry, run, decided in zip(data["runs"], profile.runs, decisions, strict=True):
        entry["decisions"] = attrs.asdict(decided)
        for row, sample in zip(entry["samples"], run.samples, strict=True):
            row |= {"share": sample.contended and sample.contended.share, "chosen": _chosen(sample, decided)}
    for entry, offload in zip(data["offloads"], profile.offloads, strict=True):
        entry |= {"share": offload.contended.share, "verdict": offload.verdict}
    return {**data, "notes": list(notes)}


def _table(*columns: str | Column) -> Table:
    shown = (Column(column, justify="right") if isinstance(column, str) else column for column in columns)
    return Table(*shown, box=None, pad_edge=False)


def _chosen(sample: Sample, decided: Decisions) -> bool:
    table = decided.algorithms.get(sample.collective)
    return table is not None and table.at(sample.bytes) == sample.algorithm


def _cells(run: Run, sample: Sample, decided: Decisions) -> Iterator[str]:
    yield f"{'*' if _chosen(sample, decided) else ' '} {sample.algorithm}"
    yield from (size_text(sample.bytes), f"{sample.bytes / sample.link * 1e6:,.1f}")
    yield from (_rate(sample.link), _rate(run.compute.bytes_per_second), *_pair_cells(sample.contended))
    gain = overlap_gain(run, sample)
    yield _DASH if gain is None else f"{gain:.2f}"


def _pair_cells(pair: Pair | None) -> Sequence[str]:
    return [_DASH] * 3 if pair is None else (_rate(pair.link), _rate(pair.compute), f"{_digits(100 * pair.share)}%")


def _rate(per_second: float) -> str:
    return _digits(per_second / 1e9)


def _digits(value: float) -> str:
    """Three significant ones, so that nothing measured prints as zero."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")
