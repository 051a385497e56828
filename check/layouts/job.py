"""The question that `layouts` is asked, and the layouts that answer it. None of this needs torch."""

import math
from typing import Any

import attrs

from codegen.plan.errors import PlanError

CHECKPOINTING = ("none", "selective", "full")
SCHEDULES = ("1f1b", "interleaved", "gpipe", "zero_bubble")


@attrs.frozen
class Optimizer:
    """It keeps `states` numbers for each weight, of `state_bytes` each or else in the weight's dtype.

    torch's loop takes as long as `passes` over memory of a weight's size, and makes `temporaries` of that size.
    """

    states: int
    passes: int
    temporaries: int = 0
    state_bytes: int | None = None


OPTIMIZERS = {
    "adamw": Optimizer(2, 12, 2),
    "adamw-8bit": Optimizer(2, 4, state_bytes=1),
    "momentum": Optimizer(1, 5),
    "sgd": Optimizer(0, 3),
}


@attrs.frozen
class Wishes:
    """The choices that the user has made. The search makes those that are None."""

    dp: int | None = None
    pp: int | None = None
    cp: int | None = None
    ep: int | None = None
    tp: int | None = None
    fsdp: bool | None = None
    sequence_parallel: bool | None = None
    loss_parallel: bool | None = None
    checkpointing: str | None = None
    micro_batch: int | None = None
    schedule: str | None = None
    stages: int | None = None

    def check(self, ranks: int, batch: int, trains: bool) -> None:
        sizes = {axis: size for axis in ("dp", "pp", "cp", "tp") if (size := getattr(self, axis))}
        if ranks % (product := math.prod(sizes.values())) or (len(sizes) == 4 and product != ranks):
            given = " ".join(f"--{axis} {size}" for axis, size in sizes.items())
            raise PlanError(f"{given} does not fit --ranks {ranks}, which must be dp * pp * cp * tp")
        if self.ep and ranks // (self.pp or 1) % self.ep:
            raise PlanError(f"--ep {self.ep} must divide the {ranks // (self.pp or 1)} ranks of a stage")
        pp = self.pp or (ranks // product if len(sizes) == 3 else None)
        if self.stages and (pp == 1 or self.stages % (pp or 1)):
            raise PlanError(f"--stages {self.stages} must be a multiple of --pp, which must be above 1")
        if trains and (self.dp or 1) * (self.micro_batch or 1) > batch:
            raise PlanError(f"--batch {batch} counts the sequences of all ranks, and is less than dp * micro-batch")


@attrs.frozen
class Job:
    """`batch` counts the sequences of all ranks. `tokens` is None for a model whose inputs have no length to set.

    With `master_weights`, what is trained is kept in fp32 and computes in `dtype`. `bits` is the width of the layers'
    quantized matrices, and `lora` the rank of the adapters on them.
    """

    ranks: int
    trains: bool
    batch: int
    tokens: int | None
    dtype: str
    master_weights: bool = False
    optimizer: str = "adamw"
    lora: int | None = None
    bits: int | None = None
    compiled: bool = False
    wishes: Wishes = Wishes()


@attrs.frozen(order=True)
class Sharding:
    """What a plan does inside the layers. The fields are arguments of freeze."""

    tp: int = 1
    cp: int = 1
    ep: int = 1
    sequence_parallel: bool = False
    loss_parallel: bool = False

    @property
    def spans(self) -> dict[str, int]:
        """How many ranks of each axis share one set of experts. Install folds them from the innermost axis."""
        tp = math.gcd(self.ep, self.tp)
        cp = math.gcd(self.ep // tp, self.cp)
        return {"dp": self.ep // tp // cp, "cp": cp, "tp": tp}

    def stride(self, axis: str) -> int:
        """The distance between an axis's neighbours, on a mesh in the order pp, dp, cp, tp."""
        return {"cp": self.tp, "dp": self.tp * self.cp}.get(axis, 1)

    def __str__(self) -> str:
        sizes = [f"{axis} {size}" for axis in ("cp", "ep", "tp") if (size := getattr(self, axis)) > 1]
        kinds = ["sequence parallel"] * self.sequence_parallel + ["loss parallel"] * self.loss_parallel
        return ", ".join(sizes + kinds) or "the unsharded model"


@attrs.frozen
class Layout:
    """A replica takes `micro_batches` of `micro_batch` sequences in a step. `stages` counts those of all pp ranks."""

    sharding: Sharding
    dp: int = 1
    fsdp: bool = False
    pp: int = 1
    stages: int = 1
    schedule: str | None = None
    micro_batch: int = 1
    micro_batches: int = 1
    checkpointing: str = "none"
    compiled: bool = False

    @property
    def mesh(self) -> dict[str, int]:
        """Outermost first. Experts are folded over these axes, and have none of their own."""
        sizes = {"pp": self.pp, "dp": self.dp, "cp": self.sharding.cp, "tp": self.sharding.tp}
        return {axis: size for axis, size in sizes.items() if size > 1} or {"dp": 1}

    @property
    def freeze_options(self) -> dict[str, Any]:
        return attrs.asdict(self.sharding) | {"pp": self.pp, "stages": self.stages if self.stages > self.pp else None}

    def as_json(self) -> dict[str, Any]:
        own = attrs.asdict(self)
        sharding = own.pop("sharding")
        return dict.fromkeys(("dp", "pp", "cp", "ep", "tp")) | sharding | own
