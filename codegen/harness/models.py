"""Building a model, with fresh weights, from what a user or a plan names."""

import contextlib
import importlib
import logging
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from codegen.plan.configs import DIFFUSERS_CLASS, config_file, read_config
from codegen.plan.convert import is_dotted_name
from codegen.plan.errors import PlanError, first_line
from codegen.plan.records import Source
from codegen.runtime.sharding.modules import log_level


@attrs.frozen
class Built:
    model: nn.Module
    example_inputs: Any = None
    factory: str | None = None


def build_named(name: str, class_name: str | None = None) -> Built:
    """From a Hugging Face id, a folder with a config.json, or `package.module:factory`. No weights are read."""
    if ":" in name and not Path(name).exists():
        if class_name:
            raise PlanError(f"a class cannot be chosen for the factory {name}, which builds its own")
        return _from_factory(name)
    if name.startswith((".", "/")) or Path(name).exists():
        if not (file := config_file(name)):
            raise PlanError(f"{name} is not a folder with a config.json")
        return Built(_from_settings(read_config(file), name, class_name))
    try:
        config = _library("transformers").AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise PlanError(f"cannot read the config of {name}: {first_line(error)}") from None
    return Built(_from_config(config, name, class_name))


def build_recorded(source: Source) -> Built:
    """The model that a plan was made for."""
    if source.factory:
        return _from_factory(source.factory)
    settings = source.config or {"model_type": source.model_type, **source.structure}
    if not (settings.get("model_type") or DIFFUSERS_CLASS in settings):
        raise PlanError("the plan does not say how to build its model; name it with --model")
    architectures = {"architectures": [source.architecture]} if source.architecture else {}
    return Built(_from_settings({**settings, **architectures}, "the plan's source"))


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """What transformers says about made-up weights and inputs is not the user's business."""
    with log_level("transformers", logging.ERROR):
        yield


def _from_factory(name: str) -> Built:
    if not all(map(is_dotted_name, name.split(":", 1))):
        raise PlanError(f"{name!r} is no folder, and not of the form package.module:factory")
    try:
        made = pkgutil.resolve_name(name)()
    except Exception as error:
        raise PlanError(f"cannot build a model from {name}: {first_line(error)}") from None
    model, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise PlanError(f"{name} must return a module, or a module and its example inputs; got {type(made).__name__}")
    return Built(model, inputs, name)


def _from_settings(settings: dict[str, Any], origin: str, class_name: str | None = None) -> nn.Module:
    if DIFFUSERS_CLASS in settings:
        return _from_diffusers(settings, origin, class_name or settings[DIFFUSERS_CLASS])
    transformers, kind = _library("transformers"), settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise PlanError(f"{origin}: transformers {transformers.__version__} has no model_type {kind!r}")
    cls = transformers.CONFIG_MAPPING[kind]
    try:
        config = cls.from_dict(cls._decode_special_floats(settings))
    except Exception as error:
        raise PlanError(f"{origin}: bad config: {' '.join(str(error).split())[:300]}") from None
    return _from_config(config, origin, class_name)


def _from_config(config: Any, origin: str, class_name: str | None) -> nn.Module:
    transformers = _library("transformers")
    from codegen.runtime.loading.classes import named_class  # which imports transformers

    cls: Any = named_class(class_name) if class_name else None
    if cls is None:
        cls = getattr(transformers, next(iter(config.architectures or ()), ""), None)
        if transformers.PreTrainedModel not in getattr(cls, "__mro__", ()):
            autos = (getattr(transformers, f"AutoModelFor{task}") for task in ("CausalLM", "ImageTextToText"))
            cls = next((auto for auto in autos if type(config) in auto._model_mapping), transformers.AutoModel)
    elif not isinstance(config, getattr(cls, "config_class", None) or object):
        raise PlanError(f"{class_name} takes a {cls.config_class.__name__}, and {origin} has a {type(config).__name__}")
    try:
        model: nn.Module = cls._from_config(config) if issubclass(cls, nn.Module) else cls.from_config(config)
    except Exception as error:
        raise PlanError(f"cannot build a model from {origin}: {first_line(error)}") from None
    return model


def _from_diffusers(settings: dict[str, Any], origin: str, class_name: Any) -> nn.Module:
    _library("diffusers")
    from codegen.runtime.loading.classes import diffusers_class  # which imports transformers

    cls = diffusers_class(str(class_name))
    try:
        model: nn.Module = cls.from_config({key: value for key, value in settings.items() if key != "architectures"})
    except Exception as error:
        raise PlanError(f"cannot build a model from {origin}: {first_line(error)}") from None
    return model


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise PlanError(f"this model needs {name}: install the `{name}` extra") from None
