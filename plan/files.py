"""Reading and writing plan.json."""

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from codegen.plan import paths
from codegen.plan.convert import json_path, structure, unstructure
from codegen.plan.errors import PlanError
from codegen.plan.records import FORMAT_VERSION, MAX_RANKS, Plan

MAX_BYTES = 32 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 1_000_000
MAX_PATHS = 1_000_000
MAX_LAYERS = 20_000
MAX_FLOWS = 200_000
_WIDTH = 110

PlanLike = Plan | Mapping[str, Any] | str | os.PathLike[str]


def load(plan: PlanLike) -> Plan:
    """A plan from its path or from parsed JSON. A Plan is returned as it is."""
    if isinstance(plan, Plan):
        return plan
    if isinstance(plan, Mapping):
        return _from_json(dict(plan))
    data = read_json(Path(plan))
    try:
        return _from_json(data)
    except PlanError as error:
        raise PlanError("\n".join(f"{plan}: {line}" for line in str(error).splitlines())) from None


def save(plan: Plan, path: str | os.PathLike[str]) -> None:
    """Write the plan, leaving an earlier file intact if that fails."""
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.write_bytes(dumps(plan).encode())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def dumps(record: object) -> str:
    """Canonical text: sorted keys, ASCII, and short values on one line."""
    return _layout(unstructure(record), 0, 0) + "\n"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def decisions_digest(plan: Plan) -> str:
    """Freeze stores this, so that install can tell a derived plan from an edited one."""
    staging = [plan.pipeline_size, plan.stages, plan.source.layers, plan.source.flows] if plan.stages else []
    return digest(dumps([plan.axis_sizes, plan.param_plan, plan.injections, plan.tied_pairs, *staging]))[:16]


def layout_digest(plan: Plan) -> str:
    """Changes with whatever decides what a rank holds."""
    return digest(dumps([decisions_digest(plan), plan.parallel_dims, plan.stages, plan.source.shapes]))[:16]


def read_json(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise PlanError(f"larger than the limit of {MAX_BYTES // 2**20} MiB")
        if sum(map(content.count, (b",", b"[", b"{"))) > MAX_VALUES:  # one of these comes before each value
            raise PlanError(f"more than the limit of {MAX_VALUES:,} values")
        return _plain(json.loads(content, object_pairs_hook=_Pairs), "$", 0)
    except OSError as error:
        raise PlanError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise PlanError(f"{path}:{error.lineno}:{error.colno}: not JSON: {error.msg}") from None
    except RecursionError:
        raise PlanError(f"{path}: nested deeper than the limit of {MAX_DEPTH} levels") from None
    except ValueError as error:
        raise PlanError(f"{path}: {error}") from None


def check_version(data: Any, known: int) -> None:
    version = data.get("format_version", known) if isinstance(data, dict) else known
    if type(version) is int and not 1 <= version <= known:
        raise PlanError(f"$.format_version: this release reads up to {known}, not {version}; upgrade parallel-codegen")


class _Pairs(list[tuple[str, Any]]):
    """A JSON object before its keys are known to be unique."""


def _plain(value: Any, path: str, depth: int) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        raise PlanError(f"{path}: {value} is not a JSON number")
    if not isinstance(value, list):
        return value
    if depth >= MAX_DEPTH:
        raise PlanError(f"{path}: nested deeper than the limit of {MAX_DEPTH} levels")
    is_object = isinstance(value, _Pairs)
    items = {
        key: _plain(item, json_path(path, key), depth + 1) if isinstance(item, list | float) else item
        for key, item in (value if is_object else enumerate(value))
    }
    if len(items) < len(value):
        twice = Counter(key for key, _ in value).most_common(1)[0][0]
        raise PlanError(f"{json_path(path, twice)}: duplicate key")
    return items if is_object else list(items.values())


def _from_json(data: Any) -> Plan:
    check_version(data, FORMAT_VERSION)
    plan = structure(data, Plan)
    source = plan.source
    patterns = [*plan.param_plan, *plan.boundary_classes, *plan.replicated]
    patterns += [*source.modules, *source.shapes, *source.units, *source.attributes, *source.unreached]
    patterns += [pattern for rule in plan.injections for pattern in rule.match]
    patterns += [pattern for edge in plan.dataflow for pattern in (edge.producer, edge.consumer)]
    if sum(map(paths.count, patterns)) > MAX_PATHS:
        raise PlanError(f"$: the patterns stand for more than the limit of {MAX_PATHS:,} paths")
    _check_stage_limits(plan)
    return plan


def _check_stage_limits(plan: Plan) -> None:
    layers = [(paths.count(layer.modules), len(layer.uses) + len(layer.leaves)) for layer in plan.source.layers]
    members = sum(paths.count(pattern) for stage in plan.stages for pattern in stage.modules)
    flows = sum(max(paths.count(flow.producer), paths.count(flow.consumer)) for flow in plan.source.flows)
    for place, found, limit, what in (
        ("stages", len(plan.stages), MAX_RANKS, "stages"),
        ("stages", members, MAX_LAYERS, "layers"),
        ("source.layers", sum(count for count, _ in layers), MAX_LAYERS, "layers"),
        ("source.layers", sum(count * names for count, names in layers), MAX_FLOWS, "names in uses and leaves"),
        ("source.flows", flows, MAX_FLOWS, "flows"),
    ):
        if found > limit:
            raise PlanError(f"$.{place}: more than the limit of {limit:,} {what}")


def _layout(value: Any, indent: int, used: int) -> str:
    flat = json.dumps(value, sort_keys=True, allow_nan=False)
    if not isinstance(value, dict | list) or not value or indent + used + len(flat) <= _WIDTH:
        return flat
    if isinstance(value, dict):
        items, brackets = [(f"{json.dumps(key)}: ", value[key]) for key in sorted(value)], "{}"
    else:
        items, brackets = [("", item) for item in value], "[]"
    lines = (" " * (indent + 2) + label + _layout(item, indent + 2, len(label)) for label, item in items)
    return brackets[0] + "\n" + ",\n".join(lines) + "\n" + " " * indent + brackets[1]
