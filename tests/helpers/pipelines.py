"""A model with stages beside the single-process one."""

import contextlib
import copy
import logging
import warnings

import torch
from checkpoints import assert_bit_equal
from context_parallel import mesh_of
from equality import assert_same_generation, assert_same_gradients, assert_same_step, emit_on_first_rank, tiny, tokens
from training_jobs import assert_same_norm, assert_same_weights, fully_sharded

import codegen

AWKWARD = {"tie_word_embeddings": True, "attention_bias": True, "vocab_size": 251, "intermediate_size": 97}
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


def check_architecture(name, folder, changes=None, schedule="1f1b", unsplit_because=None, **options):
    """A plain step, generation, a scheduled step, and everything that the model can report."""
    warnings.simplefilter("ignore")
    model = tiny(name, **(changes or {}))
    parallel = staged(model, folder, **options)
    assert_same_step(parallel, model, input_ids=tokens(2, 11), use_cache=False)
    assert_same_generation(parallel, model)
    plan = codegen.plan.load(folder / "plan.json")
    loops = any(each.target is not None and each.target < each.source for each in codegen.plan.stages.transfers(plan))
    step = codegen.pipeline(parallel, microbatches=3, schedule=schedule)
    reason = "goes back" if loops else unsplit_because
    assert_same_scheduled_step(step, parallel, model, labelled(6, 9, True), unsplit_because=reason)
    for side in (model, parallel):
        side.set_attn_implementation("eager")
    flags = ["attentions", "hidden_states"] + ["router_logits"] * hasattr(model.config, "output_router_logits")
    assert_same_step(parallel, model, input_ids=tokens(3, 5), use_cache=False, **{f"output_{f}": True for f in flags})


def check_data_parallel(folder, wrapper, name="llama", **layout):
    """The replicas have batches of different sizes, and accumulate over a plain and a scheduled step."""
    model, mesh = tiny(name, **AWKWARD | {"intermediate_size": 100}).train(), mesh_of(("pp", 2), ("dp", 2))
    parallel = staged(model, folder, mesh, **layout)
    if wrapper == "fsdp":
        wrapped = fully_sharded(parallel, mesh["dp"])
    else:
        wrapped = torch.nn.parallel.DistributedDataParallel(parallel, process_group=mesh.get_group("dp"))
    step, optimizers = codegen.pipeline(wrapped, 2), [torch.optim.SGD(s.parameters(), 0.1) for s in (model, wrapped)]
    for lengths in ((5, 7), (5, 6)):
        batches = [labelled(4, length) for length in lengths]
        for batch in batches * 3:
            (model(**batch).loss / 2).backward()
        own = batches[mesh.get_local_rank("dp")]
        wrapped(**own).loss.backward()
        with warnings_logged() as said:
            torch.testing.assert_close(step(**own), model(**own).loss, rtol=1e-4, atol=1e-5)
        wrapped(**own).loss.backward()
        assert not said
        assert_same_gradients(parallel, model)
        got, want = (torch.nn.utils.clip_grad_norm_(side.parameters(), 0.5) for side in (parallel, model))
        assert_same_norm(got.full_tensor() if hasattr(got, "full_tensor") else got, want)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(parallel, model, 1e-4)
    state = {key: tensor + 1 for key, tensor in model.state_dict().items()}
    parallel.load_state_dict(state)
    assert_bit_equal(codegen.full_state_dict(parallel), state)
