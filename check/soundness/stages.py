"""The stages hold every layer once, in the order in which they run, and all that crosses a split can be sent."""

import itertools
from collections import Counter
from collections.abc import Iterator

from codegen.check.soundness.subject import Subject
from codegen.plan import paths
from codegen.plan.experts import offloads
from codegen.plan.findings import FREEZE_AGAIN, Finding
from codegen.plan.stages import layers_of, stage_of_layers

_FIX = "freeze with --pp, and choose the splits with --split"


def find(subject: Subject) -> Iterator[Finding]:
    plan, ranks = subject.plan, subject.plan.parallel_dims.pp_size
    if (count := len(plan.stages)) % ranks or bool(count) != (ranks > 1):
        cause = f"pp_size is {ranks}, and the plan has {count} stages"
        yield Finding("stages", "$.parallel_dims.pp_size", cause, f"set pp_size to 1 and drop the stages, or {_FIX}")
    elif count and offloads(plan):
        yield Finding("unsupported", "$.stages", "offloaded experts do not work with stages", "leave one of them out")
    elif count:
        yield from [*_members(subject), *_records(subject)] or _dataflow(subject)


def _members(subject: Subject) -> Iterator[Finding]:
    plan, layers = subject.plan, layers_of(subject.plan)
    named = Counter(path for stage in plan.stages for pattern in stage.modules for path in paths.expand(pattern))
    for at, stage in enumerate(plan.stages):
        if not stage.modules:
            yield Finding("stages", f"$.stages[{at}]", "this stage is empty", "give it a layer")
    for path in {**layers, **named}:
        if "*" in path:
            yield Finding("stages", path, "a layer's pattern cannot hold a *", "write its indices, like {0-3}")
        elif path not in layers:
            yield Finding("stages", path, "a stage names it, but it is none of source.layers", _FIX)
        elif named[path] != 1:
            cause = f"the stages name this layer {named[path]} times" if named[path] else "this layer is in no stage"
            yield Finding("stages", path, cause, "put it in one stage")
        elif subject.inventory and path not in subject.inventory.classes:
            yield Finding("stages", path, "a stage names it, but the model has no such module", _FIX)
        elif outer := next((outer for outer in paths.ancestors(path) if outer in layers), None):
            yield Finding("stages", path, f"this layer lies inside the layer {outer}", _FIX)
        elif around := next((site for site in subject.around(path) if site.contract.injection), None):
            yield Finding("stages", path, f"it lies inside {paths.shown(around.path)}, which has an injection", _FIX)


def _records(subject: Subject) -> Iterator[Finding]:
    """A flow that names no layer would be passed over, and with it the reason not to split there."""
    source, layers = subject.plan.source, layers_of(subject.plan)
    for path, times in Counter(path for layer in source.layers for path in paths.expand(layer.modules)).items():
        if times > 1:
            yield Finding("conflict", path, "source.layers has this layer more than once", FREEZE_AGAIN)
    modules = subject.inventory.classes if subject.inventory else None
    for at, layer in enumerate(source.layers):
        for name in layer.uses:  # a buffer is in no inventory, but its module is
            if not name or (modules and name not in modules and name.rpartition(".")[0] not in modules):
                cause = f"it uses {name[:80]!r}, which the model does not have"
                yield Finding("no-match", f"$.source.layers[{at}]", cause, FREEZE_AGAIN)
    for at, flow in enumerate(source.flows):
        place, pairs = f"$.source.flows[{at}]", flow.pairs()
        ends = (path for producer, consumer in pairs for path in (producer, consumer or producer))
        if not pairs:
            yield Finding("no-match", place, "its producers and consumers do not pair up", FREEZE_AGAIN)
        elif (unknown := next((path for path in ends if path not in layers), None)) is not None:
            yield Finding("no-match", place, f"{unknown!r} is none of source.layers", FREEZE_AGAIN)


def _dataflow(subject: Subject) -> Iterator[Finding]:
    stages = stage_of_layers(subject.plan)
    for first, second in itertools.pairwise(layers_of(subject.plan)):
        if stages[first] > stages[second]:
            cause = f"it is in stage {stages[second]}, but runs after {first}, which is in stage {stages[first]}"
            yield Finding("stage-order", second, cause, "give each stage layers that follow one another")
    for flow in subject.plan.source.flows:
        for producer, consumer in flow.pairs():
            source, target = stages.get(producer), stages.get(consumer)
            if source is not None and flow.unsendable and source != target:
                yield Finding("stage-crossing", producer, flow.unsendable, "split the model elsewhere")
