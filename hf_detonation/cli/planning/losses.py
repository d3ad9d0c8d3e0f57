"""The settings that `plan` compares, with their losses and learning rates from docs/results.md."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...config.delay_cost import LOSS_WITH_DELAY, MOST_REPLICAS_WITH_DELAY, MOST_UNDAMPED_REPLICAS
from ...config.settings import describe, resolve, takes_local_steps

TASKS = ("pretraining", "finetuning", "lora")
# Losses this close may differ by chance, and then the simpler settings win.
NOISE = 0.01


class Loss(NamedTuple):
    over_adamw: float
    replicas: int


class Candidate(NamedTuple):
    settings: dict[str, Any]
    on_two: tuple[float | None, ...] = (None, None, None)
    """Over AdamW's, for each of `TASKS`."""
    on_more: tuple[Loss, ...] = ()
    """In pretraining, merged in stages."""

    def loss(self, task: str, nodes: int) -> Loss | None:
        """The one that was measured on the nearest number of replicas."""
        resolved, two = resolve(self.settings), self.on_two[TASKS.index(task)]
        most = (
            most_with_delay(task) if describe(resolved) == describe(resolve({"delay": 1})) else MOST_UNDAMPED_REPLICAS
        )
        if resolved["delay"] and not takes_local_steps(resolved) and nodes > most:
            return None
        known = [*(self.on_more if task == "pretraining" else ()), *([] if two is None else [Loss(two, 2)])]
        return min(known, key=lambda each: abs(math.log2(each.replicas / nodes)), default=None)


# The simplest first.
CANDIDATES = [
    Candidate({"method": "dense"}, (1.0, 1.0, 1.0)),
    Candidate({"method": "adaptive_demo"}, (0.991, 0.998, 0.999), (Loss(0.994, 32), Loss(0.995, 8))),
    Candidate(
        {"method": "adaptive_demo", "delay": 1},
        (LOSS_WITH_DELAY[2], 1.003, 1.015),
        tuple(Loss(loss, replicas) for replicas, loss in sorted(LOSS_WITH_DELAY.items(), reverse=True) if replicas > 2),
    ),
    Candidate({"method": "adaptive_demo", "delay": 1, "topk": 80}, on_more=(Loss(0.974, 8), Loss(1.019, 4))),
    Candidate({"method": "adaptive_demo", "topk": 28}, (1.022, None, None)),
    Candidate({"method": "muon_demo"}, (0.909, 1.031, 1.105), (Loss(0.981, 8),)),
    Candidate(
        {"method": "muon_demo", "sync_every": 4, "fragments": 4, "delay": 1, "topk": 320},
        on_more=(Loss(1.009, 32), Loss(0.921, 8), Loss(0.905, 4)),
    ),
    # On eight replicas this was measured without stages.
    Candidate({"method": "sparseloco", "update": "muon"}, (0.894, 0.974, 1.008), (Loss(1.015, 8),)),
    Candidate({"method": "streaming_diloco"}, (1.074, 1.055, 1.037)),
    Candidate({"method": "diloco"}, (1.083, 1.091, 1.109)),
    Candidate({"method": "sparseloco"}, (1.127, 1.093, 1.168)),
    Candidate({"method": "sparseloco", "delay": 5}),
]


def most_with_delay(task: str) -> int:
    """Give the most nodes on which the default method is advised with a delay."""
    return MOST_UNDAMPED_REPLICAS if task == "lora" else MOST_REPLICAS_WITH_DELAY


def candidate_for(settings: dict[str, Any], resolved: Callable[[dict[str, Any]], Mapping[str, Any]]) -> Candidate:
    """Give the one that comes to the same once `resolved` for a model, or else one that was never measured."""
    own = describe(resolved(settings))
    return next((each for each in CANDIDATES if describe(resolved(each.settings)) == own), Candidate(settings))


def rate_factor(settings: Mapping[str, Any], task: str) -> float:
    """On the learning rate that suits AdamW."""
    resolved = resolve(settings)
    if resolved["update"] == "muon":
        factors = (4 if resolved["delay"] else 8, 4, 2) if resolved["method"] == "muon_demo" else (8, 2, 2)
    elif resolved["method"] == "sparseloco":
        factors = (4, 2, 2)
    elif resolved["update"] == "sign" and "rate" in resolved:
        factors = (8, 4, 4)
    else:
        factors = (2 if resolved["update"] == "sign" and not resolved["delay"] else 1, 1, 1)
    return factors[TASKS.index(task)]
