"""The Accelerate plugin. Importing this wraps the constructor of `Accelerator`, which calls no method of a plugin."""

import inspect
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import FullyShardedDataParallelPlugin, parse_flag_from_env
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy

from .._upstream import accelerate_internals, bf16_refusal, default_group, model_internals, torch_internals
from .._upstream.classes import wrap_constructor
from .._upstream.patching import replace_method, wrap_method
from .._upstream.versions import warn_if_untested
from ..config import settings_file
from ..config.settings import DEFAULT_TIMEOUT_SECONDS, FORMAT_SETTINGS, check_settings
from ..config.validation import check_number, check_whole
from ..distributed import agreement
from ..distributed.gpu_driver import check_gpu_is_usable
from ..distributed.parameters import reshard
from ..distributed.run import current_run
from ..elastic.open_run import OpenRun
from ..fitting.needs import Passes
from ..fsdp.precision import HALF
from ..fsdp.prepared_model import PreparedModel
from ..fsdp.sharding import shard_model
from ..fsdp.uploads import give_up_all
from ..fsdp.whole.replaced import moving_views
from ..fsdp.wrap_policy import checkpoint_activations, modules_to_wrap
from . import unsupported
from .launch import join_processes, lay_out, let_peers_connect
from .node_fit import Asked, NodeFit
from .open_runs.preparing import OpenPreparing
from .open_runs.world import show_whole_run
from .prepare import Preparing
from .sharded_models import ShardedModels


