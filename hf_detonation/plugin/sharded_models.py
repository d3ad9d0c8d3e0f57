"""Keeps a plugin's sharded models and their optimizers together, whichever was built or prepared first."""

import inspect
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.weak import WeakIdKeyDictionary

from .._upstream import torch_internals
from .._upstream.sentence_transformers_internals import is_their_model
from ..distributed.topology import Topology
from ..fsdp.full_state_dict import full_state_dict, is_being_written, save_full_model
from ..optimizer import FlexDeMo
from ..optimizer.uncopied import wrap_uncopied


class ShardedModels:
    def __init__(self, topology: Topology, mesh: DeviceMesh) -> None:
        self._topology, self._mesh = topology, mesh
        # For each parameter that sharding replaced, its model and its name there.
        self._replaced = WeakIdKeyDictionary()
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.optimizers: weakref.WeakSet[FlexDeMo] = weakref.WeakSet()
        torch_internals.before_every_step(self.check)  # for the optimizers that never go through `prepare`

    def __contains__(self, model: nn.Module) -> bool:
        return model in self._models

    @contextmanager
    def sharding(self, model: nn.Module) -> Iterator[None]:
        before = [(name, weakref.ref(parameter)) for name, parameter in model.named_parameters()]
        yield
        for name, reference in before:
            if (parameter := reference()) is not None and parameter is not model.get_parameter(name):
                self._replaced[parameter] = weakref.ref(model), name
        if hasattr(model, "save_pretrained"):
            wrap_uncopied(model, "save_pretrained", partial(self._save_pretrained, model))
        if is_their_model(model):
            wrap_uncopied(model, "save", partial(self._save_pretrained, model))
        self._models.add(model)

    def rebind(self, optimizer: torch.optim.Optimizer) -> None:
        """Point an optimizer that was built before sharding at the sharded parameters."""
        for group in optimizer.param_groups:
            for index, parameter in enumerate(group["params"]):
                if parameter in self._replaced:
                    if parameter in optimizer.state:
                        raise ValueError(
                            "The optimizer has state for the model as it was before sharding. "
                            "Prepare the model before the first step, and load any state after that."
                        )
                    model, name = self._replaced[parameter]
                    group["params"][index] = model().get_parameter(name)
        self.check(optimizer)

    def check(self, optimizer: torch.optim.Optimizer) -> None:
        """Also tells a FlexDeMo that was given only parameters which model they belong to."""
        if not self._models or optimizer in self.optimizers:
            return
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if any(parameter in self._replaced for parameter in parameters):
            raise ValueError(
                "The optimizer holds the parameters that the model had before it was sharded, so nothing would train. "
                "Prepare it too: accelerator.prepare(model, optimizer)."
            )
        replicas = self._topology.link.size
        held = set(map(id, parameters))
        models = [model for model in self._models if not held.isdisjoint(map(id, model.parameters()))]
        sharded = (getattr(parameter, "device_mesh", None) == self._mesh for parameter in parameters)
        if replicas > 1 and not isinstance(optimizer, FlexDeMo) and (models or any(sharded)):
            raise ValueError(
                f"{type(optimizer).__name__} exchanges nothing between nodes, so the {replicas} replicas would "
                "train independent models. Use FlexDeMo; with method='dense' it is AdamW."
            )
        if models and isinstance(optimizer, FlexDeMo):  # of several, the largest: the others are heads
            optimizer._model = max(models, key=lambda model: sum(each.numel() for each in model.parameters()))
            self.optimizers.add(optimizer)

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in self.optimizers:
                stack.enter_context(optimizer.shared_weights())
            yield

    def state_dict(self, keep: bool, model: nn.Module, unwrap: bool = True) -> dict[str, Tensor]:
        """For each machine's first process, where Accelerate's `get_state_dict` serves rank 0 alone."""
        with self.shared_weights():
            return full_state_dict(torch_internals.uncompiled(model), keep)

    def _save_pretrained(self, model: nn.Module, original: Any, /, *args: Any, **kwargs: Any) -> None:
        """The original method fails on shards. As there, rank 0 writes."""
        if kwargs.get("state_dict") is not None or is_being_written(model):
            original(*args, **kwargs)
            return
        signature = inspect.signature(original)
        folder = args[0] if args else kwargs.get("save_directory") or kwargs.get("path")
        takes_state = any(
            each.name == "state_dict" or each.kind == each.VAR_KEYWORD for each in signature.parameters.values()
        )

        def write(state: dict[str, Tensor]) -> None:
            original(*args, **kwargs | ({"state_dict": state} if takes_state else {}))

        with self.shared_weights():
            save_full_model(model, self._topology.replica, folder, None if self._topology.world.index else write)
