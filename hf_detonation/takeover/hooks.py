"""Where a takeover enters other libraries. Each hook loads its own code only when the script gets there."""

import os
import sys
from collections.abc import Callable
from typing import Any

from .._upstream.classes import wrap_constructor, wrap_function
from . import inner_launchers, shuffling, tools, training_alone
from .decision import DECISION
from .sharding_options import translate_deepspeed, translate_environment

_PLUGIN = "hf_detonation.plugin.fsdp_plugin"


def install() -> None:
    wrap_function("transformers.training_args", "TrainingArguments.__post_init__", _finish_arguments)
    wrap_constructor("transformers.trainer", "Trainer", _construct_trainer)
    wrap_constructor("accelerate.state", "PartialState", _construct_state)
    wrap_constructor("accelerate.accelerator", "Accelerator", _construct_accelerator)
    wrap_constructor(_PLUGIN, "DetonationPlugin", _construct_plugin)
    training_alone.install()
    shuffling.install()
    tools.install()
    if "LOCAL_RANK" in os.environ:
        inner_launchers.install()


def _finish_arguments(original: Callable[..., None], args: Any, /) -> None:
    """DeepSpeed would act from here on: it shards a model as that is loaded."""
    translate_environment()
    translate_deepspeed(args)
    original(args)


def _construct_state(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    translate_environment()
    original(*args, **kwargs)


def _construct_trainer(original: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    from .trainers import construct

    construct(original, trainer, *args, **kwargs)


def _construct_accelerator(original: Callable[..., None], accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
    had_plugin = _PLUGIN in sys.modules
    from .accelerators import Accelerator, construct

    if had_plugin:
        construct(original, accelerator, *args, **kwargs)
    else:  # the import has wrapped the constructor once more, and this call must pass through that too
        Accelerator.__init__(accelerator, *args, **kwargs)


def _construct_plugin(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    DECISION.note_own_object()
    original(*args, **kwargs)
