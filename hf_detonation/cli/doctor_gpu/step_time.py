"""Times optimizers on random gradients."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...optimizer import FlexDeMo

Builders = Mapping[str, Callable[[list[torch.nn.Parameter]], Any]]

_WARM_UP_STEPS, _STEPS = 2, 10
# A Llama's width, the width of its feed-forward part, and its layers. On a GPU these are 1.03B parameters.
_SIZES = {"cuda": (2048, 5632, 20), "cpu": (512, 1408, 1)}
# Weights, gradients and AdamW's two moments take 16.
_BYTES_PER_PARAMETER, _SPARE_BYTES = 17, 3 << 29


class Timing(NamedTuple):
    seconds: float
    """The median of a step."""
    state_bytes: int
    back_end: str | None
    """Of a `FlexDeMo`."""


def compare_with_adamw(device: str) -> str:
    """A sentence on the default method's step. A GPU that is too small for the model gets fewer of its layers."""
    width, inner, layers = _SIZES[device]
    layer = [*[(width, width)] * 4, (inner, width), (inner, width), (width, inner), (width,), (width,)]
    entries, fitting = sum(map(math.prod, layer)), layers
    if device == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info()
        fitting = max(1, min(layers, (free_bytes - _SPARE_BYTES) // (_BYTES_PER_PARAMETER * entries)))
    gradients = [torch.zeros(shape, device=device) for shape in layer * fitting]
    builders: Builders = {"ours": partial(FlexDeMo, lr=1e-3), "AdamW": partial(torch.optim.AdamW, fused=True)}
    ours, adamw = time_optimizers(builders, gradients, _STEPS).values()
    size = f"{entries * fitting / 1e6:,.0f}M parameters" + (", as many as fit" if fitting < layers else "")
    return (
        f"{1000 * ours.seconds:.1f} ms, or {ours.seconds / adamw.seconds:.2f} times fused AdamW's "
        f"{1000 * adamw.seconds:.1f} ms; {size}; {ours.back_end} back end, no link"
    )


def time_optimizers(builders: Builders, gradients: Sequence[Tensor], steps: int) -> dict[str, Timing]:
    """On a CPU, whose speed varies, they take turns. On a GPU each runs alone, since they would not fit together."""
    timings: dict[str, Timing] = {}
    for together in [builders] if gradients[0].is_cpu else [{name: build} for name, build in builders.items()]:
        timings |= _time_in_turns(together, gradients, steps)
        gc.collect()
        torch.cuda.empty_cache()
    return timings


def _time_in_turns(builders: Builders, gradients: Sequence[Tensor], steps: int) -> dict[str, Timing]:
    optimizers = {
        name: build([torch.nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients])
        for name, build in builders.items()
    }
    seconds: dict[str, list[float]] = {name: [] for name in optimizers}
    for _ in range(_WARM_UP_STEPS + steps):
        for gradient in gradients:
            gradient.normal_()
        for name, optimizer in optimizers.items():
            seconds[name].append(_timed_step(optimizer, gradients))
    return {
        name: Timing(statistics.median(seconds[name][_WARM_UP_STEPS:]), _state_bytes(each), back_end_of(each))
        for name, each in optimizers.items()
    }


def _timed_step(optimizer: torch.optim.Optimizer, gradients: Sequence[Tensor]) -> float:
    for parameter, gradient in zip(optimizer.param_groups[0]["params"], gradients, strict=True):
        parameter.grad = gradient
    torch.get_device_module(gradients[0].device).synchronize()
    if dist.is_initialized():
        dist.barrier()
    began = time.perf_counter()
    optimizer.step()
    torch.get_device_module(gradients[0].device).synchronize()
    return time.perf_counter() - began


def _state_bytes(optimizer: torch.optim.Optimizer) -> int:
    states = [state for state in optimizer.state.values() if isinstance(state, dict)]
    return sum(value.nbytes for state in states for value in state.values() if torch.is_tensor(value))


def back_end_of(optimizer: Any) -> str | None:
    return optimizer.controls.schedule.kernel.name if isinstance(optimizer, FlexDeMo) and optimizer.steps() else None
