"""What each rank does: run the whole model, install the plan on it, and run it again."""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path

import attrs
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from codegen.check.verify.probes import Probes, Sample
from codegen.check.verify.steps import example_inputs, prefill, training_inputs
from codegen.harness import examples
from codegen.harness.comparison import magnitude, probe_loss, relative_error
from codegen.harness.models import build_recorded
from codegen.harness.ranks import tell
from codegen.harness.simulation import twin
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
from codegen.runtime.sharding.modules import owner_of
from codegen.runtime.sharding.parameters import spec_of

# Rounding is all there is to a gradient that is zero in theory, so each counts as at least this much of the largest.
GRADIENT_FLOOR = 1e-3
PREPARING = "one process"


@attrs.frozen
class Position:
    rank: int
    stage: str
    boundary: str = ""


@attrs.frozen
class Step:
    outputs: dict[str, Tensor]
    samples: list[Sample]


@attrs.frozen
class Outcome:
    """Gradients are large, so each rank compares its own: an error for each, or None for one that is missing."""

    got: dict[str, Step]
    wanted: dict[str, Step]
    gradient_errors: dict[str, float | None]
    notes: list[str]


def run_rank(folder: Path, device: str, dtype: torch.dtype) -> Outcome | str:
    """A text says why the whole model did not run, which is no fault of the plan."""
    rank = dist.get_rank()
    tell(Position(rank, PREPARING))
    logging.getLogger("transformers").setLevel(logging.ERROR)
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

    whole, notes = twin(model), []
    reference = _Runner(whole, plan, prepared.sites, inputs, lambda *_: None)
    try:
        wanted = {"forward": reference.train()}
    except Exception as error:
        return first_line(error)
    if any(output.isnan().any() for output in wanted["forward"].outputs.values()):
        return "its outputs hold NaN"
    try:
        if step := reference.decode():
            wanted["decode"] = step
    except Exception as error:
        notes.append(f"no decode step was compared, as one process cannot run it: {first_line(error)}")

    tell(Position(rank, "install"))
    mesh = _mesh(device, *plan.axis_sizes.items() or [("tp", 1)])
    parallelize(model, prepared, open_axes(plan, mesh, None), MeshGroup.of(mesh))
    parallel = _Runner(model, plan, prepared.sites, inputs, lambda *place: tell(Position(rank, *place)))
    got = {"forward": parallel.train()}
    if "decode" in wanted:
        got["decode"] = parallel.decode() or Step({}, [])
    return Outcome(got, wanted if rank == 0 else {}, _gradient_errors(model, whole), notes)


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
        self._probes = Probes(model, sites, lambda path: moved(self._stage, path))

    def train(self) -> Step:
        self._begin("forward")
        result = examples.call(self._model, examples.fitted(training_inputs(self._inputs, self._plan), self._model))
        step = self._step(result)
        self._begin("backward")
        loss = result["loss"] if self._plan.parallel_dims.loss_parallel else probe_loss(result)
        if loss is not None:
            loss.backward()
        return step

    def decode(self) -> Step | None:
        self._begin("decode")
        inputs = prefill(self._model, examples.fitted(self._inputs, self._model))
        with torch.no_grad():
            return self._step(examples.call(self._model, inputs)) if inputs else None

    def _begin(self, stage: str) -> None:
        torch.manual_seed(0)  # for a model that draws random numbers even in eval mode
        self._stage = stage
        self._moved(stage, "")

    def _step(self, result: object) -> Step:
        # A cache that comes as plain tensors holds only this rank's heads.
        cached = tuple(f"output.{name}" for name in ("past_key_values", "cache", "state"))
        outputs = {name: t.detach().cpu().clone() for name, t in tensors_in(result) if not name.startswith(cached)}
        return Step(outputs, self._probes.take())


def _gradient_errors(model: nn.Module, whole: nn.Module) -> dict[str, float | None]:
    wanted = {name: parameter.grad for name, parameter in whole.named_parameters()}
    floor = GRADIENT_FLOOR * max((magnitude(want) for want in wanted.values() if want is not None), default=0.0)
    errors: dict[str, float | None] = {}
    for name, want in wanted.items():
        got = model.get_parameter(name).grad
        if want is None:
            if got is not None:
                errors[name] = math.inf if got.any() else 0.0
        elif got is None:
            errors[name] = None
        else:
            piece = spec.shard(want) if (spec := spec_of(*owner_of(model, name))) else want
            errors[name] = relative_error(got, piece, max(floor, magnitude(want)))
    return errors
