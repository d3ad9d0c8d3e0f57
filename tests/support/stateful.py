"""A small model with every kind of state that no optimizer trains."""

import torch
from torch import nn
from training import whole

CONSTANT_BYTES = 200_000


class Cache(nn.Module):
    """Grows with this process's own inputs, and breaks if its table is not as long as it remembers."""

    def __init__(self):
        super().__init__()
        self.length = 0
        self.register_buffer("table", torch.empty(0))

    def forward(self, length):
        if length > self.length:
            self.length, self.table = length, torch.arange(length).cos()
        return self.table[length - 1]


class Stateful(nn.Module):
    """Its forward pass reads and changes all of it, in evaluation too if `always`. `rare` changes in pass 5 alone."""

    def __init__(self, always=False, dropout=0.0, mask=True, changing=True):
        super().__init__()
        torch.manual_seed(0)
        self.always, self.changing = always, changing
        self.first, self.norm, self.last = nn.Linear(6, 7, bias=False), nn.BatchNorm1d(7), nn.Linear(7, 6)
        self.cache, self.dropout = Cache(), nn.Dropout(dropout)
        self.frozen = nn.Parameter(torch.zeros(7), requires_grad=False)
        for name in ("in_place", "through_data", "assigned", "rare"):
            self.register_buffer(name, torch.zeros(7))
        self.register_buffer("short", torch.zeros(7, dtype=torch.bfloat16))
        self.register_buffer("used", torch.zeros(7, dtype=torch.bool))
        self.register_buffer("positive", torch.tensor(0))
        self.register_buffer("passes", torch.tensor(0))
        self.register_buffer("unsaved", torch.zeros(7), persistent=False)
        self.register_buffer("late", None)
        if mask:
            self.register_buffer("mask", torch.ones(CONSTANT_BYTES, dtype=torch.bool))

    def forward(self, inputs, labels):
        hidden = self.first(inputs)
        if self.changing:
            if self.training or self.always:
                self._update(hidden.detach().mean(0), inputs)
            known = (self.in_place, self.through_data, self.assigned, self.rare, self.short, self.used, self.frozen)
            shift = (
                sum(known) + self.positive % 3 + self.unsaved * self.training + (0 if self.late is None else self.late)
            )
            hidden = self.norm(hidden) + 0.1 * shift + 0.1 * self.cache(int(inputs[0, 0].abs() * 9) + 1) * self.training
        outputs = self.last(self.dropout(hidden))
        return {"loss": (outputs - labels).square().mean(), "logits": outputs}

    def _update(self, mean, inputs):
        self.in_place.lerp_(mean, 0.3)
        self.through_data.data.mul_(0.5).add_(mean)
        self.assigned, self.unsaved = 0.7 * self.assigned + mean, 0.6 * self.unsaved + mean
        self.short += mean.bfloat16()
        self.used.copy_(mean > mean.median())
        self.positive += (inputs > 0).sum()
        self.passes += 1
        if self.passes == 5:
            self.rare.data.copy_(mean)
        if self.passes >= 3:
            self.late = mean if self.late is None else 0.5 * self.late + mean


def samples(count, seed=0):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return [{"inputs": each, "labels": each.roll(1)} for each in inputs]


def state_of(model):
    """Copies of all that the processes are to hold alike."""
    buffers = {name: each.clone() for name, each in model.named_buffers() if name not in ("cache.table", "mask")}
    return buffers | {"frozen": whole(model.frozen)}
