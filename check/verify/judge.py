"""The verdict on a run. Only the model's outputs and gradients decide it; the boundaries' samples say where."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from codegen.check.verify.placed import placed_error
from codegen.check.verify.probes import Sample
from codegen.check.verify.rank import GRADIENT_FLOOR, Outcome
from codegen.check.verify.report import Agreement, Mismatch
from codegen.harness.comparison import magnitude
from codegen.plan import Plan, paths
from codegen.plan.context import CP
from codegen.plan.contracts import Placements, Site
from codegen.plan.placement import P, Placement, R, Shard, has_copies

TOLERANCE = 2e-3


class Judge:
    """`named` gives a path the name that it has in the user's plan."""

    def __init__(
        self, plan: Plan, sites: Mapping[str, Site], outcomes: Sequence[Outcome], named: Callable[[str], str]
    ) -> None:
        self._plan, self._sites, self._outcomes, self._named = plan, sites, outcomes, named

    def verdict(self) -> tuple[list[Agreement], list[Mismatch]]:
        """Stops at wrong outputs of the forward, after which everything differs."""
        agreements, mismatches = [], []
        for stage in ("forward", "backward", *(["decode"] if "decode" in self._outcomes[0].wanted else [])):
            errors = self._gradient_errors() if stage == "backward" else self._output_errors(stage)
            wrong = {name: error for name, error in errors.items() if error > TOLERANCE}
            largest = max((error for error in errors.values() if error <= TOLERANCE), default=0.0)
            agreements.append(Agreement(stage, len(errors), largest))
            if wrong:
                path, cause = self._first_gradient(wrong) if stage == "backward" else self._first_value(stage, wrong)
                mismatches.append(Mismatch(stage, self._named(path), cause, tuple(map(self._named, wrong))))
                if stage == "forward":
                    break
        return agreements, mismatches

    def _output_errors(self, stage: str) -> dict[str, float]:
        errors = {}
        for name, want in self._outcomes[0].wanted[stage].outputs.items():
            parts = [outcome.got[stage].outputs.get(name) for outcome in self._outcomes]
            may_be_cut = self._plan.parallel_dims.loss_parallel and name == "output.logits"
            cut = may_be_cut and parts[0] is not None and parts[0].shape != want.shape
            layout = [(Shard(-1) if cut and axis == "tp" else R, n) for axis, n in self._plan.axis_sizes.items()]
            errors[name] = placed_error(parts, want, layout)
        return errors

    def _gradient_errors(self) -> dict[str, float]:
        errors: dict[str, float] = {}
        for outcome in self._outcomes:
            for name, error in outcome.gradient_errors.items():
                errors[name] = max(errors.get(name, 0.0), math.inf if error is None else error)
        return errors

    def _samples(self, stage: str) -> Iterator[tuple[Sample, list[Sample]]]:
        """Each sample of one process, with the same call's samples on the ranks where they all made it."""
        by_rank = [_by_call(outcome.got[stage].samples) for outcome in self._outcomes]
        for key, want in _by_call(self._outcomes[0].wanted[stage].samples).items():
            if all(key in samples for samples in by_rank) and not self._is_undeclared_shard(want):
                yield want, [samples[key] for samples in by_rank]

    def _is_undeclared_shard(self, sample: Sample) -> bool:
        """Inside a layer on cp, a boundary of another axis gets this rank's tokens without saying so."""
        outer = self._around(sample.path)
        local = outer is not None and CP in self._sites[outer].contract.rank_local
        return local and _placements(sample)[self._plan.mesh_dim_names.index(CP)] == R

    def _first_value(self, stage: str, wrong: Mapping[str, float]) -> tuple[str, str]:
        previous: Sample | None = None
        for want, parts in self._samples(stage):
            layout = list(zip(_placements(want), self._plan.axis_sizes.values(), strict=True))
            error = placed_error([part.value for part in parts], want.value, layout)
            if error > TOLERANCE:
                if not want.entering:
                    return want.path, f"its result {want.port.name!r} {_differs(error)}"
                return self._between(previous, want.path, f"the input {want.port.name!r}", error)
            if not want.entering and want.port.name == self._sites[want.path].entry.output_names[0]:
                previous = want
        name, error = next(iter(wrong.items()))
        return self._between(previous, "", name, error)

    def _between(self, previous: Sample | None, path: str, what: str, error: float) -> tuple[str, str]:
        """For a tensor that went wrong outside any boundary: a piece left by the last one is the likely cause."""
        symptom = f"{what} of {self._named(path)} {_differs(error)}"
        if previous is None:
            return path, symptom
        left = ", ".join(str(placement) for placement in previous.port.dst if placement != R)
        if left:
            return previous.path, f"it leaves {previous.port.name!r} as {left}, and then {symptom}"
        return path, f"{symptom}; all was equal up to the end of {self._named(previous.path)}"

    def _first_gradient(self, wrong: Mapping[str, float]) -> tuple[str, str]:
        samples = list(self._samples("forward"))
        floor = GRADIENT_FLOOR * max((magnitude(s.gradient) for s, _ in samples if s.gradient is not None), default=0)
        owners = {name: self._around(name) for name in wrong}
        for want, parts in reversed(samples):
            # A boundary's backward ends at its inputs, and by then its parameters have their gradients.
            own = [name for name in wrong if owners[name] == want.path and not self._is_tied(name)]
            if want.entering and own:
                return want.path, self._wrong_parameter(own[0], wrong[own[0]])
            if want.gradient is None or any(map(has_copies, _placements(want))):
                continue
            error = placed_error([part.gradient for part in parts], want.gradient, self._gradient_layout(want), floor)
            if error > TOLERANCE:
                side = "that it returns for its input" if want.entering else "that reaches its result"
                return want.path, f"the gradient {side} {want.port.name!r} {_differs(error)}"
        name = list(wrong)[-1]
        return owners[name] or name.rpartition(".")[0], self._wrong_parameter(name, wrong[name])

    def _gradient_layout(self, sample: Sample) -> list[tuple[Placement, int]]:
        """A sum's gradient is whole, and in rank-local code a whole tensor's gradient is a sum."""
        outer = self._around(sample.path)
        local = () if outer is None else self._sites[outer].contract.rank_local
        axes = zip(_placements(sample), self._plan.axis_sizes.items(), strict=True)
        return [(R if p == P else P if p == R and axis in local else p, size) for p, (axis, size) in axes]

    def _around(self, path: str) -> str | None:
        return next((outer for outer in paths.ancestors(path) if outer in self._sites), None)

    def _is_tied(self, name: str) -> bool:
        """Its gradient also holds that of another place, which may lie earlier."""
        return any(name in pair for pair in self._plan.tied_pairs)

    def _wrong_parameter(self, name: str, error: float) -> str:
        missing = [str(rank) for rank, o in enumerate(self._outcomes) if o.gradient_errors.get(name, 0.0) is None]
        how = f"is missing on rank {', '.join(missing)}" if missing else _differs(error)
        return f"the gradient of {self._named(name)} {how}"


def _by_call(samples: Sequence[Sample]) -> dict[object, Sample]:
    calls: dict[object, int] = {}
    keyed: dict[object, Sample] = {}
    for sample in samples:
        port = sample.path, sample.port.name, sample.entering
        calls[port] = calls.get(port, 0) + 1
        keyed[port, calls[port]] = sample
    return keyed


def _placements(sample: Sample) -> Placements:
    return sample.port.src if sample.entering else sample.port.dst


def _differs(error: float) -> str:
    return f"differs (relative error {error:.2g})" if math.isfinite(error) else "is absent, misshapen or not finite"
