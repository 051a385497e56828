"""The generated folder of a script that names none. One rank freezes and emits, and later starts find the result."""

import contextlib
import socket
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import platformdirs
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from codegen.cache_key import cache_key
from codegen.check.preflight import emit_checked
from codegen.emitter import write
from codegen.plan import Plan
from codegen.plan.errors import InstallError
from codegen.plan.experts import EP
from codegen.plan.folder import CODE, MANIFEST, PLAN, read_text
from codegen.plan.records import PARALLELISM
from codegen.runtime.install.generated import Generated
from codegen.runtime.integrations.peft import without_adapters
from codegen.runtime.parallel.experts.folding import members_of
from codegen.runtime.sharding.mesh_group import MeshGroup


def cached_folder(
    model: nn.Module,
    mesh: DeviceMesh,
    expert_mesh: DeviceMesh | None,
    freeze: Callable[..., Plan],
    options: Mapping[str, Any],
) -> Path:
    """All ranks of the mesh must call this. The first one's model and options decide."""
    group, what = MeshGroup.of(mesh), f"generate the code for this {type(model).__name__}"
    layout = _layout(mesh, expert_mesh, may_be_empty=bool(options.get("offload_experts")))
    options = {**layout, **options, "more_examples": list(options.get("more_examples", ()))}
    root = platformdirs.user_cache_path("parallel-codegen") / "generated"

    def find_or_make() -> tuple[str, dict[str, str]]:
        with without_adapters(model) as base:
            key, is_known = cache_key(base, options)
        folder = root / f"{type(base).__name__}-{key}"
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


def _layout(mesh: DeviceMesh, expert_mesh: DeviceMesh | None, may_be_empty: bool) -> dict[str, int]:
    sizes = dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=False))
    layout: dict[str, int] = {EP: len(members_of(expert_mesh)), "tp": 1} if expert_mesh is not None else {}
    layout.update((axis, sizes[axis]) for axis in PARALLELISM if axis in sizes)
    if not (layout or may_be_empty):
        raise InstallError(
            f"without a folder, the mesh's axes give the layout, and this mesh has {sizes or 'no named axis'}; "
            f"name an axis {' or '.join(map(repr, PARALLELISM))}"
        )
    return layout


def _is_intact(folder: Path) -> bool:
    with contextlib.suppress(InstallError):
        return bool(Generated.read(folder))
    return False
