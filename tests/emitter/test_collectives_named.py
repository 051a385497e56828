"""Each collective that an installed model runs is named where the generated file describes that boundary."""

import re

import pytest
import torch
from folders import CONFIGS
from torch.distributed.device_mesh import init_device_mesh

import codegen
from codegen.harness.models import build_named
from codegen.plan.paths import PathTable

GATHER, REDUCE, SCATTER, EXCHANGE = "all_gather", "all_reduce", "reduce_scatter", "all_to_all"

# name -> the model, freeze's options, and collectives that the run must reach
CASES = {
    "tp": ("qwen3", {"tp": 2}, {GATHER, REDUCE}),
    "sequence and loss": ("llama", {"tp": 2, "sequence_parallel": True, "loss_parallel": True}, {SCATTER}),
    "cp all_gather": ("llama", {"cp": 2, "cp_attention": "all_gather"}, {SCATTER, EXCHANGE, "send"}),
    "cp ulysses": ("llama", {"cp": 2, "cp_attention": "ulysses", "decode_merge": "tree"}, {EXCHANGE, "broadcast"}),
    "cp ring": ("llama", {"cp": 2, "cp_attention": "ring"}, {EXCHANGE, "receive"}),
    "ep": ("qwen3_moe", {"ep": 2}, {GATHER, REDUCE, EXCHANGE}),
}


def collectives_run(config, folder, axis):
    """The (boundary, collective) pairs of the forward passes, and those of the backward passes."""
    torch.manual_seed(0)
    model = build_named(config).model.eval()
    model.set_attn_implementation("eager")
    codegen.install(model, folder, init_device_mesh("cpu", (2,), mesh_dim_names=(axis,)))
    tokens, forward, backward = torch.randint(2, 100, (2, 12)), [], []
    reports = {"output_hidden_states": True, "output_attentions": True}
    for length, flags in ((12, {}), (12, reports), (3, {})):
        with codegen.record(model) as log:
            loss = model(tokens[:, :length], labels=tokens[:, :length], use_cache=False, **flags).loss
        forward += log
        with codegen.record(model) as log:
            loss.backward()
        backward += log
    with codegen.record(model) as log:
        model.generate(tokens, max_new_tokens=2, min_new_tokens=2, do_sample=False)
    return [{(op.boundary, op.name) for op in ops if op.kind == "comm"} for ops in (forward + log, backward)]


def text_by_module(code):
    """A subclass, or the comment on modules that keep their class."""
    classes = dict(re.findall(r"^class (\w+)\((.*?)\n\n\n", code, re.DOTALL | re.MULTILINE))
    texts = {pattern: classes[name] for pattern, name in re.findall(r'^    "(.*)": (\w+),$', code, re.MULTILINE)}
    for patterns, note in re.findall(r"^# identity: (.*?)\((.*?)\n\n", code, re.DOTALL | re.MULTILINE):
        texts |= {pattern.rstrip(","): note for pattern in patterns.split()}
    return PathTable(texts)


@pytest.mark.parametrize("case", CASES)
def test_every_collective_that_runs_is_named_at_its_boundary(ranks, tmp_path, case):
    name, options, expected = CASES[case]
    folder = codegen.emit(codegen.freeze(CONFIGS / name, **options), tmp_path / "generated")
    code = (folder / "parallel.py").read_text()
    texts, header = text_by_module(code), code.split('"""')[1]
    logs = ranks(2).run(collectives_run, str(CONFIGS / name), folder, next(iter(options)))
    forward, backward = (set.union(*sets) for sets in zip(*logs, strict=True))

    assert expected <= {collective for _, collective in forward | backward}
    assert [(at, op) for at, op in forward if op not in (texts.get(at) or "")] == []
    # The log calls each of DTensor's collectives "redistribute", whichever way it runs.
    unnamed = [(at, op) for at, op in backward if not re.search(f"backward:.*{op}", texts.get(at) or "")]
    assert [(at, op) for at, op in unnamed if op != "redistribute" or op not in texts.get(at)] == []
    for option, value in options.items():
        shown = f"{option}={value}" if option in ("tp", "cp", "ep") else f"{option} +{'on' if value is True else value}"
        assert re.search(shown, header)
