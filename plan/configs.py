"""The config.json of the model that a plan names. Nothing here imports torch or uses the network."""

import json
from pathlib import Path
from typing import Any

from codegen.plan.errors import PlanError
from codegen.plan.files import digest

CONFIG = "config.json"
DIFFUSERS_CLASS = "_class_name"  # a key that only its configs have
# They differ between machines, or say nothing about the model.
VOLATILE_KEYS = ("_name_or_path", "transformers_version", "_diffusers_version")


def located(name: str, plan_path: Path) -> str:
    """A folder was named from where freeze ran, which is usually the plan's folder or one above it."""
    places = (base / name for base in (Path(), *plan_path.absolute().parents))
    return next((str(place) for place in places if _local_file(place).is_file()), name)


def config_file(name: str) -> Path | None:
    """That of a folder, or of a Hugging Face id if it has been downloaded."""
    if (local := _local_file(Path(name))).is_file():
        return local
    try:
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(name, CONFIG)
    except (ImportError, ValueError):  # the latter for a name that is no id
        return None
    return Path(cached) if isinstance(cached, str) else None


def read_config(file: Path) -> dict[str, Any]:
    try:
        settings = parse_config(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise PlanError(f"cannot read {file}: {error}") from None
    if not isinstance(settings, dict):
        raise PlanError(f"{file} is no JSON object")
    return settings


def parse_config(text: str | bytes) -> Any:
    return json.loads(text, object_hook=lambda found: {k: v for k, v in found.items() if k not in VOLATILE_KEYS})


def config_digest(settings: dict[str, Any]) -> str:
    return digest(json.dumps(settings, sort_keys=True))[:16]


def _local_file(place: Path) -> Path:
    return place if place.name == CONFIG else place / CONFIG
