"""The one record of an installed model, and the one marker by which its modules lead to it."""

import copy
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import attrs
from torch import nn
from torch.utils.hooks import RemovableHandle

from codegen.plan import Plan, paths
from codegen.plan.contracts import Site
from codegen.plan.errors import InstallError
from codegen.plan.records import PP, Layer
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.lockstep import Lockstep
from codegen.runtime.sharding.mesh_group import MeshGroup
from codegen.runtime.sharding.spec import ShardSpec
from codegen.runtime.transport.process_group import gathered_over

_MARKER = "_installed"
_running: "weakref.WeakKeyDictionary[Installation, None]" = weakref.WeakKeyDictionary()


@attrs.frozen
class Usage:
    """What a module communicates besides its transitions, as (axis, route name) pairs, and its route line's remarks."""

    forward: tuple[tuple[str, str], ...] = ()
    backward: tuple[tuple[str, str], ...] = ()
    on_request: tuple[tuple[str, str], ...] = ()
    remarks: tuple[str, ...] = ()


@attrs.frozen(eq=False)
class Installation:
    """`group` is None on simulated ranks. `modules` has this rank's modules, with their specs and hook handles.

    The modules own the installation, and not the reverse. So a part of a model may outlive the rest or be copied
    alone, and a rank need not hold every module that `sites` names.
    """

    plan: Plan
    sites: Mapping[str, Site]
    axes: Mapping[str, Axis]
    group: MeshGroup | None = None
    replica: tuple[int, ...] = ()  # the ranks that take the same inputs as this one
    name: str = "the model"
    install_alike: Any = None  # installs the same plan on another model, on the same mesh
    generators: list[Any] = attrs.field(factory=list)  # that the model keeps for itself
    pipeline: Axis | None = None  # the pp axis, which is none of `axes` as nothing has a placement on it
    carried: list[Any] = attrs.field(factory=list)  # objects whose CARRIED attributes pass from layer to layer
    modules: "weakref.WeakValueDictionary[int, InstalledModule]" = attrs.field(
        init=False, factory=weakref.WeakValueDictionary
    )

    @classmethod
    def of(
        cls,
        plan: Plan,
        sites: Mapping[str, Site],
        axes: Mapping[str, Axis],
        group: MeshGroup | None,
        install_alike: Any = None,
    ) -> "Installation":
        placing = {name: axis for name, axis in axes.items() if name != PP}
        installation = cls(plan, sites, placing, group, install_alike=install_alike, pipeline=axes.get(PP))
        if (lockstep := installation.lockstep) is None:
            return installation
        lockstep.models += 1
        replica = gathered_over([axis.group for axis in installation.batch_axes if axis.group], None)
        return attrs.evolve(installation, replica=tuple(replica), name=f"model {lockstep.models}")

    def __attrs_post_init__(self) -> None:
        if self.group is not None:
            _running[self] = None

    def add_model(self, model: nn.Module) -> None:
        """A module with several paths goes by the first that the plan names."""
        held = dict(model.named_modules(remove_duplicate=False))
        for path in ("", *filter(held.__contains__, self.sites), *held):
            self.add(held[path], path)

    def add(self, module: nn.Module, path: str, is_adapter: bool = False, is_new: bool = False) -> "InstalledModule":
        """A new module takes no part of the plan, even where it replaces a boundary."""
        if (record := installed(module)) is None:
            site = next((self.sites[at] for at in (path, *paths.ancestors(path)) if at in self.sites), None)
            record = vars(module)[_MARKER] = InstalledModule(self, module, path, None if is_new else site, is_adapter)
            self.modules[id(record)] = record
        return record

    @property
    def boundaries(self) -> list[tuple[Site, "InstalledModule"]]:
        """The modules that have an entry in the plan, outer ones first."""
        return [(site, record) for record in self.modules.values() if (site := record.own_site)]

    @functools.cached_property
    def lockstep(self) -> Lockstep | None:
        return next((axis.lockstep for axis in self.all_axes if axis.lockstep), None)

    @property
    def own_axes(self) -> list[Axis]:
        return [*filter(None, [self.pipeline]), *self.axes.values()]

    @property
    def all_axes(self) -> list[Axis]:
        """The plan's axes, and the replicas of a folded one."""
        return [*self.own_axes, *(axis.replicas for axis in self.axes.values() if axis.replicas)]

    @property
    def batch_axes(self) -> list[Axis]:
        """Those whose ranks take the same inputs."""
        return [axis for axis in self.own_axes if not axis.folded]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Installation":
        """It starts empty, and each module that is copied joins it."""
        generators, carried = copy.deepcopy((self.generators, self.carried), memo)
        return attrs.evolve(self, name=f"a copy of {self.name}"[-60:], generators=generators, carried=carried)


