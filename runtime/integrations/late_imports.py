"""Adapts a library once the user imports it. Importing it for them would cost every job seconds and memory."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, adapt: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        adapt(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, adapt))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, adapt: Callable[[ModuleType], None]) -> None:
        self._name, self._adapt, self._searching = name, adapt, False

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                self._adapt(module)

            spec.loader.exec_module = execute_and_adapt
        return spec
