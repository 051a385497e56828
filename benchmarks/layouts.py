"""Compare the estimates of `layouts` with real runs on two local ranks: peak memory, step time, and its choice."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import attrs

import codegen
from benchmarks.layouts_cases import HELD_OUT, TUNING, Case
from benchmarks.layouts_runs import RETURNING_MALLOC, peak_bytes, times
from benchmarks.reporting import positive, print_table, save_json, save_svg, verdict
from codegen.check.layouts.candidate import Candidate
from codegen.check.layouts.estimator import Estimator
from codegen.check.layouts.search import best_of_each_mesh, search
from codegen.check.layouts.wording import layout_text
from codegen.cli import layouts as command
from codegen.cli import main as run_command
from codegen.frontend.reuse import reusing
from codegen.harness.ranks import LocalRanks

RANKS = 2
Pair = dict[str, Any]


def estimator_for(arguments: Sequence[str]) -> Estimator:
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.estimator_for(parser.parse_args(arguments))


def pairs_of(
    case: Case, profile: Path, timed: LocalRanks, sized: LocalRanks, rounds: int, folder: Path
) -> Iterator[Pair]:
    """One for each row of the table that `layouts` prints, in its order."""
    name = case.model if isinstance(case.model, str) else str(folder)
    (folder / "config.json").write_text(json.dumps(case.model))
    estimator = estimator_for([name, "--ranks", str(RANKS), "--profile", str(profile), *case.options.split()])
    with reusing():
        job, rows = estimator.job, best_of_each_mesh(search(estimator).candidates)
    if not job.trains:  # generate() reads all of a replica's prompts at once
        rows = [_reading_at_once(estimator, each) for each in rows]
    layouts = [
        (each.layout, codegen.emit(codegen.freeze(name, **each.layout.freeze_options), folder / f"generated_{at}"))
        for at, each in enumerate(rows)
    ]
    with mock.patch.dict(os.environ, RETURNING_MALLOC):
        peaks = [max(sized.run(peak_bytes, name, job, *each)) for each in layouts]
    taken = zip(*timed.run(times, name, job, layouts, rounds), strict=True)
    for each, peak, by_rank in zip(rows, peaks, taken, strict=True):
        yield {
            "case": case.name,
            "trains": job.trains,
            "layout": layout_text(each.layout, job),
            "predicted": {"bytes": each.memory.total, "seconds": each.step_seconds},
            "measured": {"bytes": peak, "seconds": median(map(max, *by_rank))},
        }


def _reading_at_once(estimator: Estimator, candidate: Candidate) -> Candidate:
    layout = attrs.evolve(candidate.layout, micro_batch=estimator.job.batch // candidate.layout.dp)
    return estimator.estimate(layout, exact=True)


def error(pair: Pair, figure: str) -> float:
    return float(pair["predicted"][figure] / pair["measured"][figure] - 1)


def summary(pairs: Sequence[Pair]) -> dict[str, Any]:
    """The largest errors, and for each case how much slower the chosen layout ran than the fastest."""
    taken = {pair["case"]: [it["measured"]["seconds"] for it in pairs if it["case"] == pair["case"]] for pair in pairs}

    def largest(figure: str, among: Sequence[Pair]) -> float:
        return max((abs(error(pair, figure)) for pair in among), default=0.0)

    return {
        "memory": largest("bytes", pairs),
        "training_time": largest("seconds", [pair for pair in pairs if pair["trains"]]),
        "serving_time": largest("seconds", [pair for pair in pairs if not pair["trains"]]),
        "choices": {case: own[0] / min(own) - 1 for case, own in taken.items()},
    }


def plot(pairs: Sequence[Pair], file: Path) -> None:
    from matplotlib import pyplot, ticker

    figure, panels = pyplot.subplots(1, 2, figsize=(10, 4.8), layout="constrained")
    for panel, name, title, unit in zip(
        panels, ("bytes", "seconds"), ("Peak memory, MB", "Step or token, ms"), (1e6, 1e-3), strict=True
    ):
        values = [pair[side][name] / unit for pair in pairs for side in ("measured", "predicted")]
        ends = [min(values) / 1.2, max(values) * 1.2]
        panel.fill_between(ends, [0.9 * end for end in ends], [1.1 * end for end in ends], color="gainsboro")
        panel.plot(ends, ends, color="black", linewidth=0.8)
        for case in dict.fromkeys(pair["case"] for pair in pairs):
            own = [pair for pair in pairs if pair["case"] == case]
            panel.scatter(*([it[side][name] / unit for it in own] for side in ("measured", "predicted")), label=case)
        panel.set(title=title, xlabel="measured", ylabel="predicted", xscale="log", yscale="log", xlim=ends, ylim=ends)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 3, 5)))
            axis.set_major_formatter(ticker.ScalarFormatter())
            axis.set_minor_formatter(ticker.NullFormatter())
    panels[0].legend(title="The band is 10% each way.")
    save_svg(figure, file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", type=Path, metavar="FILE", help="of this machine (default: run bench-bw first)")
    parser.add_argument("--tuning", action="store_true", help="the cases that the estimator was developed against")
    parser.add_argument("--only", nargs="+", metavar="CASE", help="of these names")
    parser.add_argument("--rounds", type=positive, default=15)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw predicted against measured, as SVG")
    args = parser.parse_args()
    cases = [case for case in (TUNING if args.tuning else HELD_OUT) if not args.only or case.name in args.only]
    if not cases:
        parser.error("there is no such case")

    pairs: list[Pair] = []
    timed, sized = (LocalRanks(RANKS, timeout=600) for _ in range(2))
    with tempfile.TemporaryDirectory() as parent, timed, sized:
        profile = args.profile or Path(parent, "profile.json")
        if not args.profile and run_command(["bench-bw", "--ranks", str(RANKS), "--out", str(profile)]):
            sys.exit(1)
        hardware = json.loads(profile.read_text())["runs"][0]["setup"]["hardware"]
        for case in cases:
            print(f"running {case.name}", file=sys.stderr)
            pairs += pairs_of(case, profile, timed, sized, args.rounds, Path(tempfile.mkdtemp(dir=parent)))

    def cells(pair: Pair) -> Iterator[str]:
        for figure, unit in (("bytes", 1e6), ("seconds", 1e-3)):
            yield from (f"{pair[side][figure] / unit:.0f}" for side in ("predicted", "measured"))
            yield f"{error(pair, figure):+.1%}"

    header = ["Model", "Layout", "Predicted MB", "Measured", "Error", "Predicted ms", "Measured", "Error"]
    print_table(header, [[pair["case"], pair["layout"], *cells(pair)] for pair in pairs])
    errors = summary(pairs)
    print(verdict(f"the largest error of memory in {len(pairs)} pairs", errors["memory"], 0.1))
    for case_name, slower in errors["choices"].items():
        print(verdict(f"for {case_name}, the chosen layout's time above the fastest", slower, 0.1))
    print(f"- the largest error of time: {errors['training_time']:.1%}, and in serving {errors['serving_time']:.1%}")
    if args.json:
        save_json({"hardware": hardware, "rounds": args.rounds, "errors": errors, "pairs": pairs}, args.json)
    if args.plot:
        plot(pairs, args.plot)


if __name__ == "__main__":
    main()
