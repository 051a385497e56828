"""The top of the generated file: its imports, and the names that it looks up once."""

import re
from collections import defaultdict
from collections.abc import Iterable

from codegen.emitter.layout import Code, Group, Names, around, call, fits, lines, string
from codegen.emitter.source import SCRIPTS, TORCH_NN
from codegen.plan.convert import is_dotted_name
from codegen.plan.records import ClassRecord, Target

SUPPORT = "codegen.runtime.support"


def camel(text: str) -> str:
    return "".join(word[0].upper() + word[1:] for word in re.findall(r"[A-Za-z0-9]+", text))


class Namespace:
    """Each method gives the global name of something, and notes the line that defines it."""

    def __init__(self, local_names: Iterable[str]) -> None:
        self.names = Names([*local_names, "BOUNDARIES"])
        self._imports: dict[str, dict[str, str]] = defaultdict(dict)
        self._constants: dict[Code, str] = {}
        self._definitions: list[str] = []

    def helper(self, name: str) -> str:
        """Stored folders import it, so it must stay in SUPPORT for good."""
        return self._imported(SUPPORT, name, name)

    def parent(self, record: ClassRecord) -> str:
        module, qualname = record.module, record.qualname
        if module in SCRIPTS or module == "__future__" or not is_dotted_name(f"{module}.{qualname}"):
            return self.constant(call(self.helper("model_class"), string(qualname)), qualname.rpartition(".")[2])
        if qualname in TORCH_NN and module == f"torch.nn.modules.{TORCH_NN[qualname][0]}":
            module = "torch.nn"
        outer, dot, inner = qualname.partition(".")
        return self._imported(module, outer, camel(module.rpartition(".")[2]) + outer) + dot + inner

    def function(self, target: Target) -> str:
        wishes = target.path.rpartition(".")[2], target.path
        return self.constant(call(self.helper("load_target"), string(target.path)), *wishes)

    def default(self, parent: str, argument: str) -> str:
        return self.constant(call(self.helper("default_of"), parent, string(argument)), f"{parent}_{argument}".upper())

    def blocks(self) -> list[list[str]]:
        """The model's imports, ours, and the constants."""
        theirs = [line for module in sorted(self._imports) if module != SUPPORT for line in self._import(module)]
        ours = self._import(SUPPORT) if SUPPORT in self._imports else []
        return [block for block in (theirs, ours, self._definitions) if block]

    def _imported(self, module: str, name: str, second_choice: str) -> str:
        if name not in self._imports[module]:
            self._imports[module][name] = self.names.claim(name, second_choice)
        return self._imports[module][name]

    def constant(self, value: Code, *wishes: str, remark: str = "") -> str:
        if value not in self._constants:
            self._constants[value] = self.names.claim(*wishes)
            self._definitions += lines(around(f"{self._constants[value]} = ", value), 0, remark)
        return self._constants[value]

    def _import(self, module: str) -> list[str]:
        items = tuple(n if n == alias else f"{n} as {alias}" for n, alias in sorted(self._imports[module].items()))
        flat = f"from {module} import {', '.join(items)}"
        return lines(flat if fits(flat, 0) else Group(f"from {module} import (", items, ")"), 0)
