"""Watches for a micro-batch that is larger than the node has fitted itself to."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..fitting.activations import Call, measured
from ..fitting.needs import Activations, Job, activations_of
from ..optimizer.model.uncopied import Uncopied
from .batch_sizes import tokens_of

# A rough figure is taken to be off by this factor at most.
_DOUBT = 4


def at_most(job: Job, tokens: int, row_tokens: int, checkpointing: bool) -> Job:
    """Give the job for a batch of another size, with activations that are on the safe side and cost no measurement."""
    before, resized = job.passes, job._replace(passes=job.passes._replace(tokens=tokens, row_tokens=row_tokens))
    factor: float = _DOUBT
    if job.activations:  # attention's scores grow with the row too
        factor = max(tokens / max(before.tokens, 1), 1) * max(row_tokens / max(before.row_tokens, 1), 1)
    own = activations_of(job if job.activations else resized, checkpointing)
    return resized._replace(activations={checkpointing: Activations(*(factor * each for each in own))})


def watch_batches(model: nn.Module, job: Job, fits: Callable[[Job], bool], if_not: Callable[[Job], None]) -> None:
    """Call `if_not` before the first batch that needs checkpointing. Each process decides for itself."""
    largest, is_watching = (0, 0), True
    job = job._replace(activations={})  # the script may call its model otherwise than was foreseen

    @torch.compiler.disable
    def before_pass(module: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal job, largest, is_watching
        if not (is_watching and module.training and torch.is_grad_enabled()):
            return
        if (found := tokens_of(call := Call(args, kwargs), job.model)) > largest:
            largest = found
            if not fits(bound := at_most(job, *found, False)):
                job = measured(bound._replace(activations={}), call, (False,))
                if not fits(job):
                    is_watching = False
                    if_not(job)

    model.register_forward_pre_hook(Uncopied(before_pass), with_kwargs=True)
