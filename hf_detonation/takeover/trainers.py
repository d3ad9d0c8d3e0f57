"""Makes a script's `Trainer`, or any subclass, one of ours."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers.training_args import OptimizerNames

from .._upstream.classes import change_class
from .._upstream.patching import wrap_method
from ..optimizer import FlexDeMo
from ..trainer.plain_trainer import has_our_objects
from ..trainer.sharded_trainer import ShardedTrainer
from . import adamw
from .accelerators import as_fsdp2, lend_shards_to_the_end, prepare_adamw
from .decision import DECISION

_UNUSED = ("ddp_bucket_cap_mb", "ddp_broadcast_buffers", "ddp_static_graph", "ddp_find_unused_parameters", "optim_args")


def construct(original: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    """In place of `Trainer.__init__`."""
    bound = inspect.signature(original).bind(trainer, *args, **kwargs)
    given = bound.arguments
    if isinstance(trainer, ShardedTrainer) or has_our_objects(given) or not DECISION.take():
        return original(trainer, *args, **kwargs)
    optimizer, (kind, options) = (
        (given.get("optimizers") or [None])[0],
        given.get("optimizer_cls_and_kwargs") or (None, {}),
    )
    if given.get("args") is not None:
        _translate(given["args"], names_optimizer=optimizer is None and kind is None)
    if optimizer is not None:
        adamw.adopt(optimizer)
    elif kind is not None:
        adamw.check_kind(kind, options)
        given["optimizer_cls_and_kwargs"] = FlexDeMo, adamw.carried_over(options)
    change_class(trainer, ShardedTrainer)
    ShardedTrainer.__init__(*bound.args, **bound.kwargs)  # which comes back here
    # A subclass's `create_optimizer` need not call ours, but Trainer prepares whatever it makes.
    adopt = partial(prepare_adamw, trainer._accelerator_setup.timeout_seconds)
    wrap_method(trainer.accelerator, "prepare_optimizer", adopt)
    return lend_shards_to_the_end(trainer.accelerator)


def _translate(args: Any, names_optimizer: bool) -> None:
    optim = getattr(args.optim, "value", args.optim)
    if names_optimizer and not adamw.is_adamw_name(optim):
        raise adamw.refusal(f"optim={optim!r}")
    if names_optimizer:
        DECISION.translate(f"optim={optim} to FlexDeMo")
    args.optim = OptimizerNames.ADAMW_TORCH  # which a subclass can build with no further library
    for name in (name for name in _UNUSED if getattr(args, name, None) is not None):
        DECISION.set_aside(name)
        setattr(args, name, None)
    if args.fsdp:
        args.fsdp_plugin_args = as_fsdp2(args.fsdp_plugin_args or {})
    elif args.fsdp_config:
        DECISION.set_aside("fsdp_config, which has no effect without fsdp")
        args.fsdp_config = None
