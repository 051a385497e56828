"""A model with stages beside the single-process one."""

import contextlib
import copy
import logging
import warnings

import torch
from context_parallel import mesh_of
from equality import assert_same_generation, assert_same_gradients, assert_same_step, emit_on_first_rank, tiny, tokens

import codegen

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble")


def staged(model, folder, mesh=None, pp=2, **options):
    """Returns an installed copy."""
    emit_on_first_rank(model, folder, pp=pp, **options)
    axes = [("pp", pp), *((axis, options[axis]) for axis in ("cp", "ep", "tp") if options.get(axis, 1) > 1)]
    parallel = copy.deepcopy(model)
    codegen.install(parallel, folder, mesh or mesh_of(*axes))
    return parallel


def labelled(rows, length, padded=False):
    """The rows have unequal numbers of labels, and the second has none."""
    batch = {"input_ids": tokens(rows, length)}
    batch["labels"] = labels = batch["input_ids"].clone()
    labels[0, 3:] = labels[1] = labels[-1, length // 2 :] = -100
    if padded:
        batch["attention_mask"] = torch.ones_like(labels)
        batch["attention_mask"][0, length - 2 :] = 0
    return batch


@contextlib.contextmanager
def warnings_logged():
    handler, found = logging.Handler(logging.WARNING), []
    handler.emit = lambda record: found.append(record.getMessage())
    logging.getLogger("codegen").addHandler(handler)
    try:
        yield found
    finally:
        logging.getLogger("codegen").removeHandler(handler)


def assert_same_scheduled_step(step, parallel, model, batch, loss=None, unsplit_because=None, keep_gradients=False):
    if not keep_gradients:
        model.zero_grad(), parallel.zero_grad()
    want = loss(model, **batch) if loss else model(**batch, use_cache=False).loss
    want.backward()
    with warnings_logged() as said:
        got = step(**batch)
    said = [line for line in said if "whole batch" in line]
    assert [unsplit_because in line for line in said] == [True] if unsplit_because else not said, said
    torch.testing.assert_close(got, want.detach(), rtol=1e-4, atol=1e-5)
    assert_same_gradients(parallel, model)


def check_architecture(name, folder, changes=None, schedule="1f1b", **options):
    """A plain step, generation, a scheduled step, and everything that the model can report."""
    warnings.simplefilter("ignore")
    model = tiny(name, **(changes or {}))
    parallel = staged(model, folder, **options)
    assert_same_step(parallel, model, input_ids=tokens(2, 11), use_cache=False)
    assert_same_generation(parallel, model)
    plan = codegen.plan.load(folder / "plan.json")
    loops = any(each.target is not None and each.target < each.source for each in codegen.plan.stages.transfers(plan))
    step = codegen.pipeline(parallel, microbatches=3, schedule=schedule)
    assert_same_scheduled_step(step, parallel, model, labelled(6, 9, True), unsplit_because=loops and "goes back")
    for side in (model, parallel):
        side.set_attn_implementation("eager")
    flags = ["attentions", "hidden_states"] + ["router_logits"] * hasattr(model.config, "output_router_logits")
    assert_same_step(parallel, model, input_ids=tokens(3, 5), use_cache=False, **{f"output_{f}": True for f in flags})
