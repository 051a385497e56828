"""Estimates any layout of one job from few traces: two batch sizes of each sharding, and the rest in between."""

import math

import attrs

from codegen.check.layouts.candidate import Candidate
from codegen.check.layouts.costs import Costs, costs_of
from codegen.check.layouts.job import Job, Layout, Sharding
from codegen.check.layouts.machine import Machine
from codegen.check.layouts.pipeline import StageError, Stages
from codegen.check.layouts.serving import estimate_serving
from codegen.check.layouts.state import State, state_of
from codegen.check.layouts.steps import Step, trace_step
from codegen.check.layouts.subject import Subject
from codegen.check.layouts.training import Training
from codegen.plan.errors import PlanError

_MOST_TOKENS = 2**16  # of a micro-batch on one rank, beyond which nothing gets faster
_MOST_SAMPLES = 256  # of one that has no tokens

Key = tuple[Sharding, str, int]


class Estimator:
    """`steps` are the traces of an earlier job that differs only in what needs no new trace."""

    def __init__(self, subject: Subject, job: Job, machine: Machine, steps: dict[Key, Step] | None = None) -> None:
        self.subject, self.job, self.machine = subject, job, machine
        self.steps = {} if steps is None else steps
        self._costs: dict[tuple[Key, bool], Costs] = {}
        self._failures: dict[Key, str] = {}
        self._stages: dict[object, Stages] = {}
        self._states: dict[object, State] = {}
        self._trainings: dict[Layout, Training] = {}

    def largest_batch(self, sharding: Sharding) -> int:
        """That a replica runs at once."""
        job = self.job
        if not job.trains:
            return math.ceil(job.batch / (job.wishes.dp or 1))
        most = max(1, _MOST_TOKENS * sharding.cp // job.tokens) if job.tokens else _MOST_SAMPLES
        return job.wishes.micro_batch or min(math.ceil(job.batch / (job.wishes.dp or 1)), most)

    def estimate(self, layout: Layout, exact: bool = False) -> Candidate:
        """With `exact`, from a trace at the layout's own batch size. Raises PlanError if it cannot run."""
        job, sharding, saving = self.job, layout.sharding, layout.checkpointing
        costs = self._costs_at((sharding, saving, layout.micro_batch), layout.compiled, exact)
        step = next(step for key, step in self.steps.items() if key[0] == sharding)
        if (key := (sharding, layout.dp, layout.fsdp, layout.pp)) not in self._states:
            self._states[key] = state_of(step, job, layout)
        state, stages = self._states[key], self._stages_of(step, layout)
        if not job.trains:
            token = self._costs_at((sharding, saving, math.ceil(job.batch / layout.dp)), layout.compiled, exact)
            return estimate_serving(job, self.machine, layout, state, stages, token, costs)
        if (mesh := Layout(sharding, layout.dp, layout.fsdp, layout.pp, layout.stages)) not in self._trainings:
            self._trainings[mesh] = Training(job, self.machine, mesh, state, stages)
        return self._trainings[mesh].estimate(layout, costs)

    def for_job(self, job: Job) -> "Estimator":
        """For other ranks, another batch or other bits. Only adapters change the traces."""
        return Estimator(self.subject, job, self.machine, self.steps if job.lora == self.job.lora else None)

    def _costs_at(self, key: Key, compiled: bool, exact: bool) -> Costs:
        sharding, saving, batch = key
        if (key, compiled) not in self._costs:
            largest = self.largest_batch(sharding)
            if not (exact or key in self.steps) and 1 < batch < largest:
                least = 1 if self._runs((sharding, saving, 1)) else 2  # a batch norm needs two
                ends = [self._costs_at((sharding, saving, size), compiled, True) for size in (least, largest)]
                return ends[0].towards(ends[1], (batch - least) / (largest - least))
            job = attrs.evolve(self.job, compiled=compiled)
            self._costs[key, compiled] = costs_of(self._traced(key), job, self.machine, *key)
        return self._costs[key, compiled]

    def _runs(self, key: Key) -> bool:
        if key not in self.steps and key not in self._failures:
            try:
                self.steps[key] = trace_step(self.subject, self.job, self.machine.device_type, *key)
            except PlanError as error:
                self._failures[key] = str(error)
        return key in self.steps

    def _traced(self, key: Key) -> Step:
        if not self._runs(key):
            raise PlanError(self._failures[key])
        return self.steps[key]

    def _stages_of(self, step: Step, layout: Layout) -> Stages:
        if (key := (layout.sharding, layout.pp, layout.stages)) not in self._stages:
            try:
                split = self.subject.stage_of_layers(layout.stages) if layout.pp > 1 else {}
            except PlanError as error:
                raise StageError(str(error)) from None
            self._stages[key] = Stages([path for path, _ in step.order], split, layout.pp, layout.stages)
        return self._stages[key]
