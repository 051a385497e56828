"""The model that is laid out: its inputs at any size, its shallow copy, and the plans that freeze derives for that."""

import contextlib
import functools
import inspect
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from codegen.check.layouts.job import Sharding
from codegen.check.layouts.routing import RoutedRun
from codegen.check.layouts.stacks import Chains, Stack, shallow_copy, units
from codegen.check.verify.subject import emit_unchecked
from codegen.harness import examples
from codegen.harness.examples import Inputs
from codegen.harness.models import Built, without_warnings
from codegen.harness.simulation import twin
from codegen.plan import Plan, stages
from codegen.plan.contracts import resolve
from codegen.plan.errors import CodegenError, PlanError, first_line
from codegen.plan.experts import LISTED, kind_of, settings_of
from codegen.plan.placement import R
from codegen.plan.records import ITEM_BYTES
from codegen.runtime.install.validation import Prepared, prepare
from codegen.runtime.sharding.modules import is_transformer, log_level

Freeze = Callable[..., Plan]
_USUAL_TOKENS = 4096


class Subject:
    """`freeze` is the public function, which lies in a layer above this one."""

    def __init__(self, built: Built, freeze: Freeze) -> None:
        self.model, self._given, self._freeze = built.model, built.example_inputs, freeze
        if next(self.model.parameters(), None) is None:
            raise PlanError(f"a {type(self.model).__name__} has no parameters, so there is nothing to lay out")
        self._example = (
            examples.make(examples.guess(self.model)) if self._given is None else examples.named(self._given)
        )
        if not self._example:
            raise PlanError(f"cannot tell what a {type(self.model).__name__} takes; {examples.ADVICE}")
        self.known: dict[object, Any] = {}  # the results of meta kernels
        self._plans: dict[Sharding, Plan | PlanError] = {}
        self._prepared: dict[Sharding, Prepared] = {}
        self._staged: dict[int, dict[str, int]] = {}
        self.shallow, self.stacks = self._cut()

    @property
    def dtype(self) -> str:
        """That of its largest parameter."""
        name = str(max(self.model.parameters(), key=Tensor.numel).dtype).removeprefix("torch.")
        return name if name in ITEM_BYTES else "bfloat16"

    @property
    def bits(self) -> int | None:
        """Of a quantized checkpoint's weights."""
        found = getattr(getattr(self.model, "config", None), "quantization_config", None)
        if not isinstance(found, dict):
            return None
        groups = (found.get("config_groups") or {}).values()
        widths = [found.get("bits"), *((group.get("weights") or {}).get("num_bits") for group in groups)]
        is_narrow = found.get("load_in_4bit") or "fp4" in str(found.get("quant_method"))
        return next((width for width in widths if width in range(1, 9)), 4 if is_narrow else 8)

    @functools.cached_property
    def tokens(self) -> int | None:
        """The length to assume: that of a factory's example, or else a usual one that the model takes."""
        length = max((value.shape[1] for value in self._example.values() if self._is_sequence(value)), default=0)
        if not length:
            return None
        if self._given is None:
            return min(_USUAL_TOKENS, self.positions or _USUAL_TOKENS)
        # What looks like a length may count channels.
        return length if any(map(self._takes_length, (2 * length, -(-length // 2)))) else None

    def _takes_length(self, tokens: int) -> bool:
        with contextlib.suppress(Exception):  # a model may fail in any way
            self._run(model := twin(self.shallow), self.inputs(model, 2, tokens))
            return True
        return False

    @property
    def positions(self) -> int | None:
        """How many its config says that it takes."""
        model: Any = self.model
        config = model.config.get_text_config() if is_transformer(model) else None
        limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_target_positions"))
        return next((limit for limit in limits if type(limit) is int and limit > 0), None)

    def _is_sequence(self, value: Any) -> bool:
        """Ids, masks, or features with a token in each row. transformers' floats are images and sound."""
        if not isinstance(value, Tensor):
            return False
        return value.dim() == 3 and not is_transformer(self.model) if value.is_floating_point() else value.dim() == 2

    def inputs(self, model: nn.Module, batch: int, tokens: int | None) -> Inputs:
        def resized(value: Any) -> Any:
            if not isinstance(value, Tensor) or not value.dim():
                return value
            lengths = [tokens] if tokens and self._is_sequence(value) else value.shape[1:2]
            return value.new_empty(batch, *lengths, *value.shape[2:])

        return {name: resized(value) for name, value in examples.fitted(self._example, model).items()}

    def takes(self, argument: str) -> bool:
        return argument in inspect.signature(self.model.forward).parameters

    @property
    def without_cache(self) -> Inputs:
        is_cached = self.takes("use_cache") or hasattr(getattr(self.model, "config", None), "use_cache")
        return {"use_cache": False} if is_cached and is_transformer(self.model) else {}

    @property
    def generates(self) -> bool:
        return is_transformer(self.model) and getattr(self.model, "can_generate", bool)()

    @property
    def can_compile(self) -> bool:
        """Whether `compile_decode` takes it. A model that does not generate is left to `torch.compile`."""
        return not self.generates or bool(self.model._can_compile_fullgraph)

    def _cut(self) -> tuple[nn.Module, list[Stack]]:
        try:
            chains = Chains(watched := twin(self.model))
            for parameter in watched.parameters():
                parameter.requires_grad_(parameter.is_floating_point())
            self._run(watched)
        except Exception as error:
            raise PlanError(f"the model does not run on meta tensors: {first_line(error)}") from error
        with contextlib.suppress(Exception):  # a model that counts on its depth is traced in full
            self._run(twin(copy := shallow_copy(self.model, found := chains.stacks(self.model))))
            return copy, found
        return twin(self.model), []

    def _run(self, model: nn.Module, inputs: Inputs | None = None) -> None:
        with without_warnings(), RoutedRun(self.known), torch.enable_grad():
            examples.call(model.eval(), (inputs or examples.fitted(self._example, model)) | self.without_cache)

    @functools.cached_property
    def depth(self) -> int:
        found = list(units(self.model))
        return sum(is_layer for _, is_layer in found) or len(found)

    @functools.cached_property
    def experts(self) -> int:
        """The fewest that a layer has, of those that freeze can spread."""
        with contextlib.suppress(PlanError):
            return min(settings_of(rule).experts for rule in self.plan(Sharding(ep=2)).injections if kind_of(rule))
        return 0

    def plan(self, sharding: Sharding) -> Plan:
        """For the shallow copy. Raises PlanError with the reason why freeze derives none."""
        if sharding not in self._plans:
            try:
                self._plans[sharding] = self._derive(sharding)
            except CodegenError as error:
                self._plans[sharding] = PlanError(first_line(error))
        if isinstance(found := self._plans[sharding], PlanError):
            raise found
        return found

    def _derive(self, sharding: Sharding) -> Plan:
        if sharding.ep > 2 and self.experts and self.experts % sharding.ep == 0:
            # Proving experts is slow, and stacked ones that divide evenly get one plan at every size.
            pair = self.plan(attrs.evolve(sharding, ep=2))
            rules = [rule for rule in pair.injections if kind_of(rule)]
            if self.experts % 2 == 0 and all(
                kind_of(rule) != LISTED and settings_of(rule).experts == self.experts for rule in rules
            ):
                return attrs.evolve(pair, parallel_dims=attrs.evolve(pair.parallel_dims, ep_size=sharding.ep))
        with _quietly():
            plan = self._freeze(self.shallow, example_inputs=self._given, **attrs.asdict(sharding))
        if idle := next(_idle(plan), None):
            raise PlanError(f"freeze finds nothing for {idle} to shard")
        return plan

    def prepared(self, sharding: Sharding) -> Prepared:
        if sharding not in self._prepared:
            with tempfile.TemporaryDirectory(prefix="codegen-layouts-") as folder:
                generated = emit_unchecked(self.plan(sharding), Path(folder) / "generated")
                self._prepared[sharding] = prepare(self.shallow, generated)
        return self._prepared[sharding]

    @functools.cached_property
    def _with_layers(self) -> Plan | PlanError:
        try:
            with _quietly():
                return self._freeze(self.model, example_inputs=self._given, pp=2)
        except CodegenError as error:
            return PlanError(first_line(error))

    def stage_of_layers(self, count: int) -> dict[str, int]:
        """As freeze splits the full model. Raises PlanError where it cannot."""
        if isinstance(plan := self._with_layers, PlanError):
            raise plan
        if (found := self._staged.get(count)) is None:
            found = self._staged[count] = stages.stage_of_layers(stages.with_stages(plan, count, count))
        return found


def _idle(plan: Plan) -> Iterator[str]:
    """The kinds of parallelism that the plan was asked for and makes no use of."""
    sites, dims = resolve(plan), plan.parallel_dims
    for at, axis in enumerate(plan.mesh_dim_names):
        placed = any(parameter.placements[at] != R for site in sites.values() for parameter in site.parameters)
        if dims.size(axis) > 1 and not placed and not any(axis in site.contract.rank_local for site in sites.values()):
            yield axis
    is_layer = (site.entry.returns and "tp" in site.contract.rank_local for site in sites.values())
    if dims.sequence_parallel and not any(is_layer):
        yield "sequence parallelism"


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The winner's own freeze gives the warnings that matter."""
    with log_level("codegen", logging.ERROR):
        yield
