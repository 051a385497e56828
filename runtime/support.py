"""What generated code imports. Stored folders depend on these names, so they only ever grow."""

from pkgutil import resolve_name as load_target

from codegen.runtime.collectives.ports import Arguments, Outputs, default_of, given
from codegen.runtime.install.generated import model_class
from codegen.runtime.sharding.modules import add_bias, requested, without_bias, wrapped

__all__ = [
    "Arguments",
    "Outputs",
    "add_bias",
    "default_of",
    "given",
    "load_target",
    "model_class",
    "requested",
    "without_bias",
    "wrapped",
]
