"""A user's own decisions about some boundaries, laid over the derived ones."""

from collections.abc import Mapping
from typing import Any

import attrs
from torch import nn

from codegen.plan import paths
from codegen.plan.convert import structure, unstructure
from codegen.plan.errors import PlanError, suggestion
from codegen.plan.records import Entry, Injection


@attrs.frozen
class Overrides:
    kept: list[str]  # parameters that stay replicated
    keys: dict[str, dict[str, Any]]  # by module path
    injections: tuple[Injection, ...]

    @classmethod
    def read(cls, wishes: Mapping[str, Any], model: nn.Module) -> "Overrides":
        modules = dict(model.named_modules(remove_duplicate=False))
        kept: list[str] = []
        keys: dict[str, dict[str, Any]] = {}
        injections = []
        for pattern, wish in wishes.items():
            try:
                if not (matched := paths.select(pattern, modules)):
                    raise PlanError(f"it matches no module{suggestion(pattern, set(map(paths.family, modules)))}")
                if wish == "replicate":
                    kept += [name for path in matched for name, _ in modules[path].named_parameters(path)]
                    continue
                if not isinstance(wish, Mapping):
                    raise PlanError(f'write "replicate" or an object with keys of an entry, not {wish!r}')
                rule = {key: value for key, value in wish.items() if key in attrs.fields_dict(Injection)}
                own = {key: value for key, value in wish.items() if key not in rule}
                structure(own, Entry)
                keys |= {path: keys.get(path, {}) | own for path in matched}
                injections += [structure({**rule, "match": pattern}, Injection)] if rule else []
            except PlanError as error:
                raise PlanError(f"override {pattern!r}: {error}") from None
        return cls(kept, keys, tuple(injections))

    def applied(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        derived: dict[str, Any] = {path: unstructure(entries[path]) if path in entries else {} for path in self.keys}
        return {**entries, **{path: structure(derived[path] | own, Entry) for path, own in self.keys.items()}}
