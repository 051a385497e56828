"""The JSON Schema of plan.json, derived from the records. Run this file to print it."""

import json
import re
import types
import typing
from typing import Any

import attrs

from codegen.plan.placement import SYNTAX, Placement
from codegen.plan.records import AXES, FORMAT_VERSION, MAX_RANKS, PARALLELISM, Axis, Pattern, Plan, Source, Target

Schema = dict[str, Any]

# The reader drops white space anywhere in a placement, so each atom of its syntax may be followed by some.
_SPACED = re.sub(r"\(\?:|\{[\d,]+\}|[()|?*]|(\\.|\[.*?\]|.)", lambda m: rf"(?:{m[1]}\s*)" if m[1] else m[0], SYNTAX)
_SEGMENT = r"(\{[0-9]+(-[0-9]+)?(,[0-9]+(-[0-9]+)?)*\}|[^.{][^.]*)?"
_NAME = {"type": "string", "pattern": r"^[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z_][A-Za-z0-9_]*)*$"}

_SCALARS: dict[Any, Schema] = {str: {"type": "string"}, int: {"type": "integer"}, bool: {"type": "boolean"}, Any: {}}
_SPELT: dict[Any, tuple[str, Schema]] = {
    Axis: ("Axis", {"enum": list(AXES)}),
    Pattern: ("Pattern", {"type": "string", "pattern": rf"^{_SEGMENT}(\.{_SEGMENT})*$"}),
    Placement: ("Placement", {"type": "string", "pattern": rf"^\s*(?:{_SPACED})$", "examples": ["R", "S(-1)"]}),
    Target: (
        "Target",
        {"anyOf": [_NAME, {"type": "object", "properties": {"_target_": _NAME}, "required": ["_target_"]}]},
    ),
}
# What the records check for themselves, by field name.
_CONSTRAINTS: dict[str, Schema] = {
    "format_version": {"minimum": 1, "maximum": FORMAT_VERSION},
    "mesh_dim_names": {"uniqueItems": True},
    "out_names": {"uniqueItems": True},
    "tied_pairs": {"items": {"type": "array", "items": {"type": "string"}, "minItems": 2, "maxItems": 2}},
    **{f"{axis}_size": {"minimum": 1, "maximum": MAX_RANKS} for axis in PARALLELISM},
    "flops": {"minimum": 0},
}


def plan_schema() -> Schema:
    definitions: Schema = {}
    root = _record(Plan, definitions)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "plan.json",
        **root,
        "$defs": definitions,
    }


def _record(cls: Any, definitions: Schema) -> Schema:
    required = [field.name for field in attrs.fields(cls) if field.default is attrs.NOTHING]
    properties = {}
    for field in attrs.fields(cls):
        choices = [_schema(field.type, definitions) | _CONSTRAINTS.get(field.name, {})]
        if field.metadata.get("one_or_more"):
            choices.append(_schema(typing.get_args(field.type)[0], definitions))
        properties[field.name] = choices[0] if field.name in required else {"anyOf": [*choices, {"type": "null"}]}
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": cls is Source}


def _schema(kind: Any, definitions: Schema) -> Schema:
    if kind in _SCALARS:
        return _SCALARS[kind]
    if kind in _SPELT or attrs.has(kind):
        name, definition = _SPELT.get(kind) or (kind.__name__, _record(kind, definitions))
        definitions[name] = definition
        return {"$ref": f"#/$defs/{name}"}
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return {"enum": list(arguments)}
    if origin in (types.UnionType, typing.Union):  # `X | None`; the record allows the null
        return _schema(arguments[0], definitions)
    if origin is tuple:
        return {"type": "array", "items": _schema(arguments[0], definitions)}
    keys, values = (_schema(argument, definitions) for argument in arguments)
    return {"type": "object", "additionalProperties": values} | ({} if arguments[0] is str else {"propertyNames": keys})


if __name__ == "__main__":
    print(json.dumps(plan_schema(), indent=2))
