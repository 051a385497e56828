"""The generated folder of a script that names none. One rank freezes and emits, and later starts find the result."""

import contextlib
import enum
import functools
import hashlib
import inspect
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import platformdirs
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from codegen.check.preflight import emit_checked
from codegen.emitter import write
from codegen.emitter.source import describe
from codegen.plan import Plan
from codegen.plan.errors import InstallError
from codegen.plan.experts import EP
from codegen.plan.folder import CODE, MANIFEST, PLAN, read_text
from codegen.plan.records import AXES
from codegen.plan.versions import versions
from codegen.runtime.collectives.containers import named_leaves
from codegen.runtime.install.changes import has_own_code
from codegen.runtime.install.generated import Generated
from codegen.runtime.install.model_checks import config_settings
from codegen.runtime.integrations.peft import without_adapters
from codegen.runtime.parallel.experts.folding import members_of
from codegen.runtime.sharding.mesh_group import MeshGroup
from codegen.runtime.sharding.modules import named_tensors

# Freeze tries both modes, and the others say where a model came from.
_IGNORED_ATTRIBUTES = {*vars(nn.Module()), "name_or_path", "_internal_dict"}


def cached_folder(
    model: nn.Module,
    mesh: DeviceMesh,
    expert_mesh: DeviceMesh | None,
    freeze: Callable[..., Plan],
    options: Mapping[str, Any],
) -> Path:
    """All ranks of the mesh must call this. The first one's model and options decide."""
    group, what = MeshGroup.of(mesh), f"generate the code for this {type(model).__name__}"
    options = {**_layout(mesh, expert_mesh), **options, "more_examples": list(options.get("more_examples", ()))}
    root = platformdirs.user_cache_path("parallel-codegen") / "generated"

    def find_or_make() -> tuple[str, dict[str, str]]:
        with without_adapters(model) as base:
            folder, is_known = root / f"{type(base).__name__}-{_key(base, options)}", _is_fully_described(base)
        root.mkdir(mode=0o700, parents=True, exist_ok=True)  # its files are run
        if not (is_known and _is_intact(folder)):
            emit_checked(freeze(model, **options), folder)
        print(f"codegen: the generated code is {folder / CODE}", file=sys.stderr)
        return folder.name, {name: read_text(folder / name) for name in (CODE, PLAN, MANIFEST)}

    def copy_to_host() -> None:
        if min(rank for rank, (_, place) in reports.items() if place == here) == dist.get_rank():
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            write(files, root / name)

    made = group.attempt(what, lambda: dist.get_rank() == group.ranks[0] and find_or_make(), InstallError)
    reports = group.gather((made, here := (socket.gethostname(), root)))
    name, files = reports[group.ranks[0]][0] or ("", {})
    group.attempt(what, copy_to_host, InstallError)
    return root / name


def _layout(mesh: DeviceMesh, expert_mesh: DeviceMesh | None) -> dict[str, int]:
    sizes = dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=False))
    layout: dict[str, int] = {EP: len(members_of(expert_mesh))} if expert_mesh is not None else {}
    layout.update((axis, sizes[axis]) for axis in AXES if axis in sizes)
    if not layout:
        raise InstallError(
            f"without a folder, the mesh's axes give the layout, and this mesh has {sizes or 'no named axis'}; "
            f"name an axis {', '.join(map(repr, AXES[:-1]))} or {AXES[-1]!r}"
        )
    return layout


def _is_intact(folder: Path) -> bool:
    with contextlib.suppress(InstallError):
        return bool(Generated.read(folder))
    return False


def _key(model: nn.Module, options: Mapping[str, Any]) -> str:
    """Of all that freeze goes by."""
    classes = sorted(_classes(model), key=_name)
    first_names: dict[Tensor, str] = {}
    facts = [
        _own_source(),
        sorted(versions("torch", *{cls.__module__.partition(".")[0] for cls in classes}).items()),
        [(_name(cls), describe(cls.__module__, cls.__qualname__), _script_of(cls)) for cls in classes],
        config_settings(model),
        [(path, _name(type(module)), [*_attributes(module)]) for path, module in model.named_modules()],
        [(name, t.shape, t.dtype, first_names.setdefault(t, name)) for name, _, _, t in named_tensors(model)],
        [(name, _described(leaf)) for name, leaf in named_leaves(dict(sorted(options.items())), "options")],
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _is_fully_described(model: nn.Module) -> bool:
    """A hook, or a class from a notebook, may change without a trace in the key."""
    readable = all(_is_of_a_file(cls) or cls.__module__.startswith("torch.") for cls in _classes(model))
    return readable and not has_own_code(model) and "forward" not in vars(model)


def _classes(model: nn.Module) -> set[type]:
    """Those of the modules, and of the objects that they call, such as an attention processor."""
    helpers = (value for module in model.modules() for value in vars(module).values() if callable(value))
    return {type(each) for each in (*model.modules(), *helpers) if type(each).__module__ != "builtins"}


def _is_of_a_file(cls: type) -> bool:
    return Path(getattr(sys.modules.get(cls.__module__), "__file__", None) or "").is_file()


def _script_of(cls: type) -> str:
    """The text of a class's file, where it has no fingerprint."""
    if not _is_of_a_file(cls) or describe(cls.__module__, cls.__qualname__):
        return ""
    return hashlib.sha256(Path(inspect.getfile(cls)).read_bytes()).hexdigest()


def _attributes(module: nn.Module) -> Iterator[tuple[str, object]]:
    for attribute, value in sorted(vars(module).items()):
        if attribute not in _IGNORED_ATTRIBUTES:
            yield from ((name, _described(leaf)) for name, leaf in named_leaves(value, attribute))


def _described(leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype  # an example's values are often drawn anew at each start
    if isinstance(leaf, int | float | str | enum.Enum | None):
        return leaf
    if isinstance(leaf, functools.partial):
        return [_described(part) for _, part in named_leaves((leaf.func, leaf.args, leaf.keywords), "")]
    if inspect.isfunction(leaf):
        constants = [value for value in leaf.__code__.co_consts if not inspect.iscode(value)]
        return _name(leaf), leaf.__code__.co_code, leaf.__code__.co_names, [*map(_described, constants)]
    return _name(leaf if inspect.isroutine(leaf) or inspect.isclass(leaf) else type(leaf))


def _name(item: Any) -> str:
    return f"{getattr(item, '__module__', '')}.{item.__qualname__}"


@functools.cache
def _own_source() -> str:
    """A clone changes without a new version number."""
    folders = [path for path in sorted(Path(__file__).parent.iterdir()) if path.is_dir()]
    files = (file for folder in folders for file in sorted(folder.rglob("*")) if file.suffix in (".py", ".jinja"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
