"""Opening a generated folder: its plan, and the classes of its code."""

import itertools
import linecache
import sys
import types
from collections.abc import Mapping
from contextvars import ContextVar
from pathlib import Path

import attrs
from torch import nn

from codegen.plan import Plan, load
from codegen.plan.errors import CodegenError, InstallError, first_line
from codegen.plan.files import digest
from codegen.plan.folder import CODE, PLAN, Manifest, read_manifest, read_text
from codegen.plan.paths import PathTable
from codegen.runtime.collectives.ownership import owning
from codegen.runtime.sharding.modules import setting

_numbers = itertools.count()


@attrs.frozen
class Generated:
    plan: Plan
    manifest: Manifest
    code: str
    filename: str

    @classmethod
    def read(cls, folder: Path) -> "Generated":
        mend = "run `python -m codegen emit` on the plan"
        try:
            manifest = read_manifest(folder)
            texts = {name: read_text(folder / name) for name in (CODE, PLAN)}
        except (CodegenError, OSError) as error:
            raise InstallError(f"{folder} is not a complete generated folder ({error}); {mend}") from None
        for name, text in texts.items():
            if digest(text) != manifest.files.get(name):
                raise InstallError(f"{folder / name} was edited, or is stale: emit did not write it this way; {mend}")
        return cls(load(folder / PLAN), manifest, texts[CODE], str((folder / CODE).resolve()))

    def load_classes(self, model: nn.Module) -> PathTable[type]:
        """Run the text that was checked. An import could find bytecode of an older one."""
        namespace = types.ModuleType(f"codegen_generated_{next(_numbers)}")
        sys.modules[namespace.__name__] = namespace  # where torch.compile looks for a function's globals
        linecache.cache[self.filename] = (len(self.code), None, self.code.splitlines(True), self.filename)
        try:
            with setting(live_classes, {type(module).__qualname__: type(module) for module in model.modules()}):
                exec(compile(self.code, self.filename, "exec"), vars(namespace))
        except Exception as error:
            raise InstallError(f"cannot load {CODE}: {first_line(error)}") from error
        for cls in set(namespace.BOUNDARIES.values()):
            was_wrapped = cls.forward.__code__.co_filename != self.filename
            cls.forward = owning(cls.forward, cls.__bases__[0].forward)
            if was_wrapped:  # by its base class, whose wrapper checkpoints a layer only if it is the outermost
                super(cls, cls).__init_subclass__()
        return PathTable(namespace.BOUNDARIES)


live_classes: ContextVar[Mapping[str, type]] = ContextVar("live_classes")


def model_class(qualname: str) -> type:
    """A class that no import reaches, taken from the model that is being installed."""
    return live_classes.get()[qualname]
