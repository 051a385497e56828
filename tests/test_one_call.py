"""`install` and `from_pretrained` without a generated folder."""

import argparse
import contextlib
import copy
import io
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from equality import assert_same_step, on_first_rank, perturbed, share, tiny, tokens, tp_mesh
from expert_parallel import mesh_of
from plain_models import Gpt

import codegen
from codegen import api
from codegen.cache_key import cache_key


def start(model, cache, **options):
    """The installed copy, whether this rank froze it, and what it printed."""
    parallel = copy.deepcopy(model)
    with (
        mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache)),
        mock.patch.object(api, "freeze", wraps=api.freeze) as freeze,
        contextlib.redirect_stderr(io.StringIO()) as said,
    ):
        codegen.install(parallel, **{"mesh": tp_mesh(), **options})
    return parallel, freeze.called, said.getvalue()


def _freezes_once(folder):
    cache, is_first = folder / f"host{dist.get_rank()}", dist.get_rank() == 0
    model = tiny("qwen3", num_hidden_layers=1, layer_types=["full_attention"], attention_bias=True, vocab_size=251)
    parallel, froze, said = start(model, cache)
    assert froze == is_first and share(parallel, model) < 0.6
    assert_same_step(parallel, model, input_ids=tokens(2, 7), use_cache=False)
    (code,) = cache.rglob("parallel.py")
    assert (str(code) in said) == is_first
    assert not start(perturbed(model).train(), cache)[1]

    code.write_text("damaged")
    dist.barrier()
    assert start(model, cache)[1] == is_first
    assert start(model, cache, loss_parallel=True)[1] == is_first
    model.model.layers[0].self_attn.scaling = 0.5
    assert start(model, cache)[1] == is_first
    assert len(list(cache.rglob("parallel.py"))) == 3


def test_one_rank_freezes_for_all_hosts_and_only_when_something_has_changed(ranks, tmp_path):
    ranks(2).run(_freezes_once, tmp_path)


DIM = 1


class Softmax(torch.nn.Module):
    def __init__(self, settings, activation):
        super().__init__()
        self.up, self.down = torch.nn.Linear(6, 8), torch.nn.Linear(8, 6)
        self.settings, self.activation = settings, activation

    def forward(self, x):
        return self.down(self.activation(self.up(x).softmax(self.settings.dim).softmax(DIM)))


def _settings(cache):
    def model(in_object=1, in_closure=1):
        torch.manual_seed(0)
        return torch.nn.Sequential(Softmax(argparse.Namespace(dim=in_object), lambda x: x.softmax(in_closure)))

    x = torch.arange(90.0).sin().view(3, 5, 6)
    start(model(), cache)
    assert not start(model(), cache)[1]
    for changed, in_global in [(model(in_object=2), 1), (model(in_closure=2), 1), (model(), 2)]:
        with mock.patch.dict(globals(), DIM=in_global):
            assert_same_step(start(changed, cache)[0], changed, x)


def test_a_setting_in_an_object_a_closure_or_a_global_counts_as_a_change(ranks, tmp_path):
    ranks(2).run(_settings, tmp_path)


def _other_axes(cache):
    torch.manual_seed(0)
    model, mixture = perturbed(Gpt()), tiny("mixtral", num_hidden_layers=1)
    parallel = start(model, cache, mesh=mesh_of(cp=2), example_inputs=tokens(2, 6))[0]
    assert_same_step(parallel, model, tokens(2, 9))
    parallel = start(mixture, cache, mesh=mesh_of(dp=2), expert_mesh=mesh_of(ep=2))[0]
    assert share(parallel, mixture) < 0.9
    assert_same_step(parallel, mixture, input_ids=tokens(2, 7), use_cache=False)

    for options, problem in [
        ({"mesh": mesh_of(dp=2)}, "name an axis"),
        ({"mesh": None}, "pass the DeviceMesh"),
        ({"tp": 2}, "the mesh's axes give the sizes"),
        ({"folder": cache, "loss_parallel": True}, "frozen already"),
        ({"overrides": {"absent": "replicate"}}, "matches no module"),
    ]:
        with pytest.raises(codegen.InstallError, match=problem):
            start(model, cache, **options)


def test_the_mesh_gives_the_layout(ranks, tmp_path):
    ranks(2).run(_other_axes, tmp_path)


def _loads(folder):
    import transformers

    on_first_rank(lambda: tiny("llama", num_hidden_layers=1, pad_token_id=None).save_pretrained(folder))
    for cls, options in [("AutoModelForCausalLM", {}), ("AutoModelForSequenceClassification", {"num_labels": 3})]:
        torch.manual_seed(0)
        model = getattr(transformers, cls).from_pretrained(Path(folder), **options)
        torch.manual_seed(0)
        parallel = codegen.from_pretrained(folder, mesh=tp_mesh(), model_class=cls if options else None, **options)
        assert share(parallel, model) < 0.6
        parallel.config.pad_token_id = model.config.pad_token_id = 0  # as TRL does
        assert_same_step(parallel, model, input_ids=tokens(2, 7), use_cache=False)


def test_a_checkpoint_loads_with_its_own_class_or_a_chosen_one(ranks, tmp_path):
    ranks(2).run(_loads, tmp_path)


def _key(folder):
    import transformers

    return cache_key(transformers.AutoModelForCausalLM.from_pretrained(folder), {})


def test_another_process_finds_the_same_key(ranks, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    assert set(ranks(2).run(_key, tmp_path)) == {(_key(tmp_path)[0], True)}
