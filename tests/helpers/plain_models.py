"""Models that need no transformers."""

import torch
from torch import nn
from torch.nn import functional


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.drop = nn.Dropout(0.1)
        self.n_head, self.n_embd = heads, width

    def forward(self, x):
        batch, length, width = x.size()
        # As in nanoGPT, the head width comes from the input's shape.
        q, k, v = (
            part.view(batch, length, self.n_head, width // self.n_head).transpose(1, 2)
            for part in self.c_attn(x).split(self.n_embd, dim=2)
        )
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.drop(self.c_proj(y.transpose(1, 2).contiguous().view(batch, length, width)))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.ln_1, self.attn, self.ln_2 = nn.LayerNorm(width), Attention(width, heads), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 77), nn.GELU(), nn.Linear(77, width))

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Gpt(nn.Module):
    def __init__(self, vocabulary=251, width=30, heads=5):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocabulary, width, padding_idx=200), nn.Embedding(32, width)
        self.h = nn.ModuleList(Block(width, heads) for _ in range(3))
        self.ln_f, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)
        self.head.weight = self.wte.weight

    def forward(self, idx, targets=None, **options):
        x = self.wte(idx) + self.wpe(torch.arange(idx.size(1), device=idx.device))
        for block in self.h:
            x = block(x)
        logits = self.head(self.ln_f(x))
        if targets is None:
            return logits, None
        return logits, functional.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), **options)


class Pair(nn.Module):
    """Two products, and any code between them."""

    def __init__(self, between):
        super().__init__()
        self.up, self.down = nn.Linear(6, 12), nn.Linear(12, 6)
        self.scale = nn.Parameter(torch.ones(()))
        self.between = between

    def forward(self, x):
        return self.down(BETWEEN[self.between](self, self.up(x), x))


class Normalised(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient / gradient.norm())


class Threshold(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x > 0).float())
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-0.1, 0.1))


class Nosy(Gpt):
    """Reads sizes from inside its blocks, and can leave out its last layer."""

    def forward(self, idx, layers=3):
        x = self.wte(idx) * self.h[1].attn.n_head
        for block in self.h[:layers]:
            x = block(x)
        return self.head(x).view(-1, self.head.out_features) / self.head.weight.shape[0]


BETWEEN = {
    "learned scale": lambda self, h, x: h.tanh() * self.scale,
    "gate from the input": lambda self, h, x: h * x.mean(-1, keepdim=True),
    "per-head softmax": lambda self, h, x: h.unflatten(-1, (-1, 4)).softmax(-1).flatten(-2),
    "softmax over all": lambda self, h, x: h.softmax(-1),
    "running sum": lambda self, h, x: h.cumsum(-1),
    "reversed": lambda self, h, x: h.flip(-1),
    "scaled by its width": lambda self, h, x: h / h.shape[-1],
    "weighted by position": lambda self, h, x: h * torch.arange(h.shape[-1]),
    "custom backward": lambda self, h, x: Normalised.apply(h),
    "left on self": lambda self, h, x: setattr(self, "seen", h) or h,
    "scaled by in_features": lambda self, h, x: h.relu() / self.down.in_features,
    "straight-through gate": lambda self, h, x: h * Threshold.apply(x[..., :1]),
    "unknown operator": lambda self, h, x: torch.fft.fft(h).real,
}


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.widen, self.mix, self.narrow = nn.Conv1d(3, 11, 3), nn.Conv1d(11, 11, 2, groups=11), nn.Conv1d(11, 4, 3)

    def forward(self, signal):
        return self.narrow(self.mix(self.widen(signal)).relu())


def gpt():
    return Gpt(), torch.randint(251, (2, 6))
