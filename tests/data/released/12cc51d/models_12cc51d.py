"""The models of the stored folders. Never edit this file: the folders name it and fingerprint its source."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, INNER, EXPERTS = 6, 7, 3
FACTOR = 3
_SCALE = 0.5


def rows(seed=0):
    return torch.randn(2, 7, WIDTH, generator=torch.Generator().manual_seed(seed))


def optimizer_of(model):
    # With the default eps, rounding in a gradient near zero would decide a step's sign.
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def train(model, optimizer, seed):
    model(rows(seed)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


class Attention(nn.Module):
    """Three query heads share one KV head, so tp 2 shards the first unevenly and copies the second."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = nn.Linear(WIDTH, 12), nn.Linear(WIDTH, 4), nn.Linear(WIDTH, 4)
        self.out = nn.Linear(12, WIDTH)

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 4)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        return self.out(F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2))


class Gated(nn.Module):
    """Each rank holds two ranges of the fused weight."""

    def __init__(self):
        super().__init__()
        self.gate_up, self.down = nn.Linear(WIDTH, 2 * INNER), nn.Linear(INNER, WIDTH)

    def forward(self, x):
        gate, value = self.gate_up(x).chunk(2, -1)
        return self.down(gate.sigmoid() * value)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm, self.mlp = Attention(), nn.LayerNorm(WIDTH), Gated()

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.mlp(self.norm(x))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(0.3 * torch.randn(EXPERTS, WIDTH, INNER))
        self.down = nn.Parameter(0.3 * torch.randn(EXPERTS, INNER, WIDTH))

    def one(self, number, x):
        return F.gelu(x @ self.up[number]) @ self.down[number]


class RoutedStack(Stack):
    def forward(self, x, weights, index):
        out = torch.zeros_like(x)
        for number in index.unique().tolist():
            token, slot = torch.where(index == number)
            out = out.index_add(0, token, self.one(number, x[token]) * weights[token, slot, None])
        return out


class PickedStack(Stack):
    def forward(self, x, index):
        inner = F.gelu(torch.einsum("th,tkhi->tki", x, self.up[index]))
        return torch.einsum("tki,tkih->tkh", inner, self.down[index])


class SortedStack(Stack):
    def forward(self, x, sizes):
        return torch.cat([self.one(number, part) for number, part in enumerate(x.split(sizes.tolist()))])


class DenseStack(Stack):
    def forward(self, x):
        return torch.bmm(F.gelu(torch.bmm(x, self.up)), self.down)


class Mixture(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.gate, self.experts = nn.Linear(WIDTH, EXPERTS), experts

    def forward(self, x):
        flat = x.reshape(-1, WIDTH)
        weights, index = self.gate(flat).softmax(-1).topk(2)
        return x + self.mix(flat, index, weights).view(x.shape)


class Routed(Mixture):
    def mix(self, x, index, weights):
        return self.experts(x, weights, index)


class Picked(Mixture):
    def mix(self, x, index, weights):
        return (self.experts(x, index) * weights[..., None]).sum(1)


class Sorted(Mixture):
    def mix(self, x, index, weights):
        order = index.flatten().argsort()
        results = self.experts(x[order // 2], index.flatten().bincount(minlength=EXPERTS))
        return torch.zeros_like(x).index_add(0, order // 2, results * weights.flatten()[order, None])


class Dense(Mixture):
    def mix(self, x, index, weights):
        scores = weights.new_zeros(len(x), EXPERTS).scatter(1, index, weights)
        return (self.experts(x.expand(EXPERTS, -1, -1)) * scores.T[..., None]).sum(0)


class Listed(Mixture):
    def mix(self, x, index, weights):
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            token, slot = torch.where(index == number)
            out = out.index_add(0, token, expert(x[token]) * weights[token, slot, None])
        return out


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, INNER), nn.Linear(INNER, WIDTH)

    def forward(self, x):
        return self.down(self.up(x).tanh())


def mixtures():
    return nn.Sequential(
        Routed(RoutedStack()),
        Picked(PickedStack()),
        Sorted(SortedStack()),
        Dense(DenseStack()),
        Listed(nn.ModuleList(Block() for _ in range(EXPERTS))),
    )


class Variadic(Block):
    def forward(self, x, *args, scale=_SCALE, **kwargs):
        output = self.down(self.up(scale * x * args[0] + kwargs["shift"]).tanh())
        return {"output": output, "rest": x.sin()}


def unreachable():
    class Local(Block):
        pass

    return Local()


class Chain(nn.Module):
    """Blocks for plans that are written by hand."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.local, self.variadic = Block(), Block(), unreachable(), Variadic()

    def forward(self, x):
        result = self.variadic(self.local(self.second(self.first(x))), x.cos(), shift=x.sin())
        return result["output"] + result["rest"]


def compute(module, x, *, factor):
    """Moves rows between the ranks and back, to use what the manual offers an injected function."""
    tp = module.tp
    hidden = tp.all_gather(module.up(x).tanh(), -1, sum_grad=True)
    counts = [[1] * tp.size] * tp.size
    hidden = tp.all_to_all(tp.all_to_all(hidden, counts), counts)
    return module.down(hidden.chunk(tp.size, -1)[tp.rank]) * factor


def scaled(module, forward, *args, factor, **kwargs):
    return forward(*args, **kwargs) * factor


def as_injected(chain):
    """What the injected functions do, in one process."""
    for module in (chain.first, chain.second, chain.local.up):
        module.register_forward_hook(lambda module, args, output: output * FACTOR)
    return chain


def causal_lm(model_type, **settings):
    import transformers

    sizes = {"hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 2, "vocab_size": 251, "head_dim": 4}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def llama(heads=4, kv_heads=2, **settings):
    return causal_lm("llama", num_attention_heads=heads, num_key_value_heads=kv_heads, **settings)


MODELS = {
    "llama_tp": lambda: llama(heads=6, kv_heads=3, attention_bias=True, mlp_bias=True),
    "llama_sequence_loss": lambda: llama(kv_heads=1, tie_word_embeddings=True),
    "llama_cp_all_gather": llama,
    "llama_cp_ulysses": llama,
    "llama_cp_ring": llama,
    "mixtral_ep": lambda: causal_lm("mixtral", num_attention_heads=4, num_key_value_heads=2, num_local_experts=3),
    "layer_tp": Layer,
    "mixtures_ep": mixtures,
    "chain_tp": Chain,
    "chain_generic": Chain,
    "chain_cp": Chain,
    "chain_ep": Chain,
    "chain_injected": Chain,
}


def build(name):
    """The model of a folder, with no zero or one left to hide a fault."""
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    for parameter in model.parameters():
        parameter.data += 0.08 * torch.randn_like(parameter)
    return model
