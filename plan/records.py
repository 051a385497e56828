"""The plan as frozen records. Field names are the keys of plan.json."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, Literal, NewType

import attrs

from codegen.plan.errors import PlanError
from codegen.plan.paths import expand
from codegen.plan.placement import Placement, R

FORMAT_VERSION = 1
# Each mesh axis with its kind of parallelism, outermost first. Its size is a field of ParallelDims.
PARALLELISM = {"pp": "pipeline", "cp": "context", "ep": "expert", "tp": "tensor"}
PP = "pp"
# Those on which a tensor has a placement. Stages hold whole modules, with whatever these axes do inside them.
AXES = tuple(axis for axis in PARALLELISM if axis != PP)
MAX_RANKS = 4096
ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}

Axis = NewType("Axis", str)
Pattern = NewType("Pattern", str)
Layout = dict[Axis, Placement]
TP = Axis("tp")

# The writer leaves other fields out while they hold their default.
ALWAYS = {"always_written": True}
# The reader takes a single string for a list of one.
ONE_OR_MORE = {"one_or_more": True}


def placement_on(layout: Layout | None, axis: str) -> Placement:
    return (layout or {}).get(Axis(axis), R)


def placements_on(layout: Layout | None, axes: Iterable[str]) -> tuple[Placement, ...]:
    return tuple(placement_on(layout, axis) for axis in axes)


@attrs.frozen
class Entry:
    """What the plan says about one module."""

    params: dict[str, Layout] = attrs.field(factory=dict, metadata=ALWAYS)
    in_src: dict[str, Layout] = attrs.field(factory=dict, metadata=ALWAYS)
    in_dst: dict[str, Layout] = attrs.field(factory=dict, metadata=ALWAYS)
    out_src: dict[str, Layout] = attrs.field(factory=dict, metadata=ALWAYS)
    out_dst: dict[str, Layout] = attrs.field(factory=dict, metadata=ALWAYS)
    out_names: tuple[str, ...] = attrs.field(default=(), metadata=ALWAYS)
    is_boundary: bool | None = None
    deferred_bias_params: tuple[str, ...] = attrs.field(default=(), metadata=ALWAYS)
    tp_divide_attrs: tuple[str, ...] = attrs.field(default=(), metadata=ALWAYS)
    tp_local_attrs: dict[str, tuple[Any, ...]] = attrs.field(factory=dict)
    split_bias_params: tuple[str, ...] = ()
    out_on_request: dict[str, str] = attrs.field(factory=dict)
    returns: Literal["tensor", "fields"] | None = None
    rank_local: bool | None = None
    out_reported: tuple[str, ...] = ()
    holds_logits: bool = False
    region_dispatch: bool | None = None  # HyperParallel's: kept, and never acted on

    def __attrs_post_init__(self) -> None:
        if not self.out_names:  # the writer sorts keys, so their order has to be kept here
            object.__setattr__(self, "out_names", tuple(self.out_src))
        if len(set(self.out_names)) < len(self.out_names):
            raise PlanError("out_names holds a name twice")

    @property
    def boundary(self) -> bool:
        if self.is_boundary is not None:
            return self.is_boundary
        return any((self.in_src, self.in_dst, self.out_src, self.out_dst, self.out_names))

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(sorted({*self.in_src, *self.in_dst})) if self.boundary else ()

    @property
    def output_names(self) -> tuple[str, ...]:
        return (self.out_names or tuple(self.out_dst)) if self.boundary else ()


@attrs.frozen
class Target:
    """A function named by a plan. A name without a dot is a built-in."""

    path: str
    keywords: dict[str, Any] = attrs.field(factory=dict, hash=False)


@attrs.frozen
class Injection:
    match: tuple[Pattern, ...] = attrs.field(default=(), metadata=ONE_OR_MORE)
    local_compute_fn: Target | None = None
    inner_wrapper: Target | None = None
    inner_target: str | None = None
    ep_size: int | None = None  # HyperParallel's copy of that in `parallel_dims`

    @property
    def submodule(self) -> str | None:
        """What the inner wrapper wraps, unless that is the module's own forward."""
        return None if self.inner_target in ("", "self") else self.inner_target


@attrs.frozen
class ParallelDims:
    tp_size: int = attrs.field(default=1, metadata=ALWAYS)
    cp_size: int = attrs.field(default=1, metadata=ALWAYS)
    ep_size: int = attrs.field(default=1, metadata=ALWAYS)
    sequence_parallel: bool = attrs.field(default=False, metadata=ALWAYS)
    loss_parallel: bool = attrs.field(default=False, metadata=ALWAYS)
    dp_size: int = 1
    pp_size: int = 1
    tp_on_ep: bool = False  # tp has the ranks of the mesh's ep axis, and is off if the mesh has none

    def __attrs_post_init__(self) -> None:
        for axis in PARALLELISM:
            if not 1 <= self.size(axis) <= MAX_RANKS:
                raise PlanError(f"{axis}_size must be from 1 to {MAX_RANKS}, not {self.size(axis)}")
        if self.tp_on_ep and not (self.tp_size == self.ep_size > self.cp_size == 1):
            raise PlanError("tp_on_ep needs a tp_size that equals ep_size and is above 1, and a cp_size of 1")

    def size(self, axis: str) -> int:
        size: int = getattr(self, f"{axis}_size")
        return size


