"""The last step of freeze: the finished plan must be sound, and give every gradient. What does not is replicated."""

from collections.abc import Callable, Iterable, Mapping

from codegen.frontend.gradients import Flow
from codegen.frontend.outcome import Outcome
from codegen.frontend.tracing.recording import Recording
from codegen.frontend.unreached import Unreached, find_unreached
from codegen.plan import paths
from codegen.plan.contracts import resolve
from codegen.plan.errors import PlanError
from codegen.plan.findings import Finding
from codegen.plan.placement import Shard, Zigzag
from codegen.plan.records import Entry, Plan, placement_on


class Review:
    """`weights`, and by axis `layers`, hold what the next attempt must not shard, with the reasons."""

    def __init__(self, recordings: Mapping[str, Recording], find_unsound: Callable[[Plan], Iterable[Finding]]) -> None:
        self._recordings, self._find_unsound = recordings, find_unsound
        self.weights: dict[str, str] = {}
        self.layers: dict[str, dict[str, str]] = {"tp": {}, "cp": {}}
        self._flows: dict[str, Flow] = {}

    def accepts(self, plan: Plan, outcome: Outcome) -> bool:
        sites = resolve(plan)
        self._flows = {axis: Flow(recording, plan, sites, axis) for axis, recording in self._recordings.items()}
        flaws = [(path, why, [axis]) for axis, flow in self._flows.items() for path, why in flow.flaws.items()]
        for finding in () if flaws else self._find_unsound(plan):
            where = paths.expand("" if finding.where == paths.shown("") else finding.where)
            flaws += [(path, finding.cause, ["cp", "tp"]) for path in where]
        before = self._barred_count()
        for path, why, axes in flaws:
            self._bar(outcome, path, why, axes)
        if flaws and self._barred_count() == before:
            raise PlanError(f"freeze found no sound plan: in {paths.shown(flaws[0][0])}, {flaws[0][1]}")
        return not flaws

    def unreached(self) -> Unreached:
        """Of the plan that was accepted."""
        return find_unreached((self._recordings[axis], flow) for axis, flow in self._flows.items())

    def _barred_count(self) -> int:
        return len(self.weights) + sum(map(len, self.layers.values()))

    def _bar(self, outcome: Outcome, path: str, why: str, axes: Iterable[str]) -> None:
        """Takes back the sharding that lies nearest to the flaw."""
        for axis in axes:
            layers = [at for at, entry in outcome.entries.items() if _shards_tokens(entry, axis)]
            for around in (path, *paths.ancestors(path)):
                near = [at for at in layers if paths.is_under(at, around) or paths.is_under(around, at)]
                weights = [name for name in outcome.units if axis == "tp" and paths.is_under(name, around)]
                barred, names = (self.layers[axis], near) if near else (self.weights, weights)
                if names:
                    barred.update(dict.fromkeys(names, why))
                    return


def _shards_tokens(entry: Entry, axis: str) -> bool:
    made = placement_on(entry.out_src.get(entry.out_names[0]), axis) if entry.out_names else None
    taken = [placement_on(layout, axis) for layout in entry.in_dst.values()]
    return isinstance(made, Shard | Zigzag) and made.dim == 1 and made in taken
