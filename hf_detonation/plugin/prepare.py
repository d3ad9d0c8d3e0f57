"""`Accelerator.prepare` under our plugin. The original wants a model and its optimizer in the same call."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import length_hint
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from .._upstream import accelerate_internals, torch_internals
from .._upstream.patching import replace_method, wrap_method
from ..distributed import agreement
from ..distributed.topology import Topology
from ..distributed.waiting import EVERYONE, THIS_NODE, explained, timed
from ..optimizer import FlexDeMo
from .data_samples import compare_launched_rows
from .loaders import LaunchedLoaders, Loaders
from .lockstep import Lockstep
from .save_state import LoopState, TakeChoice
from .schedulers import SchedulerWatch
from .sharded_models import ShardedModels


class Preparing:
    """Replaces an accelerator's methods. With `own_loop`, where no Trainer does, it keeps the loaders in step."""

    _loaders_class: type[Loaders] = LaunchedLoaders
    _compare_rows = staticmethod(compare_launched_rows)
    _scheduler_class = SchedulerWatch

    def __init__(
        self,
        accelerator: Any,
        topology: Topology,
        models: ShardedModels,
        shard: Callable[[nn.Module], None],
        own_loop: bool,
        timeout_seconds: float,
        take_choice: TakeChoice,
    ) -> None:
        self._accelerator, self._topology, self._models = accelerator, topology, models
        self._shard, self._own_loop, self._take_choice = shard, own_loop, take_choice
        self._lockstep = Lockstep(accelerator, topology, timeout_seconds, own_loop, models.order.meet)
        self._loaders, self._datasets = self._loaders_class(accelerator, topology, self._lockstep, own_loop), 0
        self._scheduler_watch = self._scheduler_class(accelerator, topology)

    def install(self) -> None:
        accelerator = self._accelerator
        if accelerator.dataloader_config.dispatch_batches is None:  # or rank 0 would send a stream across the link
            accelerator.dataloader_config = replace(accelerator.dataloader_config, dispatch_batches=False)
        if accelerator.mixed_precision == "fp16" and accelerator.scaler is None:
            # Accelerate scales no loss on CPU, where it also stays in fp32. FSDP does not.
            options = {} if accelerator.scaler_handler is None else accelerator.scaler_handler.to_kwargs()
            accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler(accelerator.device.type, **options), True
        loaders = self._loaders
        state = LoopState(accelerator, self._topology, self._models, loaders, self._lockstep, self._take_choice)
        wrap_method(accelerator, "prepare", self._prepare)
        wrap_method(accelerator, "prepare_optimizer", self._prepare_optimizer)
        wrap_method(accelerator, "prepare_data_loader", loaders.prepare)
        wrap_method(accelerator, "skip_first_batches", loaders.skip_first_batches)
        # In a plain loop, the roll call meets ahead of these.
        with_roll_call = () if self._own_loop else ("wait_for_everyone", "gather", "reduce", "clip_grad_norm_")
        for name in ("pad_across_processes", *with_roll_call):
            peers = THIS_NODE if name == "clip_grad_norm_" else EVERYONE
            wrap_method(accelerator, name, partial(self._after_meeting, peers))
        replace_method(accelerator, "save_state", state.save)
        replace_method(accelerator, "load_state", state.load)
        replace_method(
            accelerator, "get_state_dict", partial(self._models.state_dict, accelerator.is_local_main_process)
        )

    def _after_meeting(self, peers: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A peer that still runs the model needs this process's shards, and would never reach the collective."""
        self._models.order.meet()
        with timed(peers), explained(peers):
            return original(*args, **kwargs)

    def _prepare(self, original: Any, *objects: Any, device_placement: list[Any] | None = None) -> Any:
        accelerator, results = self._accelerator, list(objects)
        placements = device_placement or [None] * len(objects)
        # A scheduler looks for its optimizer among the prepared ones.
        order = sorted(range(len(objects)), key=lambda index: not isinstance(objects[index], torch.optim.Optimizer))
        for index in order:
            if isinstance(each := objects[index], nn.Module):
                results[index] = self._prepare_model(each)
            elif isinstance(each, torch.optim.Optimizer):
                results[index] = accelerator.prepare_optimizer(each, placements[index])
            else:
                results[index] = original(each, device_placement=[placements[index]])
        lengths = [length_hint(each, -1) for each in results if isinstance(each, DataLoader)]
        if lengths and self._own_loop:
            for loader in (each for each in results if isinstance(each, DataLoader)):
                self._datasets += 1
                self._compare_rows(self._topology, loader.dataset, f"rows of data loader {self._datasets}")
            agreement.agree(self._topology.world, {"the batches in each data loader": lengths}, lasting=False)
        return results[0] if len(results) == 1 else tuple(results)

    def _prepare_model(self, model: nn.Module) -> nn.Module:
        agreement.agree(self._topology.world, {"mixed_precision": self._accelerator.mixed_precision})
        if self._accelerator.verify_device_map(model):
            raise ValueError("The model is spread over devices by its device_map. Load it without one.")
        self._shard(model)
        self._lockstep.follow(torch_internals.uncompiled(model))
        for wrapper in accelerate_internals.prepared(self._accelerator).optimizers:
            self._models.rebind(wrapper.optimizer)
        return accelerate_internals.register_sharded(self._accelerator, model)

    def _prepare_optimizer(self, original: Any, optimizer: Any, device_placement: bool | None = None) -> Any:
        wrapper = original(optimizer, device_placement)
        accelerate_internals.mark_wrapper(wrapper)
        self._models.rebind(wrapper.optimizer)
        if self._own_loop and self._topology.world.size > 1:
            wrapper.optimizer.register_step_pre_hook(self._scheduler_watch.before_step)
        if isinstance(wrapper.optimizer, FlexDeMo):  # the wrapper passes on only the methods that it knows
            for name in ("finish", "shared_weights", "metrics", "steps"):
                setattr(wrapper, name, getattr(wrapper.optimizer, name))
        if self._accelerator.scaler is not None:
            torch_internals.agree_on_overflow(
                self._accelerator.scaler, wrapper.optimizer, self._topology.world.anywhere
            )
        return wrapper
