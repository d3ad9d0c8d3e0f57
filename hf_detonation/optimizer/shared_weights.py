"""Between two exchanges of local steps, only the anchors are the same on all replicas. This shows them in the model."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..distributed.parameters import local, reshard


class SharedWeights:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._model: weakref.ref[nn.Module] | None = None
        self._forwards: list[ExitStack] = []
        self.showing = False

    @contextmanager
    def show(self) -> Iterator[None]:
        if self.showing:
            yield
            return
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def follow(self, model: nn.Module) -> None:
        """Show them by themselves while `model` is evaluated: in eval mode, and without gradients or generating."""
        if self._model is None:
            self._model = weakref.ref(model)
            # Before FSDP's hook gathers the weights. Plain functions, so that a copy of the model copies none of this.
            model.register_forward_pre_hook(lambda module, _: self._before(module), prepend=True)
            model.register_forward_hook(lambda *_: self._after(), always_call=True)
            if hasattr(model, "generate"):
                model.generate = partial(lambda *args, **kwargs: self._generate(*args, **kwargs), model, model.generate)  # type: ignore[assignment]

    @torch.compiler.disable
    def _before(self, model: nn.Module) -> None:
        self._forwards.append(ExitStack())
        if not torch.is_grad_enabled() and self._evaluating(model):
            self._forwards[-1].enter_context(self.show())

    @torch.compiler.disable
    def _after(self) -> None:
        if self._forwards:
            self._forwards.pop().close()

    def _generate(self, model: nn.Module, generate: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self.show() if self._evaluating(model) else ExitStack():
            return generate(*args, **kwargs)

    def _evaluating(self, model: nn.Module) -> bool:
        return not model.training and self._model is not None and model is self._model()

    def _swap(self) -> None:
        optimizer, model = self._optimizer(), None if self._model is None else self._model()
        if model is not None:
            reshard(model)  # a gathered copy would keep the other weights
        for parameter, state in optimizer.state.items() if optimizer else ():
            if "anchor" in state:
                # Through `data`, which leaves the version alone: a backward pass still to come finds the same values.
                weight, own = local(parameter).data, local(parameter).clone()
                weight.copy_(state["anchor"])
                state["anchor"].copy_(own)
        self.showing = not self.showing
