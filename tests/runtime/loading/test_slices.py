"""No rank needs the full model, whatever the checkpoint or the plan."""

import json
import resource
import struct
from unittest import mock

import pytest
import torch
from checkpoints import assert_bit_equal, check_loaded, load, publish
from equality import (
    assert_same_outputs,
    assert_same_step,
    emit_on_first_rank,
    on_first_rank,
    perturbed,
    tiny,
    tokens,
    tp_mesh,
)
from plain_models import Gpt
from safetensors.torch import save_file, save_model

import codegen
from codegen.check import dry_run
from codegen.plan.files import dumps
from codegen.runtime.checkpoint import deferred, files


def _stand_ins():
    """Counts the bytes of each model that gets a dry run."""
    sizes, original = [], dry_run._stand_in

    def counted(model):
        sizes.append(sum(parameter.untyped_storage().nbytes() for parameter in model.parameters()))
        return original(model)

    return sizes, mock.patch.object(dry_run, "_stand_in", counted)


def _with_swapped_columns(folder, path):
    """The plan gives each rank its own rows of one matrix, and the other's columns of the next."""
    data = json.loads(dumps(codegen.plan.load(folder / "plan.json")))
    entry = next(entry for pattern, entry in data["param_plan"].items() if pattern.endswith(path))
    name, half = next(name for name, layout in entry["params"].items() if layout["tp"] == "S(1)"), 1024
    entry["params"][name] = {"tp": f"C(1,{half}:{2 * half}|0:{half})"}
    on_first_rank(lambda: codegen.emit(data, folder))


def _shrunk_dry_run(folder):
    model = tiny("llama", num_hidden_layers=6, vocab_size=30001, intermediate_size=2048)
    publish(model, folder)
    sizes, counting = _stand_ins()
    with counting:
        plain, parallel = check_loaded(folder, type(model), max_position_embeddings=99)
    assert sizes and max(sizes) < sum(parameter.nbytes for parameter in model.parameters()) / 20
    assert_same_outputs(*(side(tokens(2, 7), use_cache=False) for side in (parallel, plain)))
    _with_swapped_columns(folder / "generated", "mlp")
    with pytest.raises(codegen.InstallError, match="in a dry run"):
        load(folder)


def test_another_setting_or_an_edited_plan_gets_its_dry_run_on_a_shrunk_copy(ranks, tmp_path):
    ranks(2).run(_shrunk_dry_run, tmp_path)


class Wide(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = torch.nn.Sequential(torch.nn.Linear(1025, 2048), torch.nn.Tanh(), torch.nn.Linear(2048, 1025))

    def forward(self, x):
        return self.mlp(x)


def _without_a_config(folder):
    with torch.device("meta"):
        model = Wide()
    emit_on_first_rank(model, folder, tp=2)
    _with_swapped_columns(folder, "mlp")
    sizes, counting = _stand_ins()
    with counting, pytest.raises(codegen.InstallError, match="in a dry run"):
        codegen.install(model, folder, tp_mesh())
    assert max(sizes) < 2**17


def test_a_module_on_the_meta_device_gets_a_dry_run_in_little_memory(ranks, tmp_path):
    ranks(2).run(_without_a_config, tmp_path)


def _own_module(folder):
    torch.manual_seed(0)
    model, file = perturbed(Gpt()), folder / "gpt.safetensors"
    on_first_rank(lambda: save_model(model, file))
    emit_on_first_rank("plain_models:gpt", folder / "generated", tp=2)
    with torch.device("meta"):
        built = Gpt().eval()
    codegen.install(built, folder / "generated", tp_mesh())
    codegen.load_weights(built, folder)
    for parallel in (built, codegen.from_pretrained(file, folder / "generated", tp_mesh())):
        assert_bit_equal(codegen.full_state_dict(parallel), model.state_dict())
        assert_same_step(parallel, model, tokens(2, 7))

    state = {name: tensor + 1 for name, tensor in model.state_dict().items()}
    lacking = {name: tensor for name, tensor in state.items() if name != "ln_f.bias"}
    for wrong, problem in [
        (lacking, "lacks ln_f.bias"),
        (state | {"other": torch.ones(1)}, "has other"),
        (state | {"ln_f.bias": torch.ones(3)}, r"has the shape \[3\]"),
    ]:
        on_first_rank(lambda wrong=wrong: save_file(wrong, file))
        with pytest.raises(codegen.CheckpointError, match=problem):
            codegen.load_weights(built, file)
    assert_bit_equal(codegen.full_state_dict(built), model.state_dict())


def test_the_safetensors_of_a_module_of_ones_own(ranks, tmp_path):
    ranks(2).run(_own_module, tmp_path)


def _weight_norm(folder):
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 47, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes |= {"conv_dim": (8,), "conv_stride": (4,), "conv_kernel": (4,), "num_conv_pos_embeddings": 4}
    model, sound = perturbed(Wav2Vec2Model(Wav2Vec2Config(**sizes))), torch.randn(2, 64)
    on_first_rank(lambda: model.save_pretrained(folder))
    parallel = codegen.from_pretrained(folder, mesh=tp_mesh(), example_inputs={"input_values": sound})
    assert_same_step(parallel, model, sound)


def test_a_weight_normed_model(ranks, tmp_path):
    ranks(2).run(_weight_norm, tmp_path)


def _huge(file):
    """The file is sparse, and the process may map only half of its size."""
    rows, columns = 2**20, 2**16
    header = json.dumps({"w": {"dtype": "F32", "shape": [rows, columns], "data_offsets": [0, 4 * rows * columns]}})
    with file.open("wb") as stream:
        stream.write(struct.pack("<Q", 256) + header.encode().ljust(256))
        stream.seek(264 + 4 * (rows * columns - 2))
        stream.write(struct.pack("<2f", 3, 5))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (2**37, limits[1]))
    try:
        tensor = files.stored_tensors(str(file))["w"]
        return deferred.fetched(tensor, (range(rows - 1, rows), range(columns - 3, columns))).tolist()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        file.unlink()


def test_a_file_that_is_larger_than_memory(tmp_path):
    assert _huge(tmp_path / "model.safetensors") == [[0, 3, 5]]
