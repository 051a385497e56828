"""Layers whose attention runs over several arguments, joined into one sequence."""

import json

import pytest
import torch
from context_parallel import installed, wrappers
from equality import assert_same_gradients, assert_same_step, perturbed
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import codegen
from codegen.check.soundness import find_unsound
from codegen.check.verify import verify
from codegen.plan import files
from codegen.plan.context import KINDS

WIDTH = 12


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.image, self.out = (
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )

    def forward(self, image, text, positions, mask):
        joined = torch.cat([self.text(text), self.image(image)], 1) * positions
        query, key, value = joined.unflatten(2, (3, 3, 4)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)
        text, image = self.out(mixed).split([text.shape[1], image.shape[1]], 1)
        return image, text


class Blur(nn.Linear):
    def forward(self, image):
        return super().forward(image + image.roll(1, 1))


class Layer(nn.Module):
    def __init__(self, is_last):
        super().__init__()
        self.attn, self.blur, self.norm, self.is_last = Attention(), Blur(WIDTH, WIDTH), nn.LayerNorm(WIDTH), is_last

    def forward(self, image, text, scale, positions, mask):
        from_image, from_text = self.attn(self.norm(image) * scale, self.norm(text), positions, mask)
        return None if self.is_last else text + from_text, image + self.blur(from_image)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.recompute = nn.ModuleList(Layer(at == 2) for at in range(3)), None

    def forward(self, image, text, scale):
        length = image.shape[1] + text.shape[1]
        positions = torch.arange(length * 3.0 * WIDTH).cos().view(length, -1)
        mask = torch.ones(length, length, dtype=torch.bool).tril(text.shape[1])
        for layer in self.layers:
            if self.recompute is None:
                text, image = layer(image, text, scale, positions, mask)
            else:
                text, image = checkpoint(layer, image, text, scale, positions, mask, use_reentrant=self.recompute)
        return image


def model():
    torch.manual_seed(0)
    return perturbed(Model())


def batch(image, text):
    generator = torch.Generator().manual_seed(image + text)
    return tuple(torch.randn(2, length, WIDTH, generator=generator).requires_grad_() for length in (image, text, 1))


def _steps(folder, kind):
    alone = model()
    parallel = installed(alone, folder, example_inputs=batch(6, 6), cp_attention=kind)
    seen = []
    parallel.layers[1].norm.forward = lambda x: (
        seen.append(x.shape[1]) or nn.LayerNorm.forward(parallel.layers[1].norm, x)
    )
    assert_same_step(parallel, alone, *batch(20, 10))
    assert 0 < max(seen) <= 10
    # Some ranks get no text or no image, and the last sequence is too short to shard.
    for lengths in [(16, 1), (1, 16), (11, 2), (7, 9), (2, 2)]:
        assert_same_step(parallel, alone, *batch(*lengths))
    for reentrant in (False, True):
        for side in (parallel, alone):
            side.zero_grad()
            side.recompute = reentrant
            sum(side(*batch(*lengths)).sin().sum() for lengths in [(13, 4), (2, 3), (4, 13)]).backward()
        assert_same_gradients(parallel, alone)


@pytest.mark.parametrize("kind", KINDS)
def test_any_lengths_equal_one_process(ranks, tmp_path, kind):
    ranks(3).run(_steps, tmp_path, kind)


@pytest.fixture(scope="module")
def plan():
    return codegen.freeze(model(), cp=2, example_inputs=batch(9, 4))


def test_both_parts_stay_sharded_between_layers(plan):
    entry = json.loads(files.dumps(plan))["param_plan"]["layers.1"]
    assert entry["in_src"] == {"text": {"cp": "Z(1,0)"}, "image": {"cp": "Z(1,1)"}, "positions": {"cp": "R"}}
    assert len(wrappers(plan)) == 3 and list(plan.replicated) == ["layers.*.blur"]


def test_a_part_that_the_layer_does_not_take_is_unsound(plan):
    edited = codegen.plan.load(json.loads(files.dumps(plan).replace("Z(1,0)", "Z(1,2)")))
    assert any("lack a part" in finding.cause for finding in find_unsound(edited))


def build():
    return model(), batch(9, 4)


def test_verify(ranks):
    assert verify(codegen.freeze("test_joined:build", cp=2), pool=ranks(2)).ok