@dataclass
class DetonationPlugin(FullyShardedDataParallelPlugin):
    """An FSDP2 plugin that shards inside each node only, and leaves the link between nodes to `FlexDeMo`.

    Building it is a collective: it joins the launched processes. `Accelerator.prepare` then gives every replica
    rank 0's weights. The arguments of `FullyShardedDataParallelPlugin` apply too.

    Args:
        shard_size: Processes that share one replica. By default the launch config's `dp_shard_size`, or else all
            the processes of a machine.
        timeout_seconds: How long a process waits for a peer.
        sync_each_batch: Whether a node averages the gradient in every micro-batch of an accumulation, even under
            `no_sync`. Otherwise each of its processes holds the whole gradient until the last one.
        memory: How this node holds its gradient and momentum. By default it takes the fastest way that fits.
        memory_limit_gb: The most that a process may plan to fill on its device. By default what is free.
        weight_bits: 32, or 16 for trainable weights in bf16.
    """

    shard_size: int | None = field(default_factory=lambda: settings_file.read().get("shard_size"), kw_only=True)
    timeout_seconds: float = field(
        default_factory=lambda: settings_file.read().get("timeout_seconds", DEFAULT_TIMEOUT_SECONDS), kw_only=True
    )
    sync_each_batch: bool = field(default=True, kw_only=True)
    memory: str | None = field(default=None, kw_only=True)
    memory_limit_gb: float | None = field(
        default_factory=lambda: settings_file.read().get("memory_limit_gb"), kw_only=True
    )
    weight_bits: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        warn_if_untested()
        self.timeout_seconds = check_number("timeout_seconds", self.timeout_seconds, positive=True)
        if not isinstance(self.sync_each_batch, bool):
            raise ValueError(f"sync_each_batch={self.sync_each_batch!r} is not allowed; choose True or False.")
        if self.shard_size is not None:
            self.shard_size = check_whole("shard_size", self.shard_size, 1)
        if self.memory_limit_gb is not None:
            self.memory_limit_gb = check_number("memory_limit_gb", self.memory_limit_gb, positive=True)
        for formats in (vars(self), settings_file.read()):
            check_settings({name: formats.get(name) for name in FORMAT_SETTINGS})
        if accelerate_internals.accelerator_state() and not isinstance(_active_plugin(), DetonationPlugin):
            let_peers_connect(self.timeout_seconds)
            raise ValueError(
                "An Accelerator exists already, and a second one would ignore this plugin in silence. "
                "Pass fsdp_plugin=DetonationPlugin() to the first Accelerator of the script."
            )
        accelerate_internals.forget_accelerator()
        self._device = join_processes(self.timeout_seconds)
        self._preparing: type[Preparing] = Preparing
        if isinstance(current_run(), OpenRun):  # the one place where the plugin asks
            show_whole_run(self.timeout_seconds)
            self._preparing = OpenPreparing
        # Before the refusals below; see `let_peers_connect`.
        world = current_run().connect_world(self.timeout_seconds)
        self._read_fsdp_settings()
        launched = _launched_shard_size()
        self._topology, self._mesh = lay_out(world, self.shard_size or launched, self._device, self.timeout_seconds)
        self.shard_size = self._topology.replica.size
        self._fit = NodeFit(self._topology, self._device)
        self._models = ShardedModels(self._topology, self._mesh, self._fit.tell)
        self._default_group = dist.group.WORLD
        self._own_loop = True  # a Trainer turns this off: it keeps its loaders in step itself

    def _read_fsdp_settings(self) -> None:
        if self.fsdp_version not in (None, 2):  # type: ignore[has-type]
            raise ValueError(f"fsdp_version={self.fsdp_version} is not supported; leave it out, or choose 2.")  # type: ignore[has-type]
        self.fsdp_version = 2
        if self.reshard_after_forward is None:  # type: ignore[has-type]
            # A launch config may be written for FSDP1, which is the launcher's default.
            launched = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true").lower()
            self.reshard_after_forward = launched not in unsupported.NOT_RESHARDING
        super().__post_init__()
        for name in unsupported.PLUGIN_OPTIONS:
            if getattr(self, name, None):
                raise ValueError(f"DetonationPlugin does not support {name}; leave it out.")
        # Accelerate would apply its own checkpointing around the sharded blocks, or not at all, depending on version.
        self._checkpoint_layers, self.activation_checkpointing = self.activation_checkpointing, False  # type: ignore[has-type]

    def set_mixed_precision(self, mixed_precision: Any, buffer_autocast: bool = False, override: bool = False) -> None:
        """As in Accelerate 1.16. Version 1.15 demands an `output_dtype`, or sets one that would round the loss."""
        given: Any = self.mixed_precision_policy
        named = given if isinstance(given, dict) else {}
        if named:
            self.mixed_precision_policy: Any = {"output_dtype": torch.float32} | named
        super().set_mixed_precision(mixed_precision, buffer_autocast, override)
        if (policy := self.mixed_precision_policy) is not given:
            self.mixed_precision_policy = replace(policy, output_dtype=named.get("output_dtype"))

    def set_auto_wrap_policy(self, model: nn.Module) -> None:
        """Shard `model`, or else whatever it has gained since it was sharded. Accelerate then leaves it alone."""
        model = torch_internals.uncompiled(model)
        if not self._models.prepare_again(model) and not isinstance(model, FSDPModule):
            self._shard(model)
        reshard(model)

    def _serve(self, accelerator: Any, cpu: bool) -> None:
        # Only here is it known whether the script asks for the CPU. An open run can go on without this node.
        with agreement.together(current_run().started_together(self._topology)):
            if not cpu and not accelerate_internals.cpu_was_asked_for():
                check_gpu_is_usable()
        unsupported.check_accelerator(accelerator, self.timeout_seconds)
        config = accelerator.parallelism_config
        if config is not None and unsupported.parallelism_shard_size(config) != self.shard_size:
            raise ValueError(
                f"parallelism_config has dp_shard_size={config.dp_shard_size}, and the plugin has "
                f"shard_size={self.shard_size}. Leave parallelism_config out, and give the plugin the size."
            )
        replace_method(accelerator, "wait_for_everyone", accelerate_internals.barrier)
        self._preparing(
            accelerator,
            self._topology,
            self._models,
            self.set_auto_wrap_policy,
            self._own_loop,
            self.timeout_seconds,
            self._fit.take_saved,
        ).install()
        wrap_method(accelerator, "prepare", partial(self._fit.preparing, accelerator))
        if self.sync_each_batch:  # Accelerate's switch of that name is off by default, and a script's no_sync beats it
            replace_method(accelerator, "no_sync", lambda model: nullcontext())

    def _shard(self, model: nn.Module) -> None:
        layers = modules_to_wrap(model, *self._block_rule(model))
        if self._checkpoint_layers and not layers:
            raise ValueError(
                "activation_checkpointing found no blocks in the model; name their class in "
                "transformer_cls_names_to_wrap, with auto_wrap_policy='transformer_based_wrap'."
            )
        give_up_all()  # or an offloaded model's copies would count against this one's room
        with self._fit.fitting(model, layers, self._asked()) as held, moving_views(model):
            formats = shard_model(
                model,
                layers,
                self._topology,
                self._mesh,
                self._device,
                precision=self.mixed_precision_policy,
                offload=self.cpu_offload,
                reshard_after_forward=self.reshard_after_forward,
                memory=held.choice,
                weight_bits=held.weight_bits,
            )
            PreparedModel(model, self._models.context, self._device, formats._replace(device_limit=held.device_limit))
            self._models.add(model)
        for layer in layers if self._checkpoint_layers else ():
            checkpoint_activations(layer)

    def _asked(self) -> Asked:
        is_narrow = getattr(self.mixed_precision_policy, "param_dtype", None) in HALF
        passes = Passes(
            is_narrow=is_narrow, reshards=bool(self.reshard_after_forward), reduces_each=self.sync_each_batch
        )
        offloads = isinstance(self.cpu_offload, CPUOffloadPolicy)
        return Asked(vars(self), self.memory_limit_gb, offloads, bool(self._checkpoint_layers), passes)

    def _block_rule(self, model: nn.Module) -> tuple[Callable[[nn.Module], bool], bool]:
        """What counts as a block, and whether it must be an item of a list of layers."""
        policy, names = self.auto_wrap_policy, self.transformer_cls_names_to_wrap
        if names:
            names = names.split(",") if isinstance(names, str) else names
            for name in set(names) - {type(module).__name__ for module in model.modules()}:
                raise ValueError(f"transformer_cls_names_to_wrap names {name!r}, a class that the model does not have.")
            return lambda module: type(module).__name__ in names, False
        if policy is size_based_auto_wrap_policy and self.min_num_params:
            return lambda module: sum(p.numel() for p in module.parameters()) >= self.min_num_params, True
        if policy not in (None, *unsupported.WRAP_POLICIES):
            raise ValueError(
                "DetonationPlugin does not support a function as auto_wrap_policy; "
                "name the blocks' classes in transformer_cls_names_to_wrap."
            )
        names = model_internals.block_class_names(model)
        return lambda module: type(module).__name__ in names, True


