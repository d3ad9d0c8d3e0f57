"""Compares a prepared model's gradient with that of one process which runs every process's loss."""

import copy
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor


def gradients_of(model):
    """This process's shard of each. A missing gradient counts as zero."""

    def own_part(tensor):
        if isinstance(tensor, DTensor):
            return tensor.to_local()
        size = -(-len(tensor) // dist.get_world_size()) if tensor.ndim else 0
        return tensor[dist.get_rank() * size :][:size] if size else tensor

    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return {name: own_part(torch.zeros(p.shape) if p.grad is None else p.grad) for name, p in trained.items()}


def assert_one_process_gradient(accelerator, model, loss_of, name, micro_batches=1, tolerance=1e-5):
    """On a single replica. `loss_of` gets the model and a rank. Returns the prepared model.

    The tolerance is a share of the largest entry, and covers another order of summation.
    """
    alone, processes = copy.deepcopy(model), dist.get_world_size()
    (micro_batches * sum(loss_of(alone, process) for process in range(processes)) / processes).backward()
    expected = gradients_of(alone)
    largest = max(float(gradient.abs().max()) for gradient in expected.values() if gradient.numel())
    assert largest > 0, name
    model = accelerator.prepare(model)
    # A later round would meet whatever an earlier one has left behind. Accelerate's own keeps whole gradients.
    keeping_whole = partial(type(accelerator).no_sync, accelerator)
    for no_sync in [accelerator.no_sync] * 2 + [keeping_whole] * 2 * (micro_batches > 1):
        model.zero_grad()
        for _ in range(micro_batches - 1):
            with no_sync(model):
                loss_of(model, dist.get_rank()).backward()
        loss_of(model, dist.get_rank()).backward()
        accelerator.wait_for_everyone()
        torch.testing.assert_close(
            gradients_of(model), expected, rtol=0, atol=tolerance * largest, msg=lambda text: f"{name}: {text}"
        )
    return model