@attrs.frozen
class ClassRecord:
    """Where a class lives, and what its source looked like.

    `without_grad` names the forward's flags and ids, and `takes_none` the arguments that no decorator fills in.
    Both follow from the fingerprinted source, and a record may lack them, so they do not count in comparisons.
    """

    module: str
    qualname: str
    signature: str
    fingerprint: str | None = None
    without_grad: tuple[str, ...] = attrs.field(default=(), eq=False)
    takes_none: tuple[str, ...] = attrs.field(default=(), eq=False)


@attrs.frozen
class ExampleInput:
    """Enough to make up an input: integers are drawn from `low` to `high`, both included.

    `runs` spells out one whose values matter, such as an image's grid, as (value, count). A null value is drawn.
    """

    shape: tuple[int, ...]
    dtype: str
    low: int | None = None
    high: int | None = None
    runs: tuple[tuple[int | None, ...], ...] = ()

    def __attrs_post_init__(self) -> None:
        counts = [run[1] or 0 if len(run) == 2 else 0 for run in self.runs]
        if counts and (min(counts) < 1 or sum(counts) != math.prod(self.shape)):
            raise PlanError("runs must be pairs of a value and a count, and the counts must fill the shape")


@attrs.frozen
class Example:
    """One call of the model: its tensors, and its other arguments."""

    inputs: dict[str, ExampleInput] = attrs.field(factory=dict)
    arguments: dict[str, Any] = attrs.field(factory=dict)


@attrs.frozen
class Override:
    match: str
    by: Any


@attrs.frozen
class FreezeCall:
    """What `freeze --update` needs beside `parallel_dims` and `source`. With `gave_inputs`, the source's inputs
    are the user's own. With `derived_ep`, freeze chose the size of ep, to spread offloaded experts over all ranks.

    The digests are of the model's config.json, and of the plan's decisions as freeze wrote them.
    """

    model: str | None = None
    model_class: str | None = None
    gave_inputs: bool = False
    more_examples: tuple[Example, ...] = ()
    overrides: tuple[Override, ...] = ()
    cp_attention: str | None = None
    decode_merge: Any = None
    offload_experts: bool = False
    derived_ep: bool = False
    splits: tuple[str, ...] = ()
    versions: dict[str, str] = attrs.field(factory=dict)
    config_digest: str | None = None
    decisions_digest: str | None = None


@attrs.frozen
class Layer:
    """Modules that run one after another, and that no split goes through. All else here holds for each of them.

    `flops` are those of the example's matmuls, with the code up to the next layer. `uses` names the parameters that
    this code reads, and the modules that it calls which run at several places. `leaves` are the attributes that a
    forward sets for others to read, named from the module.
    """

    modules: Pattern
    flops: int = 0
    uses: tuple[str, ...] = ()
    leaves: tuple[str, ...] = ()
    writes_arguments: bool = False

    def __attrs_post_init__(self) -> None:
        if self.flops < 0:
            raise PlanError("flops cannot be negative")


@attrs.frozen
class Flow:
    """A tensor that one layer makes and another needs. The code after a layer counts as part of it.

    Flows with one producer and one name carry the same tensor.

    The two patterns pair up as those of an `Edge` do. Without a `consumer`, the model returns the tensor. `shape` is
    the full tensor's in the example. `unsendable` says why both layers have to be in one stage.
    """

    producer: Pattern
    consumer: Pattern
    name: str
    shape: tuple[int, ...] = ()
    on_request: bool = False
    unsendable: str | None = None

    def pairs(self) -> list[tuple[str, str]]:
        return _paired(self.producer, self.consumer)


@attrs.frozen
class Stage:
    """Stage `i` is on rank `i % pp_size` of the pp axis."""

    modules: tuple[Pattern, ...]


@attrs.frozen
class Source:
    """What freeze saw of the model. A hand-written plan may leave all of it out."""

    module_name: str | None = None
    model_type: str | None = None
    architecture: str | None = None
    structure: dict[str, Any] = attrs.field(factory=dict)
    config: dict[str, Any] = attrs.field(factory=dict)
    factory: str | None = None
    inputs: dict[str, ExampleInput] = attrs.field(factory=dict)
    arguments: dict[str, Any] = attrs.field(factory=dict)
    modules: dict[Pattern, str] = attrs.field(factory=dict)
    shapes: dict[Pattern, tuple[int, ...]] = attrs.field(factory=dict)
    units: dict[Pattern, tuple[int, ...]] = attrs.field(factory=dict)
    attributes: dict[Pattern, Any] = attrs.field(factory=dict)
    classes: dict[str, ClassRecord] = attrs.field(factory=dict)
    unreached: dict[Pattern, dict[str, tuple[int, ...]]] = attrs.field(factory=dict)
    layers: tuple[Layer, ...] = ()  # in the order in which they run
    flows: tuple[Flow, ...] = ()
    derived: str | None = None
    other: dict[str, Any] = attrs.field(factory=dict)