def _launched_shard_size() -> int | None:
    """The launch config's `dp_shard_size`, if it has one."""
    if parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
        # Accelerate would build a mesh across the nodes from it, and refuse a shard size of 1.
        os.environ["ACCELERATE_USE_PARALLELISM_CONFIG"] = "false"
    for name in unsupported.OTHER_PARALLELISM:
        unsupported.check_parallelism(name, int(os.environ.get(f"PARALLELISM_CONFIG_{name.upper()}", "1")))
    size = os.environ.get("PARALLELISM_CONFIG_DP_SHARD_SIZE")
    return None if size is None else check_whole("dp_shard_size", int(size), 1)


def _active_plugin() -> Any:
    return accelerate_internals.accelerator_state().get("fsdp_plugin")


def _lend_shards() -> None:
    """A script may read or run the model on its main process, while the others wait in a barrier of its own."""
    if isinstance(plugin := _active_plugin(), DetonationPlugin) and plugin._default_group is dist.group.WORLD:
        try:
            plugin._models.order.meet()
        except RuntimeError as error:
            if error.__cause__ is None:  # otherwise the node's own group is broken, and the barrier's may not be
                raise


def _construct_accelerator(original: Callable[..., None], accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
    original(accelerator, *args, **kwargs)
    if isinstance(active := _active_plugin(), DetonationPlugin):
        given = inspect.signature(original).bind(accelerator, *args, **kwargs).arguments
        active._serve(accelerator, given.get("cpu", False))
    elif any(isinstance(each, DetonationPlugin) for each in (*args, *kwargs.values())):
        raise ValueError(
            "The Accelerator ignored its DetonationPlugin, because it has a DeepSpeed plugin too, or because "
            "TrainingArguments were built between the two and reset Accelerate's state. Build them first, "
            "or write Accelerator(fsdp_plugin=DetonationPlugin())."
        )


wrap_constructor("accelerate.accelerator", "Accelerator", _construct_accelerator)
default_group.before_barrier(_lend_shards)
bf16_refusal.explain_first(check_gpu_is_usable)
