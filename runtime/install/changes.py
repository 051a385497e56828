"""What a script changes in a model after install: hooks, a replaced `forward`, a swapped or parametrized layer.

Such code was never proved to work on shards. A block that takes and gives full tensors is therefore run as one process
runs it, on gathered weights. If only its `forward` is new, the one that it replaced still runs in parallel. Where
neither is possible, the call is refused.
"""

import functools
import logging
from typing import Any

import attrs
from torch import nn

from codegen.plan import paths
from codegen.plan.errors import InstallError
from codegen.plan.experts import LISTED
from codegen.plan.placement import R
from codegen.runtime.collectives.generators import dropout_rates
from codegen.runtime.install.stand_ins import stand_in
from codegen.runtime.parallel.experts.region import REGION
from codegen.runtime.sharding.installation import Installation, InstalledModule, installed, record_of
from codegen.runtime.sharding.modules import unwrapped

logger = logging.getLogger("codegen")

# Hooks from these modules know of the shards, or never look at a value.
_TRUSTED = ("codegen", "torch.distributed.", "torch.utils.module_tracker", "transformers.utils.")
_KINDS_OF_HOOK = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


@attrs.define
class Watched:
    """A module that meets shards, or holds one that does, as install left it. `block` is the outermost site with shards
    around it. With `sees_shards`, its own arguments or results may be shards."""

    block: InstalledModule | None
    sees_shards: bool
    cls: type
    children: dict[str, Any]
    hooks: set[int]
    forward: Any


class KnownForward(functools.partial[Any]):
    """One that an integration has set on a module, and that allows for the shards."""


def watch_for_changes(model: nn.Module, installation: Installation) -> None:
    def visit(module: nn.Module, block: InstalledModule | None) -> None:
        record = record_of(module)
        site, is_inside = record.own_site, block is not None
        if site and not block and (site.contract.rank_local or record.generated_class):
            block = record
        sees_shards = is_inside or not takes_full_tensors(record)
        children = dict(module._modules)
        if block or sees_shards or not all(takes_full_tensors(record_of(child)) for child in module.children()):
            hooks, forward = {key for key, _ in _hooks(module)}, vars(module).get("forward")
            record.watched = Watched(block, sees_shards, _own_class(module), children, hooks, forward)
        # Around listed experts, the block's own code runs on all tokens.
        region = None if is_inside else vars(module).get(REGION)
        for child in region.experts if region and region.kind == LISTED else module.children():
            visit(child, block)

    visit(model, None)


def takes_full_tensors(record: InstalledModule) -> bool:
    """Whether the plan has the module's caller pass and receive tensors as one process has them."""
    if not (site := record.own_site):
        return True
    if site.entry.holds_logits:
        return True
    outside = [port.src for port in site.contract.inputs] + [port.dst for port in site.contract.outputs]
    return all(placement == R for placements in outside for placement in placements)


def review_changes(installation: Installation) -> list[str]:
    """Returns the paths of the blocks that have to run replicated."""
    causes: dict[InstalledModule, str] = {}
    records = list(installation.modules.values())
    on_all = (hook for kind in _KINDS_OF_HOOK for hook in getattr(nn.modules.module, f"_global{kind}").values())
    hooks_all = not all(map(_is_trusted, on_all))
    for record in records:
        if (watched := record.watched) and (cause := _change(record, watched, hooks_all)):
            if not (watched.block and _can_replicate(watched.block)):
                raise InstallError(
                    f"{cause}, and would see only this rank's shard there. Make this change before freeze and install, "
                    "or on a module whose arguments and results are full tensors"
                )
            if causes.get(watched.block) in (None, _replaced(watched.block)):
                causes[watched.block] = cause
    for record in records:
        if (cause := causes.get(record, "")) != record.replicated_because:
            record.replicated_because = cause
            record.is_wrapped = cause == _replaced(record) and not record.specs
            if cause and not record.is_wrapped:
                logger.warning("%s runs replicated, on gathered weights, because %s", paths.shown(record.path), cause)
    return sorted(f"{record.path} {record.is_wrapped}" for record in causes)


def has_own_code(model: nn.Module) -> bool:
    """Whether the script has put hooks or forwards on the modules, which freeze may not have seen."""
    inner = (module for module in model.modules() if module is not model)
    return any(
        has_replaced_forward(module) or not all(_is_trusted(hook) for _, hook in _hooks(module)) for module in inner
    )


def _change(record: InstalledModule, watched: Watched, hooks_all: bool) -> str:
    module = record.module
    if hooks_all and watched.sees_shards:
        return f"a hook for all modules runs on {paths.shown(record.path)}"
    for key, hook in _hooks(module) if watched.sees_shards else ():
        if key not in watched.hooks:
            if not any(hook is own for own in record.hooks) and not _is_trusted(hook):
                return f"a hook was added to {paths.shown(record.path)}"
            watched.hooks.add(key)
    if not (watched.block or watched.sees_shards):  # only some of its children meet shards
        known = {name: child for name, child in watched.children.items() if not takes_full_tensors(record_of(child))}
        return _swapped(record, {name: module._modules[name] for name in known if name in module._modules}, known)
    if type(module) is not watched.cls and _own_class(module) is not watched.cls:
        return f"{paths.shown(record.path)} has become a {type(module).__name__}"
    if module._modules != watched.children and (cause := _swapped(record, module._modules, watched.children)):
        return cause
    forward: Any = vars(module).get("forward")
    if forward is watched.forward or not has_replaced_forward(module):
        return ""
    if module._modules or record.specs:
        return _replaced(record)
    watched.forward = vars(module)["forward"] = stand_in(record, forward)
    return ""


def _replaced(record: InstalledModule) -> str:
    return f"the forward of {paths.shown(record.path)} was replaced"


def has_replaced_forward(module: nn.Module) -> bool:
    """Libraries undo a replacement by setting the class's own forward on the module."""
    forward = vars(module).get("forward")
    is_own = getattr(forward, "__func__", None) is type(module).forward
    return forward is not None and not is_own and not isinstance(forward, KnownForward)


def _swapped(record: InstalledModule, now: dict[str, Any], before: dict[str, Any]) -> str:
    for name, child in now.items():
        inner = child and unwrapped(child)
        if inner is not before.get(name) and not (inner and (new := installed(inner)) and new.is_adapter):
            return f"{paths.join(record.path, name)} was replaced by a {type(child).__name__}"
    return ""


def _can_replicate(block: InstalledModule) -> bool:
    site = block.own_site
    if not (site and block.generated_class and takes_full_tensors(block)) or site.entry.holds_logits:
        return False
    inner = [record for record in map(installed, block.module.modules()) if record and record is not block]
    simple = not site.contract.injection and not any(
        record.own_site and record.own_site.entry.boundary for record in inner
    )
    # Inside the block, the ranks draw from streams of their own.
    drops = any(module.training and getattr(owner, name) for module, owner, name in dropout_rates(block.module))
    return simple and not drops


def _hooks(module: nn.Module) -> list[tuple[int, Any]]:
    state = vars(module)
    return [item for kind in _KINDS_OF_HOOK if state[kind] for item in state[kind].items()]


def _is_trusted(hook: Any) -> bool:
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_TRUSTED)


def _own_class(module: nn.Module) -> type:
    """Without the classes that FSDP and a swapped matmul put over it."""
    ours = ("torch.distributed.", "codegen.runtime.", "codegen_generated")
    return next(cls for cls in type(module).__mro__ if not cls.__module__.startswith(ours))