@attrs.frozen
class Edge:
    """A tensor on its way from one boundary to the next, with the placement that the code between them needs.

    The two patterns pair up in order. `output` or `input` is null at the model's own input or result.
    """

    producer: Pattern
    consumer: Pattern
    output: str | None = None
    input: str | None = None
    sent: Layout | None = None
    received: Layout | None = None

    def pairs(self) -> list[tuple[str, str]]:
        return _paired(self.producer, self.consumer)


def _paired(producer: str, consumer: str) -> list[tuple[str, str]]:
    """The (producer, consumer) paths that two patterns stand for: none if they do not pair up."""
    producers, consumers = expand(producer), expand(consumer)
    if 1 in (len(producers), len(consumers)):
        return list(itertools.product(producers, consumers))
    return list(zip(producers, consumers, strict=True)) if len(producers) == len(consumers) else []


@attrs.frozen
class Memory:
    """A rank's bytes, by part."""

    weights: int = attrs.field(metadata=ALWAYS)
    gradients: int = attrs.field(metadata=ALWAYS)
    optimizer: int = attrs.field(metadata=ALWAYS)
    activations: int = attrs.field(metadata=ALWAYS)
    logits: int = attrs.field(metadata=ALWAYS)
    cache: int = attrs.field(metadata=ALWAYS)
    buffers: int = attrs.field(metadata=ALWAYS)

    def __attrs_post_init__(self) -> None:
        if min(attrs.astuple(self)) < 0:
            raise PlanError("a part of the memory cannot be negative")

    @property
    def total(self) -> int:
        return sum(attrs.astuple(self))


@attrs.frozen
class Estimated:
    """What `layouts` expects of the fullest rank in the job that it describes. Only `explain` reads it.

    It holds while the plan's decisions and stages have this digest.
    """

    job: str
    memory: Memory
    digest: str


@attrs.frozen
class Plan:
    mesh_dim_names: tuple[Axis, ...] = attrs.field(metadata=ALWAYS)
    parallel_dims: ParallelDims = attrs.field(metadata=ALWAYS)
    param_plan: dict[Pattern, Entry] = attrs.field(metadata=ALWAYS)
    injections: tuple[Injection, ...] = attrs.field(default=(), metadata=ALWAYS)
    boundary_classes: dict[Pattern, str] = attrs.field(factory=dict, metadata=ALWAYS)
    tied_pairs: tuple[tuple[str, ...], ...] = attrs.field(default=(), metadata=ALWAYS)
    source: Source = attrs.field(factory=Source, metadata=ALWAYS)
    dataflow: tuple[Edge, ...] = ()
    stages: tuple[Stage, ...] = ()
    replicated: dict[Pattern, str] = attrs.field(factory=dict)
    frozen_with: FreezeCall | None = None
    estimated: Estimated | None = None
    format_version: int = attrs.field(default=FORMAT_VERSION, metadata=ALWAYS)
    # HyperParallel's own bookkeeping: kept, and never acted on.
    codegen_version: str | None = None
    covered: Any = None
    entrypoints: Any = None
    external_state_classes: Any = None
    frozen_sharded_params: Any = None
    not_covered: Any = None
    outputs: Any = None
    remote_siblings: Any = None
    skipped_overrides: Any = None
    model_class: str | None = None
    model_name: str | None = None
    signature: str | None = None
    yaml_path: str | None = None
    yaml_sha256: str | None = None
    # HyperParallel's changes to the model. A plan that has any is unsound.
    module_overrides: tuple[Any, ...] = ()
    special_handlers: dict[str, Any] = attrs.field(factory=dict)

    def __attrs_post_init__(self) -> None:
        if len(set(self.mesh_dim_names)) < len(self.mesh_dim_names):
            raise PlanError("mesh_dim_names holds an axis twice")
        if any(len(pair) != 2 for pair in self.tied_pairs):
            raise PlanError("each of tied_pairs must hold two parameter names")

    @property
    def axis_sizes(self) -> dict[str, int]:
        return {axis: self.parallel_dims.size(axis) for axis in self.mesh_dim_names}

    @property
    def has_derived_ep(self) -> bool:
        """Whether the experts are meant for the ranks of the other axes, as offloaded ones are by default."""
        return self.frozen_with is not None and self.frozen_with.derived_ep

    @property
    def own_axis_sizes(self) -> dict[str, int]:
        """Without an axis that is known to share another's ranks."""
        return {TP: self.parallel_dims.tp_size} if self.parallel_dims.tp_on_ep else self.axis_sizes

    @property
    def pipeline_size(self) -> dict[str, int]:
        """To put before the other axes' sizes. It is empty for a plan without stages."""
        return {PP: self.parallel_dims.pp_size} if self.stages else {}
