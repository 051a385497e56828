"""How the collectives of a process group travel. See docs/transports.md."""

from importlib import import_module
from typing import TYPE_CHECKING

from codegen.plan.errors import TransportError

if TYPE_CHECKING:
    from codegen.runtime.transport.base import Route, Transport
    from codegen.runtime.transport.selection import backend_of, open_transport

__all__ = ["Route", "Transport", "TransportError", "backend_of", "open_transport"]
_MODULES = {"Route": "base", "Transport": "base", "backend_of": "selection", "open_transport": "selection"}


def __getattr__(name: str) -> object:
    """Imports on first use, so that `profile` can be imported without torch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
