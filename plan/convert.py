"""Records to and from plain JSON values. A bad value is reported with its JSON path."""

import difflib
import itertools
import json
import keyword
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import attrs
import cattrs
from cattrs.cols import mapping_structure_factory
from cattrs.gen import make_dict_structure_fn

from codegen.plan import paths
from codegen.plan.errors import PlanError, suggestion
from codegen.plan.placement import Placement, parse_placement
from codegen.plan.records import AXES, Axis, Pattern, Source, Target

T = TypeVar("T")
Hook = Callable[[Any, Any], Any]

_BATCH = 16  # cattrs collects an exception for every bad item that it is given
_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", int: "a whole number", bool: "true or false"}


def structure(data: object, cls: type[T]) -> T:
    try:
        return _converter.structure(data, cls)
    except (cattrs.BaseValidationError, PlanError) as error:
        problems = _problems(error, "$")
        more = [f"and {len(problems) - 10} more"] if len(problems) > 10 else []
        raise PlanError("\n".join(problems[:10] + more)) from None


def unstructure(value: Any) -> Any:
    if isinstance(value, Placement):
        return str(value)
    if isinstance(value, Target):
        return {"_target_": value.path, **value.keywords} if "." in value.path or value.keywords else value.path
    if isinstance(value, dict):
        return {key: unstructure(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [unstructure(item) for item in value]
    if attrs.has(type(value)):
        written = (field.name for field in attrs.fields(type(value)) if _is_written(value, field))
        return {name: unstructure(getattr(value, name)) for name in written}
    return value


def json_path(path: str, key: str | int) -> str:
    plain = isinstance(key, str) and key.isidentifier()
    return f"{path}.{key}" if plain else f"{path}[{json.dumps(key)[:200]}]"


def is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() and part.isascii() and not keyword.iskeyword(part) for part in text.split("."))


def _is_written(record: object, field: "attrs.Attribute[Any]") -> bool:
    if field.metadata.get("always_written"):
        return True
    default: Any = field.default
    return bool(getattr(record, field.name) != (default.factory() if hasattr(default, "factory") else default))


def _problems(error: BaseException, path: str) -> list[str]:
    if isinstance(error, cattrs.IterableValidationError):
        located, rest = error.group_exceptions()
        inner = [(cause, json_path(path, note.index)) for cause, note in located]
    elif isinstance(error, cattrs.ClassValidationError):
        named, rest = error.group_exceptions()
        inner = [(cause, json_path(path, note.name)) for cause, note in named]
    elif isinstance(error, cattrs.ForbiddenExtraKeysError):
        valid = attrs.fields_dict(error.cl)
        return [f"{json_path(path, key)}: unknown key{suggestion(key, valid)}" for key in sorted(error.extra_fields)]
    else:
        return [f"{path}: {'this key is required' if isinstance(error, KeyError) else error}"]
    return [line for cause, place in inner + [(cause, path) for cause in rest] for line in _problems(cause, place)]


def _expect(value: Any, kind: type) -> Any:
    if type(value) is not kind and not (kind is list and type(value) is tuple):
        raise PlanError(f"expected {_JSON_NAMES[kind]}, found {json.dumps(value, default=repr)[:60]}")
    return value


def _axis(value: Any, _: Any) -> str:
    if _expect(value, str) not in AXES:
        hint = suggestion(value, AXES) or f"; the axes are {', '.join(AXES)}"
        raise PlanError(f"unknown axis {value[:60]!r}{hint}")
    return str(value)


def _pattern(value: Any, _: Any) -> str:
    paths.count(_expect(value, str))
    return str(value)


def _target(value: Any, _: Any) -> Target:
    keywords = {"_target_": value} if isinstance(value, str) else dict(_expect(value, dict))
    path = keywords.pop("_target_", None)
    if not isinstance(path, str) or not is_dotted_name(path):
        raise PlanError(f'"_target_" must be a dotted Python name, found {json.dumps(path, default=repr)[:60]}')
    return Target(path, keywords)


def _literal_hook(cls: Any) -> Hook:
    def hook(value: Any, _: Any) -> Any:
        if _expect(value, str) not in typing.get_args(cls):
            raise PlanError(f"expected one of {list(typing.get_args(cls))}, found {value[:60]!r}")
        return value

    return hook


def _record_hook(cls: Any) -> Hook:
    generated = make_dict_structure_fn(cls, _converter, _cattrs_forbid_extra_keys=True)
    known = attrs.fields_dict(cls)
    one_or_more = [name for name, field in known.items() if field.metadata.get("one_or_more")]

    def hook(value: Any, _: Any) -> Any:
        data = {key: item for key, item in _expect(value, dict).items() if item is not None or key not in known}
        data |= {key: [data[key]] for key in one_or_more if isinstance(data.get(key), str)}
        if cls is Source:
            # Other tools describe their source with keys of their own. Only a near miss is a mistake.
            for key in [key for key in data if not difflib.get_close_matches(key[:60], known, cutoff=0.8)]:
                data["other"] = {**_expect(data.get("other", {}), dict), key: data.pop(key)}
        return generated(data, cls)

    return hook


def _container_hook(cls: Any) -> Hook:
    is_mapping = typing.get_origin(cls) is dict
    keyed: Any = cls if is_mapping else types.GenericAlias(dict, (int, typing.get_args(cls)[0]))
    convert = mapping_structure_factory(keyed, _converter)

    def hook(value: Any, _: Any) -> Any:
        items = iter(_expect(value, dict).items() if is_mapping else enumerate(_expect(value, list)))
        converted = {}
        while batch := dict(itertools.islice(items, _BATCH)):
            converted.update(convert(batch, keyed))
        return converted if is_mapping else tuple(converted.values())

    return hook


_converter = cattrs.Converter()
for _kind in (str, int, bool):
    _converter.register_structure_hook(_kind, _expect)
_converter.register_structure_hook(Axis, _axis)
_converter.register_structure_hook(Pattern, _pattern)
_converter.register_structure_hook(Placement, lambda value, _: parse_placement(_expect(value, str)))
_converter.register_structure_hook(Target, _target)
_converter.register_structure_hook_factory(attrs.has, _record_hook)
_converter.register_structure_hook_factory(lambda cls: typing.get_origin(cls) is typing.Literal, _literal_hook)
_converter.register_structure_hook_factory(lambda cls: typing.get_origin(cls) in (dict, tuple), _container_hook)
