"""Loading and saving through codegen, beside plain transformers."""

import json
import warnings

import torch
import torch.distributed as dist
import transformers
from equality import assert_same_outputs, on_first_rank, tiny, tokens, tp_mesh
from safetensors.torch import load_file

import codegen


def publish(model, folder, planned=None, **options):
    """A plain checkpoint in `plain`, and its plan in `generated`."""

    def write():
        model.save_pretrained(folder / "plain", **options)
        codegen.emit(codegen.freeze(planned or model, tp=dist.get_world_size()), folder / "generated")

    transformers.logging.disable_progress_bar()
    on_first_rank(write)


def load(folder, **options):
    return codegen.from_pretrained(folder / "plain", folder / "generated", tp_mesh(), **options)


def stored(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_bit_equal(got, want):
    assert want
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def ties(model):
    names = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return sorted(names.values())


def check_loaded(folder, cls, **options):
    plain, parallel = cls.from_pretrained(folder / "plain", **options), load(folder, **options)
    assert_bit_equal(codegen.full_state_dict(parallel), plain.state_dict())
    assert ties(parallel) == ties(plain)
    assert [(isinstance(p, torch.nn.Parameter), p.requires_grad) for p in parallel.parameters()] == [
        (True, p.requires_grad) for p in plain.parameters()
    ]
    return plain, parallel


def check_saved(folder, plain, parallel, **options):
    """The files hold what those of plain transformers do."""
    codegen.save_pretrained(parallel, folder / "saved", **options)
    on_first_rank(lambda: plain.save_pretrained(folder / "expected"))
    assert_bit_equal(stored(folder / "saved"), stored(folder / "expected"))
    for file in (folder / "expected").glob("*config.json"):
        assert json.loads((folder / "saved" / file.name).read_text()) == json.loads(file.read_text())
    assert_bit_equal(type(plain).from_pretrained(folder / "saved").state_dict(), plain.state_dict())


def check_round_trip(name, folder, changes=None):
    warnings.simplefilter("ignore")
    model = tiny(name, **(changes or {}))
    publish(model, folder, max_shard_size="100KB")
    own_config = type(model.config) is model.config_class
    plain, parallel = check_loaded(folder, type(model) if own_config else transformers.AutoModelForCausalLM)
    with torch.no_grad():
        assert_same_outputs(*(side(tokens(2, 7), use_cache=False) for side in (parallel, plain)))
    check_saved(folder, plain, parallel, max_shard_size="150KB")
