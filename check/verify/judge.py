"""The verdict on a run. Only the model's outputs and gradients decide it; the boundaries' samples say where."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import attrs

from codegen.check.verify.probes import Sample
from codegen.check.verify.rank import LOSS, Outcome
from codegen.check.verify.report import Agreement, Mismatch
from codegen.check.verify.subject import mesh_sizes, stage_sizes
from codegen.harness.comparison import MISSING, MODEL, Difference, Placed, compare, compare_outputs, gradient_floor
from codegen.plan import Plan, paths
from codegen.plan.context import CP
from codegen.plan.contracts import Site
from codegen.plan.placement import P, Placement, R, Shard, has_copies, part_of
from codegen.plan.records import TP
from codegen.plan.stages import layers_of

_LOGITS = "output.logits"


class Judge:
    """`named` gives a path the name that it has in the user's plan."""

    def __init__(
        self, plan: Plan, sites: Mapping[str, Site], outcomes: Sequence[Outcome], named: Callable[[str], str]
    ) -> None:
        self._plan, self._sites, self._outcomes, self._named = plan, sites, outcomes, named
        self._mesh = mesh_sizes(plan)
        self._stage_mesh = stage_sizes(plan)

    def verdict(self) -> tuple[list[Agreement], list[Mismatch]]:
        """Stops at wrong outputs of the forward, after which everything differs."""
        agreements, mismatches = [], []
        for stage in ("forward", "backward", *(["decode"] if "decode" in self._outcomes[0].wanted else [])):
            gradients = (outcome.gradients for outcome in self._outcomes)
            found = _worst(gradients) if stage == "backward" else self._outputs(stage)
            wrong = {name: each for name, each in found.items() if each.mismatch}
            largest = max((each.error for each in found.values() if not each.mismatch), default=0.0)
            agreements.append(Agreement(stage, len(found), largest))
            if wrong:
                path, cause = self._first_gradient(wrong) if stage == "backward" else self._first_value(stage, wrong)
                mismatches.append(Mismatch(stage, self._named(path), cause, tuple(map(self._named, wrong))))
                if stage == "forward":
                    break
        if not mismatches and (found := _worst(outcome.scheduled for outcome in self._outcomes)):
            errors = [each.error for each in found.values() if not each.mismatch]
            agreements.append(Agreement("schedule", len(found), max(errors, default=0.0)))
            if names := [name for name, each in found.items() if each.mismatch]:
                mismatches.append(self._scheduled(found, names))
        return agreements, mismatches

    def _scheduled(self, found: Mapping[str, Difference], wrong: Sequence[str]) -> Mismatch:
        """A plain call has agreed by now. The place is that of the first wrong gradient in backward order."""
        if LOSS in wrong:
            return Mismatch("schedule", self._named(""), str(found[LOSS]), tuple(map(self._named, wrong)))
        order = {path: at for at, path in enumerate(layers_of(self._plan))}
        name = max(reversed(wrong), key=lambda name: max(order.get(at, -1) for at in paths.ancestors(name)))
        cause = str(attrs.evolve(found[name], name=f"the gradient of {self._named(name)}"))
        place = self._around(name) or name.rpartition(".")[0]
        return Mismatch("schedule", self._named(place), cause, tuple(map(self._named, wrong)))

    def _outputs(self, stage: str) -> dict[str, Difference]:
        full, ranks = self._outcomes[0].wanted[stage].results, [each.got[stage].results for each in self._outcomes]
        got, want = ranks[0].outputs.get(_LOGITS), full.outputs.get(_LOGITS)
        narrower = got is not None and want is not None and got.shape != want.shape
        sharded = self._plan.parallel_dims.loss_parallel and narrower
        logits = [(Shard(-1) if sharded and axis == TP else R, size) for axis, size in self._mesh.items()]
        return compare_outputs(full, ranks, MODEL, {_LOGITS: logits})

    def _samples(self, stage: str) -> Iterator[tuple[Sample, list[Sample]]]:
        """Each sample of one process, with the same call's samples on the ranks of a pipeline stage that made it."""
        by_rank = [outcome.got[stage].samples for outcome in self._outcomes]
        size = math.prod(self._stage_mesh.values())
        groups = [by_rank[at : at + size] for at in range(0, len(by_rank), size)]
        for key, want in self._outcomes[0].wanted[stage].samples.items():
            group = next((group for group in groups if all(key in samples for samples in group)), None)
            if group and not self._is_undeclared_shard(want):
                parts = [samples[key] for samples in group]
                # A layer between two boundaries may work on a shard.
                if not want.is_of_layer or all(part.value.shape == want.value.shape for part in parts):
                    yield want, parts

    def _is_undeclared_shard(self, sample: Sample) -> bool:
        """Inside a layer on cp, a boundary of another axis gets this rank's tokens without saying so.

        Which tokens of a joined sequence's part a rank holds cannot be told from that part either.
        """
        if any(part_of(placement) is not None for placement in sample.placements):
            return True
        return CP in self._local_axes(sample) and sample.placements[self._plan.mesh_dim_names.index(CP)] == R

    def _first_value(self, stage: str, wrong: Mapping[str, Difference]) -> tuple[str, str]:
        previous: Sample | None = None
        for want, parts in self._samples(stage):
            what = f"the input {want.port.name!r} of {self._named(want.path)}"
            name = what if want.entering else f"its result {want.port.name!r}"
            placed = self._on_mesh(want.placements)
            if (found := compare(name, [part.value for part in parts], want.value, MODEL, placed)).mismatch:
                return self._between(previous, want.path, found) if want.entering else (want.path, str(found))
            if want.is_of_layer or (
                not want.entering and want.port.name == self._sites[want.path].entry.output_names[0]
            ):
                previous = want
        found = next(iter(wrong.values()))
        return self._between(previous, "", attrs.evolve(found, name=f"{found.name} of {self._named('')}"))

    def _between(self, previous: Sample | None, path: str, symptom: Difference) -> tuple[str, str]:
        """For a tensor that went wrong outside any boundary: a shard left by the last one is the likely cause."""
        if previous is None:
            return path, str(symptom)
        left = ", ".join(str(placement) for placement in previous.port.dst if placement != R)
        if left:
            return previous.path, f"it leaves {previous.port.name!r} as {left}, and then {symptom}"
        return path, f"{symptom}; all was equal up to the end of {self._named(previous.path)}"

    def _first_gradient(self, wrong: Mapping[str, Difference]) -> tuple[str, str]:
        samples = list(self._samples("forward"))
        tolerance = attrs.evolve(MODEL, floor=gradient_floor(sample.gradient for sample, _ in samples))
        owners = {name: self._around(name) for name in wrong}
        later = ""  # the layer whose backward has just ended
        for want, parts in reversed(samples):
            # A boundary's backward ends at its inputs, and by then its parameters have their gradients.
            own = [name for name in wrong if owners[name] == want.path and not self._is_tied(name)]
            if want.entering and own:
                return want.path, self._wrong_parameter(own[0], wrong[own[0]])
            if want.is_of_layer and (inner := [name for name in wrong if self._is_own(name, later)]):
                return owners[inner[-1]] or later, self._wrong_parameter(inner[-1], wrong[inner[-1]])
            after, later = later, want.path if want.is_of_layer else later
            if want.gradient is None or any(map(has_copies, want.placements)):
                continue
            side = "that it returns for its input" if want.entering else "that reaches its result"
            name, gradients = f"the gradient {side} {want.port.name!r}", [part.gradient for part in parts]
            if (found := compare(name, gradients, want.gradient, tolerance, self._gradient_placed(want))).mismatch:
                if want.is_of_layer and after:
                    return after, str(
                        attrs.evolve(found, name=f"the gradient that it returns to {self._named(want.path)}")
                    )
                return want.path, str(found)
        name = list(wrong)[-1]
        return owners[name] or name.rpartition(".")[0], self._wrong_parameter(name, wrong[name])

    def _gradient_placed(self, sample: Sample) -> Placed:
        """A sum's gradient is replicated, and in rank-local code a replicated tensor's gradient is a sum."""
        local, axes = self._local_axes(sample), zip(sample.placements, self._plan.mesh_dim_names, strict=True)
        return self._on_mesh([R if p == P else P if p == R and axis in local else p for p, axis in axes])

    def _on_mesh(self, placements: Sequence[Placement]) -> Placed:
        by_axis: dict[str, Placement] = dict(zip(self._plan.mesh_dim_names, placements, strict=True))
        return [(by_axis.get(axis, R), size) for axis, size in self._stage_mesh.items()] or [(R, 1)]

    def _local_axes(self, sample: Sample) -> Collection[str]:
        outer = self._around(sample.path)
        return () if outer is None else self._sites[outer].contract.rank_local

    def _around(self, path: str) -> str | None:
        return next((outer for outer in paths.ancestors(path) if outer in self._sites), None)

    def _is_own(self, name: str, layer: str) -> bool:
        return bool(layer) and paths.is_under(name, layer) and not self._is_tied(name)

    def _is_tied(self, name: str) -> bool:
        """Its gradient also holds that of another place, which may lie earlier."""
        return any(name in pair for pair in self._plan.tied_pairs)

    def _wrong_parameter(self, name: str, worst: Difference) -> str:
        by_rank = enumerate(outcome.gradients.get(name) for outcome in self._outcomes)
        missing = ", ".join(str(rank) for rank, found in by_rank if found and found.mismatch == MISSING)
        mismatch = f"{MISSING} on rank {missing}" if missing else worst.mismatch
        return str(Difference(f"the gradient of {self._named(name)}", worst.error, mismatch))


def _worst(ranks: Iterable[Mapping[str, Difference]]) -> dict[str, Difference]:
    """Each tensor's difference on the rank where it is largest."""
    worst: dict[str, Difference] = {}
    for name, found in (item for rank in ranks for item in rank.items()):
        worst[name] = max(worst.get(name, found), found, key=lambda each: each.error)
    return worst
