"""The preflight's checks once more at install, against the live model."""

from collections.abc import Iterator

from torch import nn

from codegen.check.soundness import find_unsound
from codegen.emitter.signatures import signature_of
from codegen.emitter.source import describe
from codegen.plan.contracts import Inventory
from codegen.plan.findings import FREEZE_AGAIN
from codegen.runtime.install.generated import Generated


def preflight(model: nn.Module, generated: Generated, live: Inventory) -> Iterator[str]:
    records = generated.manifest.classes
    classes: dict[tuple[str, str], type[nn.Module]] = {
        (cls.__module__, cls.__qualname__): cls for cls in map(type, model.modules())
    }
    for name, record in records.items():
        if cls := classes.get((record.module, record.qualname)):
            now = describe(record.module, record.qualname) if record.fingerprint else None
            if (now and now != record) or (not now and signature_of(cls.forward) != record.signature):
                yield f"the generated code is stale: the source of {name} has changed; {FREEZE_AGAIN}, and then emit"
    signatures = {name: record.signature for name, record in records.items()}
    yield from map(str, find_unsound(generated.plan, live, signatures))
