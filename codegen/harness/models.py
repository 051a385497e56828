"""Building a model, with fresh weights, from what a user or a plan names."""

import contextlib
import logging
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from codegen.plan.convert import is_dotted_name
from codegen.plan.errors import PlanError, first_line
from codegen.plan.files import read_json
from codegen.plan.records import Source


@attrs.frozen
class Built:
    model: nn.Module
    example_inputs: Any = None
    factory: str | None = None


def build_named(name: str) -> Built:
    """From a Hugging Face id, a folder with a config.json, or `package.module:factory`. No weights are read."""
    if ":" in name and not Path(name).exists():
        return _from_factory(name)
    if name.startswith((".", "/")) or Path(name).exists():
        folder = Path(name).parent if Path(name).name == "config.json" else Path(name)
        if not (folder / "config.json").is_file():
            raise PlanError(f"{name} is not a folder with a config.json")
        return Built(_from_settings(read_json(folder / "config.json"), name))
    try:
        config = _transformers().AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise PlanError(f"cannot read the config of {name}: {first_line(error)}") from None
    return Built(_from_config(config, name))


def build_recorded(source: Source) -> Built:
    """The model that a plan was made for."""
    if source.factory:
        return _from_factory(source.factory)
    settings = source.config or {"model_type": source.model_type, **source.structure}
    if not settings.get("model_type"):
        raise PlanError("the plan does not say how to build its model; name it with --model")
    architectures = {"architectures": [source.architecture]} if source.architecture else {}
    return Built(_from_settings({**settings, **architectures}, "the plan's source"))


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """What transformers says about made-up weights and inputs is not the user's business."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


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


def _from_settings(settings: Any, origin: str) -> nn.Module:
    transformers = _transformers()
    kind = settings.get("model_type") if isinstance(settings, dict) else None
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise PlanError(f"{origin}: transformers {transformers.__version__} has no model_type {kind!r}")
    cls = transformers.CONFIG_MAPPING[kind]
    try:
        config = cls.from_dict(cls._decode_special_floats(settings))
    except Exception as error:
        raise PlanError(f"{origin}: bad config: {' '.join(str(error).split())[:300]}") from None
    return _from_config(config, origin)


def _from_config(config: Any, origin: str) -> nn.Module:
    transformers = _transformers()
    named: Any = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    try:
        if transformers.PreTrainedModel in getattr(named, "__mro__", ()):
            model: nn.Module = named._from_config(config)
        elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            model = transformers.AutoModelForCausalLM.from_config(config)
        else:
            model = transformers.AutoModel.from_config(config)
    except Exception as error:
        raise PlanError(f"cannot build a model from {origin}: {first_line(error)}") from None
    return model


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise PlanError("this model needs transformers: install the `transformers` extra") from None
    return transformers