@attrs.define(eq=False, getstate_setstate=False)
class InstalledModule:
    """One module's part of an installation. `site` is its own, or else the innermost around it."""

    installation: Installation
    module: nn.Module
    path: str
    site: Site | None
    is_adapter: bool = False
    specs: dict[str, ShardSpec] = attrs.field(factory=dict)  # of its sharded parameters and buffers
    hooks: dict[Any, RemovableHandle] = attrs.field(factory=dict)
    collectives: dict[str, Any] = attrs.field(factory=dict)  # by axis, on a boundary
    usages: list[Usage] = attrs.field(factory=list)
    ignored_by: tuple[str, ...] = ()  # "ddp" and "fsdp", where these must leave its tensors alone
    stays_on_host: bool = False  # it holds offloaded experts
    fsdp_parameters: dict[str, Any] = attrs.field(factory=dict)
    generated_class: type | None = None
    owned: list[nn.Module] = attrs.field(factory=list)  # the modules whose tensors are plain shards while this one runs
    full_attributes: list[tuple[Any, str, Any]] = attrs.field(factory=list)  # as they were, by owner and name
    inner_attributes: list[tuple[Any, str, Any]] = attrs.field(factory=list)  # that only its own forward sees
    watched: Any = None  # what it was like at install
    replicated_because: str = ""  # a change after install makes it run on gathered weights
    is_wrapped: bool = False  # that change is only a new `forward`, which may call the generated one
    local_attributes: list[tuple[Any, str, Any]] = attrs.field(factory=list)  # the shard's, for that call
    communicators: list[Any] = attrs.field(factory=list)  # on the root, for comparing a compiled graph's inputs
    decode_step: Any = None  # after `compile_decode`
    stages: tuple[int, ...] = ()  # on which it runs, if it has parameters and lies in a layer
    layer: Layer | None = None
    step: Any = None  # on the root, the latest that `codegen.pipeline` made

    @property
    def own_site(self) -> Site | None:
        return self.site if self.site and self.site.path == self.path else None

    @property
    def rank_local(self) -> tuple[str, ...]:
        return self.site.contract.rank_local if self.site else ()

    def add_hook(self, register: Callable[..., RemovableHandle], hook: Any, **options: bool) -> None:
        if hook not in self.hooks:
            self.hooks[hook] = register(hook, **options)
            if options.get("prepend"):  # torch 2.11's compiler finds a hook by the order in which they were inserted
                table: Any = self.hooks[hook].hooks_dict_ref()
                for key in list(table):
                    table[key] = table.pop(key)

    def __deepcopy__(self, memo: dict[int, Any]) -> "InstalledModule":
        twin = memo[id(self)] = object.__new__(InstalledModule)
        memo[id(self.site)] = self.site
        for field in attrs.fields(InstalledModule):
            setattr(twin, field.name, copy.deepcopy(getattr(self, field.name), memo))
        twin.installation.modules[id(twin)] = twin
        return twin


def installed(module: nn.Module) -> InstalledModule | None:
    return vars(module).get(_MARKER)


def record_of(module: nn.Module) -> InstalledModule:
    """For a module that is known to be installed."""
    record: InstalledModule = vars(module)[_MARKER]
    return record


def installation_of(model: nn.Module) -> Installation | None:
    """Also for a wrapper around an installed model."""
    return next((record.installation for record in map(installed, model.modules()) if record), None)


def require_installation(model: nn.Module) -> Installation:
    if installation := installation_of(model):
        return installation
    raise InstallError(f"no plan is installed on this {type(model).__name__}")


def installations() -> list[Installation]:
    """Those of this process, oldest first."""
    return list(_running)


def installed_modules() -> list[InstalledModule]:
    """Those of all models in this process."""
    return [record for installation in installations() for record in list(installation.modules.values())]


def before_forward(module: nn.Module, hook: Callable[..., Any], **options: bool) -> None:
    """Register a forward pre-hook, once, and keep its handle."""
    record_of(module).add_hook(module.register_forward_pre_hook, hook, **options)


def after_forward(module: nn.Module, hook: Callable[..., Any], **options: bool) -> None:
    record_of(module).add_hook(module.register_forward_hook, hook, **options)
