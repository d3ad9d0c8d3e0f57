"""Tells a script's mask from zeros by chance, where those keep the replicas in dispute, as between two ReLU layers.

In a **probed** step, the layer's product adds a tiny number to every entry of the weight's gradient. A mask in the
forward pass, a hook or a callback zeroes that too, and chance does not. So all replicas see just the mask.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...distributed.parameters import by_weight, owners_of
from ..model.uncopied import Uncopied

# It vanishes beside any real gradient. Clipping and accumulation leave it above zero, and below the second number.
_PROBE, _LARGEST_PROBE = 2.0**-100, 2.0**-80
# The place of the weight among the inputs of each kind of product in autograd's graph.
_PRODUCTS = {"AddmmBackward0": 2, "MmBackward0": 1, "BmmBackward0": 1, "ConvolutionBackward0": 1}
_HOOKS = by_weight()


def is_probed(state: Mapping[str, Any]) -> bool:
    """Whether a parameter's next gradient is."""
    return "probe" in state and bool(state["probe"][0])


def remove_probe(gradient: Tensor) -> None:
    gradient.masked_fill_(gradient.abs() < _LARGEST_PROBE, 0)


def stop_probing(weights: Iterable[Tensor]) -> None:
    """An earlier optimizer of these weights may have left its hooks."""
    for weight in weights if _HOOKS else ():
        for hook in _HOOKS.pop(weight, ()):
            hook.remove()


def follow_probes(model: nn.Module | None, states: Mapping[Tensor, Mapping[str, Any]]) -> None:
    """Keep a hook on the layers whose weights are to be probed, and on no others."""
    stop_probing(states)
    if model is not None and (weights := [weight for weight, state in states.items() if is_probed(state)]):
        owners = owners_of(model)
        for weight in weights:
            hook = Uncopied(partial(_probe_products, weight.numel()))
            _HOOKS[weight] = [layer.register_forward_hook(hook) for layer, _ in owners[id(weight)]]


@torch.compiler.disable
def _probe_products(entries: int, layer: nn.Module, args: Any, output: Any) -> None:
    """Search the graph between the layer's output and its inputs."""
    nodes = [each.grad_fn for each in (output if isinstance(output, tuple) else [output]) if isinstance(each, Tensor)]
    seen = {None, *(each.grad_fn for each in args if isinstance(each, Tensor))}
    while nodes:
        if (node := nodes.pop()) not in seen and node is not None:
            seen.add(node)
            if node.name() in _PRODUCTS:
                node.register_hook(partial(_add_probe, _PRODUCTS[node.name()], entries))
            else:
                nodes += [each for each, _ in node.next_functions]


def _add_probe(place: int, entries: int, gradients: tuple[Any, ...], unused: Any) -> tuple[Any, ...]:
    if gradients[place] is None or gradients[place].numel() != entries:
        return gradients
    return *gradients[:place], gradients[place] + _PROBE, *gradients[place + 1 :]
