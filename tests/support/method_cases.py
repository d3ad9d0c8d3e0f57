"""Settings that cover every replicator, update and schedule, and weights and gradients to run them on."""

import torch

# Two halves of about equal size, which are the two fragments. The last matrix is the head.
SHAPES = [(131, 67), (200,), (2, 70), (70, 3, 5, 5), (3,), (67, 58)]
HIDDEN = [True, False, True, True, False, False]
ADAM = {"betas": (0.8, 0.9), "eps": 0.05}
PUBLISHED = {"topk": 32, "value_bits": 32, "momentum_decay": 0.999}
STREAMING = {"sync_every": 2, "fragments": 2, "delay": 1}
CASES = {
    "adaptive_demo": {},
    "adaptive_demo, looking two steps ahead": {"delay": 2, "chunk": 24, "topk": 10, "value_bits": 16, **ADAM},
    "adaptive_demo with topk": {"method": "adaptive_demo", "replicator": "topk", "chunk": 80, "value_bits": 32},
    "adaptive_demo with random": {"method": "adaptive_demo", "replicator": "random", "rate": 0.3, "delay": 1, **ADAM},
    "demo at 1 bit": {"method": "demo"},
    "demo, looking ahead": {"method": "demo", "delay": 1, "look_ahead": True, **PUBLISHED},
    "demo at 8 bits, delayed": {
        "method": "demo",
        "chunk": 16,
        "topk": 9,
        "value_bits": 8,
        "delay": 2,
        "update": "adamw",
        **ADAM,
    },
    "demo with muon": {"method": "demo", "update": "muon", **PUBLISHED},
    "demo with sign_adamw": {"method": "demo", "update": "sign_adamw", "subtract": 0.5, **ADAM, **PUBLISHED},
    "demo with local steps": {
        "method": "demo",
        "sync_every": 2,
        "topk": 400,
        "value_bits": 32,
        "outer_momentum": 0.5,
        **ADAM,
    },
    "topk": {"method": "demo", "replicator": "topk", "topk": 100, "value_bits": 32, "update": "sgd", "subtract": 0.3},
    "topk at 16 bits": {
        "method": "demo",
        "replicator": "topk",
        "chunk": 8,
        "topk": 1,
        "value_bits": 16,
        "update": "sgd",
    },
    "random": {"method": "demo", "replicator": "random", "rate": 0.3, "seed": 5, "momentum_decay": 0.9},
    "random with local steps": {
        "method": "demo",
        "replicator": "random",
        "rate": 0.5,
        "sync_every": 3,
        "delay": 1,
        "update": "sgd",
    },
    "striding at 4 bits": {
        "method": "demo",
        "replicator": "striding",
        "rate": 1 / 8,
        "value_bits": 4,
        "update": "sgd",
        "subtract": 0.9,
    },
    "slicing at 2 bits": {
        "method": "demo",
        "replicator": "slicing",
        "rate": 0.3,
        "value_bits": 2,
        "update": "sign_adamw",
        **ADAM,
    },
    "full at 16 bits": {"method": "demo", "replicator": "full", "value_bits": 16, "update": "sgd"},
    "full with muon, delayed": {"method": "demo", "replicator": "full", "update": "muon", "delay": 1},
    "none": {"method": "demo", "replicator": "none"},
    "diloco": {"method": "diloco", "sync_every": 3, **ADAM},
    "diloco with muon": {"method": "diloco", "sync_every": 3, "update": "muon", **ADAM},
    "streaming_diloco": {"method": "streaming_diloco", "sync_every": 4, "fragments": 2, "delay": 2, **ADAM},
    "sparseloco": {"method": "sparseloco", "sync_every": 3, **ADAM},
    "muon_demo": {"method": "muon_demo", "sync_every": 3, "value_bits": 32, **ADAM},
    "muon_demo, looking ahead": {"method": "muon_demo", "value_bits": 32, "outer_lr": 0.8, **STREAMING, **ADAM},
    "streaming_diloco, looking ahead": {"method": "streaming_diloco", "look_ahead": True, **STREAMING, **ADAM},
    "sparseloco, delayed": {"method": "sparseloco", "sync_every": 3, "delay": 1, **ADAM},
}
IN_STAGES = (
    "adaptive_demo",
    "adaptive_demo, looking two steps ahead",
    "demo with sign_adamw",
    "topk",
    "striding at 4 bits",
    "slicing at 2 bits",
    "diloco",
    "muon_demo",
)
CASES |= {f"{name}, in stages": CASES[name] | {"merge_in_stages": True} for name in IN_STAGES}
# At 16 bits, the mean of two replicas would often lie halfway between two values.
CASES["streaming_diloco, in stages"] = CASES["streaming_diloco"] | {"merge_in_stages": True, "value_bits": 2}
CASES["sparseloco, in stages"] = CASES["sparseloco, delayed"] | {"merge_in_stages": True, "value_bits": 32}
# Seven steps end amid a round, and with exchanges pending. Replica 1's gradient is NaN in the fifth.
LRS, NAN_STEP, WEIGHT_DECAY = [0.01, 0.02, 0.015, 0.01, 0.02, 0.005, 0.01], 4, 0.1


def initial(number):
    return 0.05 * torch.randn(SHAPES[number], generator=torch.Generator().manual_seed(number))


def gradient(number, step, replica):
    return torch.randn(
        SHAPES[number], generator=torch.Generator().manual_seed(100 * step + 10 * replica + number + 999)
    )
