"""Draw the manual's charts from the JSON that `peers` and `estimates` write."""

import argparse
import json
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes

from benchmarks.contestants import CONTESTANTS
from benchmarks.estimates import STEPS
from benchmarks.reporting import save_svg
from benchmarks.workloads import WORKLOADS

_BOUNDS = {"limit": ("black", "-"), "matmuls": ("tab:red", "--"), "memory": ("tab:green", ":")}


def speed(runs: list[dict[str, Any]], file: Path) -> None:
    """A row for each run, and a column for each workload."""
    entered = [{name for times in run["milliseconds"].values() for name in times} - set(_BOUNDS) for run in runs]
    heights = [len(names) + 5 for names in entered]
    figure = pyplot.figure(figsize=(10, 0.24 * sum(heights)), layout="constrained")
    rows = figure.subfigures(len(runs), squeeze=False, height_ratios=heights)[:, 0]
    for row, run, names in zip(rows, runs, entered, strict=True):
        row.suptitle(f"{run['model']}, {run['dtype']}", weight="bold")
        order = [name for name in CONTESTANTS if name in names]
        panels = row.subplots(1, len(run["milliseconds"]), sharey=True, squeeze=False)[0]
        for panel, (workload, times) in zip(panels, run["milliseconds"].items(), strict=True):
            _bars(panel, order, times)
            panel.set_title(WORKLOADS[workload].title.replace("`", ""), size="medium")
        panels[0].set_yticks(range(len(order)), [CONTESTANTS[name].title.replace("`", "") for name in order])
        panels[0].invert_yaxis()
    legend = "Bars: median time as a multiple of the limit, with quartiles. Shorter is better."
    figure.legend(*rows[0].axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, title=legend)
    save_svg(figure, file)


def _bars(panel: Axes, order: list[str], times: dict[str, list[float]]) -> None:
    limit = median(times["limit"])
    for place, name in enumerate(order):
        if name in times:
            multiples = [time / limit for time in times[name]]
            low, middle, high = quantiles(multiples, method="inclusive") if len(multiples) > 1 else multiples * 3
            color = "tab:blue" if name.startswith("codegen") else "silver"
            bar = panel.barh(place, middle, xerr=[[middle - low], [high - middle]], color=color, ecolor="dimgrey")
            panel.bar_label(bar, [f"{middle:.2f}"], padding=3, size="small", bbox={"fc": "white", "lw": 0, "pad": 1})
    for name, (color, style) in _BOUNDS.items():
        if name in times:
            label = CONTESTANTS[name].title
            panel.axvline(median(times[name]) / limit, color=color, linestyle=style, linewidth=1.2, label=label)
    panel.margins(x=0.18)


def estimates(estimated: dict[str, Any], file: Path) -> None:
    rows = estimated["estimated_seconds"]
    ranks = [row["ranks"] for row in rows]
    figure, panels = pyplot.subplots(1, len(STEPS), figsize=(10, 3.4), layout="constrained")
    figure.suptitle("Estimates, not measurements", weight="bold")
    for panel, (step, title) in zip(panels, STEPS.items(), strict=True):
        for part, marker in (("total", "o"), ("compute", "x"), ("communication", "s")):
            panel.loglog(ranks, [row[step][part] for row in rows], f"{marker}--", fillstyle="none", label=part)
        panel.set(title=title, xlabel="ranks", ylabel="estimated seconds")
        panel.set_xticks(ranks, map(str, ranks))
        panel.set_xticks([], minor=True)
    panels[0].legend()
    save_svg(figure, file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="files of `peers`, or one file of `estimates`")
    parser.add_argument("-o", "--out", type=Path, required=True, metavar="SVG")
    args = parser.parse_args()
    results = [json.loads(file.read_bytes()) for file in args.results]
    if all("milliseconds" in result and "model" in result for result in results):
        speed(results, args.out)
    elif len(results) == 1 and "estimated_seconds" in results[0]:
        estimates(results[0], args.out)
    else:
        parser.error("give files of `peers --json`, or one file of `estimates --json`")


if __name__ == "__main__":
    main()
