"""What each rank does: run the full model, install the plan on it, and run it again."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import attrs
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from codegen.check.verify.probes import Probes, Samples
from codegen.check.verify.scheduled import scheduled_step, whole_step, with_labels
from codegen.check.verify.subject import mesh_sizes
from codegen.harness import examples
from codegen.harness.comparison import MODEL, Difference, Results, compare, compare_gradients, probe_loss, shards_of
from codegen.harness.models import build_recorded, without_warnings
from codegen.harness.ranks import tell
from codegen.harness.simulation import twin
from codegen.harness.steps import example_inputs, prefill, training_inputs
from codegen.harness.weights import perturb
from codegen.parallelize import parallelize
from codegen.plan import Plan
from codegen.plan.contracts import Site
from codegen.plan.errors import first_line
from codegen.runtime.collectives.containers import tensors_in
from codegen.runtime.install.generated import Generated
from codegen.runtime.install.mesh import open_axes
from codegen.runtime.install.validation import prepare
from codegen.runtime.sharding.mesh_group import MeshGroup
from codegen.runtime.training.access import local

PREPARING = "one process"
LOSS = "output.loss"


@attrs.frozen
class Position:
    rank: int
    stage: str
    boundary: str = ""


@attrs.frozen
class Stage:
    results: Results
    samples: Samples


@attrs.frozen
class Outcome:
    """Gradients are large, so each rank compares its own. `scheduled` has the loss and those of a pipeline step."""

    got: dict[str, Stage]
    wanted: dict[str, Stage]
    gradients: dict[str, Difference]
    notes: list[str]
    scheduled: dict[str, Difference]


@without_warnings()
def run_rank(folder: Path, device: str, dtype: torch.dtype) -> Outcome | str:
    """A text says why the full model did not run, which is no fault of the plan."""
    rank = dist.get_rank()
    tell(Position(rank, PREPARING))
    generated = Generated.read(folder)
    plan = generated.plan
    if device == "cuda":
        torch.cuda.set_device(rank)
        torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    built = build_recorded(plan.source)
    model = built.model.to(dtype).eval()
    perturb(model.parameters())
    for parameter in model.parameters():
        dist.broadcast(parameter.detach(), 0)  # a factory may draw from a generator that has no seed
    model.to(device)
    inputs = example_inputs(built, plan)
    prepared = prepare(model, generated)

    full, notes = twin(model), []
    reference = _Runner(full, plan, prepared.sites, inputs, lambda *_: None)
    try:
        wanted = {"forward": reference.train()}
    except Exception as error:
        return first_line(error)
    if any(output.isnan().any() for output in wanted["forward"].results.outputs.values()):
        return "its outputs hold NaN"
    try:
        if stage := reference.decode():
            wanted["decode"] = stage
    except Exception as error:
        notes.append(f"no decode step was compared, as one process cannot run it: {first_line(error)}")

    tell(Position(rank, "install"))
    mesh = _mesh(device, *mesh_sizes(plan).items() or [("tp", 1)])
    parallelize(model, prepared, open_axes(plan, mesh, None), MeshGroup.of(mesh))
    parallel = _Runner(model, plan, prepared.sites, inputs, lambda *place: tell(Position(rank, *place)))
    got = {"forward": parallel.train()}
    if "decode" in wanted:
        got["decode"] = parallel.decode() or Stage(Results({}), {})
    gradients = compare_gradients(reference.gradients(device), parallel.gradients(device), MODEL)
    scheduled = _compare_schedule(reference, parallel, device, notes) if plan.stages else {}
    return Outcome(got, wanted if rank == 0 else {}, gradients, notes, scheduled)


def _compare_schedule(
    reference: "_Runner", parallel: "_Runner", device: str, notes: list[str]
) -> dict[str, Difference]:
    try:
        loss = reference.step(whole_step)
    except Exception as error:
        notes.append(f"no scheduled step was compared, as one process cannot take a loss: {first_line(error)}")
        return {}
    if loss is None:
        notes.append("no scheduled step was compared, as the model returns no loss")
        return {}
    found = compare("the loss", [parallel.step(functools.partial(scheduled_step, notes=notes))], loss, MODEL)
    return {LOSS: found} | compare_gradients(reference.gradients(device), parallel.gradients(device), MODEL)


@functools.cache
def _mesh(device: str, *axes: tuple[str, int]) -> DeviceMesh:
    names, sizes = zip(*axes, strict=True)
    backends = dict.fromkeys(names, "nccl") if device == "cuda" else None
    return init_device_mesh(device, sizes, mesh_dim_names=names, backend_override=backends)  # type: ignore[arg-type]


class _Runner:
    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        sites: Mapping[str, Site],
        inputs: examples.Inputs,
        moved: Callable[[str, str], None],
    ) -> None:
        self._model, self._plan, self._inputs, self._moved = model, plan, inputs, moved
        self._stage = ""
        self._leaves: dict[str, Tensor] = {}
        self._probes = Probes(model, plan, sites, lambda path: moved(self._stage, path))

    def train(self) -> Stage:
        self._begin("forward")
        inputs = examples.fitted(training_inputs(self._inputs, self._plan), self._model)
        inputs, self._leaves = examples.differentiable(inputs)
        result = examples.call(self._model, inputs)
        forward = self._end(result)
        self._begin("backward")
        loss = result["loss"] if self._plan.parallel_dims.loss_parallel else probe_loss(result)
        if loss is not None:
            loss.backward()
        return forward

    def gradients(self, device: str) -> Results:
        """All on the device, also those of offloaded experts."""
        leaves = self._leaves | dict(self._model.named_parameters())
        gradients = {name: None if t.grad is None else local(t.grad).to(device) for name, t in leaves.items()}
        return Results({}, gradients, shards_of(self._model))

    def decode(self) -> Stage | None:
        self._begin("decode")
        inputs = prefill(self._model, examples.fitted(self._inputs, self._model))
        with torch.no_grad():
            return self._end(examples.call(self._model, inputs)) if inputs else None

    def step(self, run: Callable[[nn.Module, examples.Inputs], Tensor | None]) -> Tensor | None:
        """The loss. The gradients are then those of this step alone."""
        self._begin("schedule")
        self._probes.remove()
        self._model.zero_grad()
        self._leaves = {}
        return run(self._model, examples.fitted(with_labels(self._model, self._inputs), self._model))

    def _begin(self, stage: str) -> None:
        torch.manual_seed(0)  # for a model that draws random numbers even in eval mode
        self._stage = stage
        self._moved(stage, "")

    def _end(self, result: object) -> Stage:
        # A cache that comes as plain tensors holds only this rank's heads.
        cached = tuple(f"output.{name}" for name in ("past_key_values", "cache", "state"))
        outputs = {name: t.detach().cpu().clone() for name, t in tensors_in(result) if not name.startswith(cached)}
        return Stage(Results(outputs), self._probes.take())
