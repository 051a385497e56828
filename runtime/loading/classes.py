"""Which class loads a checkpoint. A name alone does not say: other code may reuse those of transformers."""

from collections.abc import Mapping
from typing import Any

import transformers

from codegen.plan.configs import DIFFUSERS_CLASS
from codegen.plan.errors import CheckpointError, PlanError, suggestion
from codegen.plan.records import Source

_REMOTE = "transformers_modules."
_FINDING_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def model_class(source: Source, name: str, options: Mapping[str, Any], chosen: str | type | None = None) -> Any:
    """The checkpoint's own code if it is trusted, else the class that the plan was made for, else the config's."""
    architecture, config = source.architecture, options.get("config")
    if chosen:
        return named_class(chosen) if isinstance(chosen, str) else chosen
    stored = {} if architecture or config else stored_settings(name, options)
    if of_diffusers := source.config.get(DIFFUSERS_CLASS) or stored.get(DIFFUSERS_CLASS):
        return diffusers_class(of_diffusers)
    if options.get("trust_remote_code") and (auto := _auto_class(architecture, name, options)):
        return auto
    is_built_in = (source.module_name or "transformers.").startswith("transformers.")
    if is_built_in and (found := getattr(transformers, architecture or "", None)):
        return found
    if architecture:
        if found := _imported(architecture, source.module_name):
            return found
        if not (source.module_name or "").startswith(_REMOTE):
            raise CheckpointError(
                f"the plan is for a {architecture}, which is no transformers model or is not imported"
            )
        if not options.get("trust_remote_code"):
            raise CheckpointError(f"the plan is for a checkpoint's own {architecture}; pass trust_remote_code=True")
        return transformers.AutoModelForCausalLM
    if not isinstance(config, transformers.PreTrainedConfig):
        config = transformers.AutoConfig.from_pretrained(config or name, **options)
    return getattr(transformers, next(iter(config.architectures or ()), ""), transformers.AutoModelForCausalLM)


def named_class(name: str) -> Any:
    """One of transformers' models, or an auto class."""
    cls = getattr(transformers, name, None)
    if transformers.PreTrainedModel not in getattr(cls, "__mro__", ()) and not hasattr(cls, "_model_mapping"):
        raise PlanError(f"transformers has no model class {name[:80]!r}{suggestion(name, dir(transformers))}")
    return cls


def diffusers_class(name: str) -> Any:
    import diffusers

    if diffusers.ModelMixin not in getattr(cls := getattr(diffusers, name, None), "__mro__", ()):
        raise PlanError(f"diffusers {diffusers.__version__} has no model {name[:80]!r}")
    return cls


def stored_settings(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    finding = {option: options[option] for option in _FINDING_OPTIONS if option in options}
    settings: dict[str, Any] = transformers.PreTrainedConfig.get_config_dict(name, **finding)[0]
    return settings


def _auto_class(architecture: str | None, name: str, options: Mapping[str, Any]) -> Any:
    """The one that leads to the checkpoint's class of this name, or else to its stand-in for the built-in class."""
    config = options.get("config") or name
    if isinstance(config, transformers.PreTrainedConfig):
        settings = config.to_dict()
    else:
        settings = stored_settings(config, options)
    offered: dict[Any, str] = {
        auto: reference.rpartition(".")[2]
        for key, reference in (settings.get("auto_map") or {}).items()
        if hasattr(auto := getattr(transformers, key, None), "_model_mapping")
    }
    wanted = architecture or next(iter(settings.get("architectures") or ()), None)
    named = [auto for auto, own in offered.items() if own == wanted]
    standing_in = [auto for auto in offered if wanted in auto._model_mapping._model_mapping.values()]
    by_default = [auto for auto in offered if auto is transformers.AutoModelForCausalLM and not architecture]
    return next(iter(named + standing_in + by_default), None)


def _imported(architecture: str, module: str | None) -> Any:
    """A script's module is `__main__` in one process and has its name in another, so that need not match."""
    classes = [transformers.PreTrainedModel]
    for cls in classes:
        classes += cls.__subclasses__()
    named = [cls for cls in classes if cls.__name__ == architecture]
    of_users = [cls for cls in named if not cls.__module__.startswith(("transformers.", _REMOTE, "codegen", "abc"))]
    return next(iter([cls for cls in named if cls.__module__ == module] + of_users), None)
